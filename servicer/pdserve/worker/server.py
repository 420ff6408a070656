"""A worker's life: listen, watch the engine, drain, exit."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

from pdserve.telemetry import probes
from pdserve.transport import net, rpc
from pdserve.worker.base import BaseWorker
from pdserve.worker.config import ENCODER_MAX_REQUESTS, WorkerConfig
from pdserve.worker.media.encoders import Encoders
from pdserve.worker.media.fetch import Fetcher
from pdserve.worker.media.files import Files
from pdserve.worker.media.url_policy import HostPolicy
from pdserve.worker.prompts.prompts import Prompts
from pdserve.worker.services.common import EncoderServicer, WorkerServicer
from pdserve.worker.services.decode import DecodeServicer
from pdserve.worker.services.decode_call import DecodeCall
from pdserve.worker.services.encode import EncodeServicer
from pdserve.worker.services.precompute import Precomputer
from pdserve.worker.services.prefill import PrefillServicer
from pdserve.worker.services.prefill_call import PrefillCall
from pdserve.worker.state import Worker
from pdserve_engine import limits
from pdserve_engine.config import is_loopback
from pdserve_engine.errors import Kind, ServeError
from pdserve_engine.process.tasks import Background
from pdserve_engine.protocol import Encoder, Engine
from pdserve_proto.v1 import worker_pb2_grpc as stubs

logger = logging.getLogger(__name__)

_LOAD_LAG_SECONDS = 0.25
# The last request to leave a draining decode worker may have been preempted, and come back.
_RESUME_SECONDS = 0.25
# Lets routers hear of the drain, and the engine send its last releases.
_LINGER_SECONDS = 0.5


class _Server:
    def __init__(self, config: WorkerConfig, worker: BaseWorker) -> None:
        self.worker = worker
        self._config = config
        services = [f"{config.engine.role.title()}Service", "WorkerService"]
        self.rpc = rpc.Server(config.host, config.port, config.tls, services, limits.MEDIA_BYTES)

    def _start(self, stack: contextlib.AsyncExitStack, tasks: Background) -> None:
        """Starts what its role needs beside the calls."""

    async def _finish(self, dead: bool) -> None:
        """Lets the open calls end, once the worker takes no new ones."""
        await self._wait(lambda: not self.worker.requests, self._config.grace_seconds)
        self.worker.close()

    async def run(self, stop: asyncio.Event) -> bool:
        """Serves until `stop` is set or the engine dies. Returns whether the engine was alive at the end."""
        config, worker = self._config, self.worker
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(worker.engine.close)
            tasks = await stack.enter_async_context(Background())
            tasks.spawn(worker.watchdog.run())
            self._start(stack, tasks)
            await self.rpc.grpc.start()
            stack.push_async_callback(self.rpc.grpc.stop, None)
            routes = probes.routes(worker.metrics.registry, worker.unhealthy, worker.unready)
            # Manifests that were written for vLLM's supervisor of ranks probe this path.
            routes.append(probes.probe("/readyz", worker.unready))
            for port in filter(None, (config.supervisor_port, config.metrics_port)):
                stack.push_async_callback((await probes.listen_alone(routes, config.host, port)).cleanup)
            if not is_loopback(config.host) and not (config.tls and config.tls.ca):
                logger.warning("anyone who can reach this port can use the worker; set --tls-client-ca to stop that")
            address = net.join(config.host, self.rpc.port)
            logger.info("worker ready", extra={"worker": worker.info.worker_id, "address": address})

            await self.rpc.serve_until(stop, worker.unready, dead=self._dead)
            await self._drain()
            return worker.engine.health() != "dead"

    def _dead(self) -> bool:
        self.worker.check_state()
        return self.worker.engine.health() == "dead"

    async def _drain(self) -> None:
        self.worker.drain()
        dead = self.worker.engine.health() == "dead"
        logger.log(logging.ERROR if dead else logging.INFO, "the engine has died; exiting" if dead else "draining")
        await self._finish(dead)
        await asyncio.sleep(_LINGER_SECONDS)

    async def _wait(self, done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline and self.worker.engine.health() == "ok":
            await asyncio.sleep(0.02)


class EncoderServer(_Server):
    def __init__(self, config: WorkerConfig, engine: Encoder) -> None:
        super().__init__(config, BaseWorker(config, engine, engine.facts, config.max_requests or ENCODER_MAX_REQUESTS))
        self.rpc.add(stubs.add_WorkerServiceServicer_to_server, EncoderServicer(self.worker))
        self.rpc.add(stubs.add_EncodeServiceServicer_to_server, EncodeServicer(self.worker, engine))


class WorkerServer(_Server):
    """A prefill or decode worker."""

    worker: Worker

    def __init__(self, config: WorkerConfig, engine: Engine) -> None:
        super().__init__(config, worker := Worker(config, engine))
        policy = HostPolicy(config.allowed_media_hosts, config.allowed_media_domains, config.media_redirects)
        self._fetcher = Fetcher(policy, Files(engine.renderer.memory.size))
        self._encoders = encoders = Encoders(config.encoder_tls, lambda each: worker.metrics.encoded.labels(each).inc())
        worker.failing_encoders = encoders.failing
        self.prompts = prompts = Prompts(
            engine.renderer, engine.facts, self._fetcher, worker.metrics, worker.meter, worker.adapters
        )
        self.rpc.add(stubs.add_WorkerServiceServicer_to_server, WorkerServicer(worker, prompts))
        self._decodes = config.engine.role == "decode"
        if not self._decodes:
            ahead, lease = Precomputer(worker, prompts), config.engine.lease_seconds
            prefill = PrefillServicer(
                worker, lambda *call: PrefillCall(worker, prompts, encoders, *call).run(), ahead, lease
            )
            self.rpc.add(stubs.add_PrefillServiceServicer_to_server, prefill)
        self._decode = DecodeServicer(worker, lambda *call: DecodeCall(worker, prompts, *call).run(), prompts.unpack)
        if self._decodes or worker.info.lends:
            self.rpc.add(stubs.add_DecodeServiceServicer_to_server, self._decode)

    def _start(self, stack: contextlib.AsyncExitStack, tasks: Background) -> None:
        stack.push_async_callback(self._fetcher.close)
        stack.push_async_callback(self._encoders.close)
        tasks.spawn(self.worker.adapters.drop_unused())
        if self._decodes or self.worker.info.lends:
            tasks.spawn(self.worker.room.run())

    async def _finish(self, dead: bool) -> None:
        worker, config, busy_at = self.worker, self._config, time.monotonic()

        def finished() -> bool:
            nonlocal busy_at
            if worker.requests or worker.room.promised.sequences:
                busy_at = time.monotonic()
            return time.monotonic() - busy_at > _RESUME_SECONDS

        await self._wait(finished if self._decodes else lambda: not worker.requests, config.grace_seconds)
        worker.close()
        self._decode.interrupt(ServeError(Kind.WORKER_LOST if dead else Kind.DRAINING, worker.unready()))
        if not self._decodes:
            await asyncio.sleep(_LOAD_LAG_SECONDS)  # The engine's load lags by a step.
            await self._wait(lambda: not worker.engine.load().blocks_used, config.engine.lease_seconds)
