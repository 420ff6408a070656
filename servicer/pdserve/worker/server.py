"""A worker's life: listen, watch the engine, drain, exit."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

from pdserve import net, probes, rpc
from pdserve.worker.config import WorkerConfig
from pdserve.worker.decode_service import DecodeServicer
from pdserve.worker.prefill_service import PrefillServicer
from pdserve.worker.prompts import Prompts
from pdserve.worker.state import State
from pdserve_engine.config import is_loopback
from pdserve_engine.errors import Kind, ServeError
from pdserve_engine.fetch import Fetcher, HostPolicy
from pdserve_engine.protocol import Engine
from pdserve_proto.v1 import worker_pb2_grpc as stubs

logger = logging.getLogger(__name__)

_LOAD_LAG_SECONDS = 0.25
# Lets routers hear of the drain, and the engine send its last releases.
_LINGER_SECONDS = 0.5


class WorkerServer:
    def __init__(self, config: WorkerConfig, engine: Engine) -> None:
        self.state = State(config, engine)
        self._config = config
        self._fetcher = Fetcher(HostPolicy(config.allowed_media_hosts))
        self._decode: DecodeServicer | None = None
        prompts = Prompts(self.state, self._fetcher)
        role = config.engine.role
        self.rpc = rpc.Server(config.host, config.port, config.tls, [f"{role.title()}Service", "WorkerService"])
        stubs.add_WorkerServiceServicer_to_server(self.state, self.rpc.grpc)
        if role == "prefill":
            servicer = PrefillServicer(self.state, prompts, config.engine.lease_seconds)
            stubs.add_PrefillServiceServicer_to_server(servicer, self.rpc.grpc)
        else:
            self._decode = DecodeServicer(self.state, prompts)
            stubs.add_DecodeServiceServicer_to_server(self._decode, self.rpc.grpc)

    async def run(self, stop: asyncio.Event) -> bool:
        """Serves until `stop` is set or the engine dies. Returns whether the engine was alive at the end."""
        config, state = self._config, self.state
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(state.engine.close)
            stack.push_async_callback(self._fetcher.close)
            await self.rpc.grpc.start()
            stack.push_async_callback(self.rpc.grpc.stop, None)
            if config.metrics_port:
                routes = probes.routes(state.metrics.registry, state.unhealthy, state.unready)
                stack.push_async_callback((await probes.listen_alone(routes, config.host, config.metrics_port)).cleanup)
            if not is_loopback(config.host) and not (config.tls and config.tls.ca):
                logger.warning("anyone who can reach this port can use the worker; set --tls-client-ca to stop that")
            address = net.join(config.host, self.rpc.port)
            logger.info("worker ready", extra={"worker": state.info.worker_id, "address": address})

            await self.rpc.serve_until(stop, state.unready, dead=lambda: state.engine.health() == "dead")
            await self._drain()
            return state.engine.health() != "dead"

    async def _drain(self) -> None:
        state, config = self.state, self._config
        state.drain()
        dead = state.engine.health() == "dead"
        logger.log(logging.ERROR if dead else logging.INFO, "the engine has died; exiting" if dead else "draining")
        await self._wait(lambda: not state.requests, config.grace_seconds)
        if self._decode:
            self._decode.interrupt(ServeError(Kind.WORKER_LOST if dead else Kind.DRAINING, state.unready()))
        else:
            await asyncio.sleep(_LOAD_LAG_SECONDS)  # The engine's load lags by a step.
            await self._wait(lambda: not state.engine.load().blocks_used, config.engine.lease_seconds)
        await asyncio.sleep(_LINGER_SECONDS)

    async def _wait(self, done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline and self.state.engine.health() == "ok":
            await asyncio.sleep(0.02)
