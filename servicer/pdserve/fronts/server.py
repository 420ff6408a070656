"""Runs a router: it listens, finds its workers, and finishes its open requests before it exits."""

import asyncio
import contextlib
import logging
import time

from pdserve.fronts.grpc import GrpcFront
from pdserve.fronts.http.app import make_app
from pdserve.router.config import RouterConfig
from pdserve.router.router import Router
from pdserve.telemetry import probes
from pdserve.transport import net, rpc
from pdserve_engine.config import is_loopback
from pdserve_engine.process.tasks import Background
from pdserve_proto.v1 import inference_pb2_grpc, router_pb2_grpc

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


class RouterServer:
    def __init__(self, config: RouterConfig) -> None:
        self.router = Router(config)
        self.rpc = rpc.Server(config.host, config.grpc_port, config.tls, ["InferenceService", "RouterService"])
        front = GrpcFront(self.router)
        self.rpc.add(inference_pb2_grpc.add_InferenceServiceServicer_to_server, front, front.refuse)
        self.rpc.add(router_pb2_grpc.add_RouterServiceServicer_to_server, front, front.refuse)

    async def run(self, stop: asyncio.Event) -> None:
        router = self.router
        async with contextlib.AsyncExitStack() as stack:
            router.pool.start()
            stack.push_async_callback(router.pool.close)
            await stack.enter_async_context(router.pool.health.probing())
            tasks = await stack.enter_async_context(Background())
            tasks.spawn(router.lag.watch())
            tasks.spawn(router.adapters.run())
            for keys in (router.keys, router.admin_keys):
                tasks.spawn(keys.follow())
            await self._listen(stack)

            await self.rpc.serve_until(stop, router.unready, dead=lambda: False)
            logger.info("draining")
            router.draining = True
            deadline = time.monotonic() + router.config.grace_seconds
            while router.open_requests and time.monotonic() < deadline:
                await asyncio.sleep(_POLL_SECONDS)
            router.end_requests()  # Each front gives its requests a second to send the error.

    async def _listen(self, stack: contextlib.AsyncExitStack) -> None:
        router, config = self.router, self.router.config
        await self.rpc.set_serving(False)
        await self.rpc.grpc.start()
        stack.push_async_callback(self.rpc.grpc.stop, 1)
        routes = probes.routes(router.metrics.registry, unhealthy=lambda: "", unready=router.unready)
        context = self.rpc.certificates.http_context() if self.rpc.certificates else None
        http = await probes.listen(make_app(router, routes), config.host, config.http_port, context)
        stack.push_async_callback(http.cleanup)
        if config.metrics_port:
            stack.push_async_callback((await probes.listen_alone(routes, config.host, config.metrics_port)).cleanup)
        if not is_loopback(config.host) and not (router.keys.required or (config.tls and config.tls.ca)):
            logger.warning("anyone who can reach this router can use it; set --api-key-file or --tls-client-ca")
        addresses = {"http": net.join(config.host, config.http_port), "grpc": net.join(config.host, self.rpc.port)}
        logger.info("router listening", extra=addresses)
