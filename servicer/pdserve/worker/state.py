"""Whether a worker takes work, how much it has, and `WorkerService`, which reports both."""

import asyncio
import contextlib
import secrets
from collections.abc import Iterator
from importlib import metadata

from pdserve import rpc
from pdserve.worker.config import WorkerConfig
from pdserve.worker.metrics import Metrics
from pdserve_engine import sealed
from pdserve_engine.errors import Kind, ServeError
from pdserve_engine.protocol import Engine
from pdserve_proto.v1 import worker_pb2 as wb

_HEARTBEAT_SECONDS = 0.5

_REFUSALS = {
    wb.WORKER_STATE_DRAINING: (Kind.DRAINING, "the worker is shutting down"),
    wb.WORKER_STATE_STALLED: (Kind.WORKER_LOST, "the engine does not answer"),
    wb.WORKER_STATE_DEAD: (Kind.WORKER_LOST, "the engine has died"),
}


class State:
    def __init__(self, config: WorkerConfig, engine: Engine) -> None:
        facts = engine.facts
        self.engine = engine
        self.requests = 0
        self.info = wb.WorkerInfo(
            worker_id=f"{config.engine.role}-{secrets.token_hex(6)}",
            role=f"ROLE_{config.engine.role.upper()}",
            model_names=facts.model_names,
            max_model_len=facts.max_model_len,
            pairing={**facts.pairing, "plan_version": str(sealed.VERSION)},
            max_requests=config.max_requests,
            kv_block_size=facts.block_size,
            kv_blocks=facts.blocks,
            version=metadata.version("pdserve"),
        )
        self.metrics = metrics = Metrics()
        metrics.requests.set_function(lambda: self.requests)
        metrics.kv_blocks_used.set_function(lambda: engine.load().blocks_used)
        metrics.kv_usage.set_function(lambda: engine.load().blocks_used / facts.blocks)
        self._draining = asyncio.Event()

    def drain(self) -> None:
        self._draining.set()

    @property
    def state(self) -> wb.WorkerState:
        health = self.engine.health()
        if health != "ok":
            return wb.WORKER_STATE_DEAD if health == "dead" else wb.WORKER_STATE_STALLED
        return wb.WORKER_STATE_DRAINING if self._draining.is_set() else wb.WORKER_STATE_SERVING

    def unready(self) -> str:
        return _REFUSALS.get(self.state, (None, ""))[1]

    def unhealthy(self) -> str:
        return "" if self.engine.health() == "ok" else self.unready()

    @contextlib.contextmanager
    def admit(self, choices: int, under_way: bool) -> Iterator[None]:
        """A request that is `under_way` has tokens at its caller or KV on prefill, so it gets extra room."""
        if refusal := _REFUSALS.get(self.state):
            raise ServeError(*refusal)
        limit = self.info.max_requests
        if self.requests + choices > (2 * limit if under_way else limit):
            raise ServeError(Kind.OVERLOADED, f"the worker is at its limit of {limit} requests (--max-requests)")
        self.requests += choices
        try:
            yield
        finally:
            self.requests -= choices

    async def GetInfo(self, request: wb.GetInfoRequest, context: rpc.Context) -> wb.WorkerInfo:
        return self.info

    async def WatchStatus(self, request: wb.WatchStatusRequest, context: rpc.Context) -> None:
        async with rpc.boundary(context):
            while True:
                announced = self._draining.is_set()
                await context.write(self._status())
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_HEARTBEAT_SECONDS):
                        await (asyncio.Event() if announced else self._draining).wait()

    def _status(self) -> wb.WorkerStatus:
        load = self.engine.load()
        return wb.WorkerStatus(
            state=self.state,
            requests=self.requests,
            running=load.running,
            waiting=load.waiting,
            kv_blocks_used=load.blocks_used,
        )
