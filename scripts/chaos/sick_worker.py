"""A worker, on either engine, that has whichever ailment its file names. Run it as `pdserve`, with that file first."""

import asyncio
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from pdserve.cli.main import main
from pdserve.worker.config import WorkerConfig
from pdserve.worker.server import WorkerServer
from pdserve_engine.errors import Kind, ServeError
from pdserve_engine.types import Job, Transfer

AILMENTS = {"prefill": ("fail", "hang", "slow"), "decode": ("fail", "hang", "slow", "lose loads", "cut loads")}
KILLS = {"prefill": "kills prefill", "decode": "kills decode"}
"""A request with this stop string kills whichever worker does that role's leg."""

_SLOW_SECONDS = 1.5


def _sicken(engine: Any, file: Path) -> None:
    async def suffer(job: Job, transfer: Transfer | None, generates: bool) -> None:
        stop = job.prompt.plan.stop
        if (KILLS["prefill"] in stop and not transfer) or (KILLS["decode"] in stop and generates):
            os.kill(os.getpid(), signal.SIGKILL)
        match file.read_text():
            case "fail":
                raise RuntimeError("this worker has been told to fail")
            case "hang":
                await asyncio.Event().wait()
            case "slow":
                await asyncio.sleep(_SLOW_SECONDS)
            case "lose loads" | "cut loads" as ailment if transfer:
                await asyncio.sleep(transfer.seconds if ailment == "cut loads" else 0)
                raise ServeError(Kind.KV_LOAD_FAILED, "this worker has been told to load nothing")

    def after_suffering(method: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
        async def call(job: Job, *transfer: Transfer | None) -> Any:
            await suffer(job, next(iter(transfer), None), generates=bool(transfer))
            return await method(job, *transfer)

        return call

    engine.prefill, engine.submit = after_suffering(engine.prefill), after_suffering(engine.submit)


if __name__ == "__main__":
    ailment_file, make_server = Path(sys.argv.pop(1)), WorkerServer.__init__

    def make_sick_server(server: WorkerServer, config: WorkerConfig, engine: Any) -> None:
        _sicken(engine, ailment_file)
        make_server(server, config, engine)

    WorkerServer.__init__ = make_sick_server  # type: ignore[method-assign, assignment]
    main()
