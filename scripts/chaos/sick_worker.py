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
from pdserve.worker.server import EncoderServer, WorkerServer
from pdserve_engine.errors import Kind, ServeError
from pdserve_engine.types import Job, Transfer

_OF_ANY_ROLE = ("fail", "hang", "slow")
AILMENTS = {"prefill": _OF_ANY_ROLE, "decode": (*_OF_ANY_ROLE, "lose loads", "cut loads"), "encode": _OF_ANY_ROLE}
KILLS = {"prefill": "kills prefill", "decode": "kills decode"}
"""A request with this stop string kills whichever worker does that role's leg."""

_SLOW_SECONDS = 1.5


def _sicken(engine: Any, role: str, file: Path) -> None:
    async def suffer(transfer: Transfer | None) -> None:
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
        async def call(job: Job, *given: Transfer | None) -> Any:
            stop, transfer = job.prompt.plan.stop, next(iter(given), None)
            if (KILLS["prefill"] in stop and not transfer) or (KILLS["decode"] in stop and given):
                os.kill(os.getpid(), signal.SIGKILL)
            await suffer(transfer)
            return await method(job, *given)

        return call

    async def encode(*given: Any) -> Any:
        await suffer(None)
        return await healthy(*given)

    if role == "encode":
        healthy, engine.encode = engine.encode, encode
    else:
        engine.prefill, engine.submit = after_suffering(engine.prefill), after_suffering(engine.submit)


if __name__ == "__main__":
    ailment_file, kind = Path(sys.argv.pop(1)), EncoderServer if sys.argv[1] == "encode" else WorkerServer
    make_server: Any = kind.__init__

    def make_sick_server(server: object, config: WorkerConfig, engine: Any) -> None:
        _sicken(engine, config.engine.role, ailment_file)
        make_server(server, config, engine)

    kind.__init__ = make_sick_server  # type: ignore[method-assign, assignment]
    main()
