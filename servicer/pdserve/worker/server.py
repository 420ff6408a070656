"""A worker's life: listen, watch the engine, drain, exit."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

from pdserve.telemetry import probes
from pdserve.transport import net, rpc
from pdserve.worker.config import WorkerConfig
from pdserve.worker.media.fetch import Fetcher
from pdserve.worker.media.url_policy import HostPolicy
from pdserve.worker.prompts.prompts import Prompts
from pdserve.worker.services.common import CommonServicer
from pdserve.worker.services.decode import DecodeServicer
from pdserve.worker.services.prefill import PrefillServicer
from pdserve.worker.state import WorkerService
from pdserve_engine import limits
from pdserve_engine.config import is_loopback
from pdserve_engine.errors import Kind, ServeError
from pdserve_engine.process.tasks import Background
from pdserve_engine.protocol import Engine
from pdserve_proto.v1 import worker_pb2_grpc as stubs

logger = logging.getLogger(__name__)

_LOAD_LAG_SECONDS = 0.25
# The last request to leave a draining decode worker may have been preempted, and come back.
_RESUME_SECONDS = 0.25
# Lets routers hear of the drain, and the engine send its last releases.
_LINGER_SECONDS = 0.5


class WorkerServer:
    """Joins an engine to the gRPC services of its role."""

    def __init__(self, config: WorkerConfig, engine: Engine) -> None:
        self.service = WorkerService(config, engine)
        self._config = config
        policy = HostPolicy(config.allowed_media_hosts, config.allowed_media_domains, config.media_redirects)
        self._fetcher = Fetcher(policy, self.service.files)
        prompts = Prompts(self.service, self._fetcher)
        role = config.engine.role
        services = [f"{role.title()}Service", "WorkerService"]
        self.rpc = rpc.Server(config.host, config.port, config.tls, services, limits.MEDIA_BYTES)
        self.rpc.add(stubs.add_WorkerServiceServicer_to_server, CommonServicer(self.service, prompts))
        if role == "prefill":
            servicer = PrefillServicer(self.service, prompts, config.engine.lease_seconds)
            self.rpc.add(stubs.add_PrefillServiceServicer_to_server, servicer)
        self._decode = DecodeServicer(self.service, prompts)
        self._generates = role == "decode" or self.service.info.lends
        if self._generates:
            self.rpc.add(stubs.add_DecodeServiceServicer_to_server, self._decode)

    async def run(self, stop: asyncio.Event) -> bool:
        """Serves until `stop` is set or the engine dies. Returns whether the engine was alive at the end."""
        config, service = self._config, self.service
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(service.engine.close)
            stack.push_async_callback(self._fetcher.close)
            if self._generates:
                (await stack.enter_async_context(Background())).spawn(service.room.run())
            await self.rpc.grpc.start()
            stack.push_async_callback(self.rpc.grpc.stop, None)
            routes = probes.routes(service.metrics.registry, service.unhealthy, service.unready)
            # Manifests that were written for vLLM's supervisor of ranks probe this path.
            routes.append(probes.probe("/readyz", service.unready))
            for port in filter(None, (config.supervisor_port, config.metrics_port)):
                stack.push_async_callback((await probes.listen_alone(routes, config.host, port)).cleanup)
            if not is_loopback(config.host) and not (config.tls and config.tls.ca):
                logger.warning("anyone who can reach this port can use the worker; set --tls-client-ca to stop that")
            address = net.join(config.host, self.rpc.port)
            logger.info("worker ready", extra={"worker": service.info.worker_id, "address": address})

            await self.rpc.serve_until(stop, service.unready, dead=self._dead)
            await self._drain()
            return service.engine.health() != "dead"

    def _dead(self) -> bool:
        self.service.check_state()
        return self.service.engine.health() == "dead"

    async def _drain(self) -> None:
        service, config = self.service, self._config
        service.drain()
        dead = service.engine.health() == "dead"
        logger.log(logging.ERROR if dead else logging.INFO, "the engine has died; exiting" if dead else "draining")
        busy_at = time.monotonic()

        def finished() -> bool:
            nonlocal busy_at
            if service.requests or service.room.promised.sequences:
                busy_at = time.monotonic()
            return time.monotonic() - busy_at > _RESUME_SECONDS

        decodes = config.engine.role == "decode"
        await self._wait(finished if decodes else lambda: not service.requests, config.grace_seconds)
        service.close()
        self._decode.interrupt(ServeError(Kind.WORKER_LOST if dead else Kind.DRAINING, service.unready()))
        if not decodes:
            await asyncio.sleep(_LOAD_LAG_SECONDS)  # The engine's load lags by a step.
            await self._wait(lambda: not service.engine.load().blocks_used, config.engine.lease_seconds)
        await asyncio.sleep(_LINGER_SECONDS)

    async def _wait(self, done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline and self.service.engine.health() == "ok":
            await asyncio.sleep(0.02)
