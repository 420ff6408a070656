"""gRPC servers and channels, with the settings that every process shares."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from pdserve import errors, net
from pdserve.tls import Tls
from pdserve_engine import limits
from pdserve_engine.errors import Kind, ServeError, SetupError

Context = grpc.aio.ServicerContext[Any, Any]
Options = list[tuple[str, Any]]

_POLL_SECONDS = 0.5

# Room for a request at the limit to be refused by name, and for a continuation beside one.
_MESSAGE_BYTES = limits.BODY_BYTES + 32 * limits.MIB

# Pings find a peer that vanished. Neither side may object to them, however long a stream is silent.
_KEEPALIVE: Options = [
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_SERVER: Options = [
    *_KEEPALIVE,
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.max_receive_message_length", _MESSAGE_BYTES),
    # A burst of calls must reach our own admission check, not be cancelled in gRPC's queue.
    ("grpc.server.max_pending_requests", 16384),
    ("grpc.server.max_pending_requests_hard_limit", 32768),
    ("grpc.so_reuseport", 0),
]
_CHANNEL: Options = [
    *_KEEPALIVE,
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
]


def channel_options(tls: Tls | None, name: str | None = None) -> Options:
    """`name` is the DNS name that an address was resolved from."""
    expected = tls and (tls.server_name or name)
    return [*_CHANNEL, ("grpc.ssl_target_name_override", expected)] if expected else _CHANNEL


def channel(address: str, tls: Tls | None, name: str | None = None) -> grpc.aio.Channel:
    if tls:
        return grpc.aio.secure_channel(address, tls.channel_credentials(), channel_options(tls, name))
    return grpc.aio.insecure_channel(address, channel_options(None))


def metadata(context: Context) -> dict[str, Any]:
    return dict(tuple(context.invocation_metadata() or ()))  # type: ignore[arg-type, unused-ignore]


async def abort(context: Context, failure: ServeError) -> None:
    wire = errors.to_proto(failure)
    trailers: list[tuple[str, str | bytes]] = [(errors.TRAILER, wire.SerializeToString())]
    if failure.kind is Kind.OVERLOADED:
        trailers.append(("grpc-retry-pushback-ms", "1000"))
    await context.abort(errors.RULES[failure.kind].code, wire.message, tuple(trailers))


@asynccontextmanager
async def boundary(context: Context) -> AsyncIterator[None]:
    """Ends a failed call with its typed status."""
    try:
        yield
    except errors.CALLER_GONE:
        pass
    except Exception as error:  # noqa: BLE001  `report` logs the traceback.
        await abort(context, errors.report(error))


class Server:
    """Serves standard health and reflection beside the given services of `pdserve.v1`."""

    def __init__(self, host: str, port: int, tls: Tls | None, services: Sequence[str]) -> None:
        self.grpc = grpc.aio.server(options=_SERVER)
        self._names = [f"pdserve.v1.{service}" for service in services]
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        reflection.enable_server_reflection([*self._names, health.SERVICE_NAME, reflection.SERVICE_NAME], self.grpc)
        address = net.join(host, port)
        try:
            if tls:
                self.port = self.grpc.add_secure_port(address, tls.server_credentials())
            else:
                self.port = self.grpc.add_insecure_port(address)
        except RuntimeError as error:
            raise SetupError(f"cannot listen on {address}: choose another port") from error

    async def serve_until(self, stop: asyncio.Event, unready: Callable[[], str], dead: Callable[[], bool]) -> None:
        """Keeps the health service true, and leaves it at not serving."""
        stopping, announced = asyncio.create_task(stop.wait()), None
        try:
            while not (stopping.done() or dead()):
                ready = not unready()
                if ready != announced:
                    await self.set_serving(ready)
                    announced = ready
                await asyncio.wait([stopping], timeout=_POLL_SECONDS)
        finally:
            stopping.cancel()
        await self.set_serving(False)

    async def set_serving(self, serving: bool) -> None:
        response = health_pb2.HealthCheckResponse
        for name in ("", *self._names):
            await self._health.set(name, response.SERVING if serving else response.NOT_SERVING)
