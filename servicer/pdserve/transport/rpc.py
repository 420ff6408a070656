"""gRPC servers and channels, with the settings that every process shares."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, cast

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from pdserve.contract import errors
from pdserve.runtime import gc_policy
from pdserve.transport import net
from pdserve.transport.tls import Certificates, Tls
from pdserve.transport.tls_channel import RenewingChannel
from pdserve_engine import limits
from pdserve_engine.errors import ServeError, SetupError, invalid
from pdserve_engine.process.tasks import Background

Context = grpc.aio.ServicerContext[Any, Any]
Options = list[tuple[str, Any]]
Refuse = Callable[[str, Context, ServeError], Awaitable[None]]
"""Ends a call whose request is malformed. It is given the name of the call's method."""

_POLL_SECONDS = 0.5

# A message may exceed the body limit, so that we refuse a large request ourselves and a continuation fits beside one.
MESSAGE_BYTES = limits.BODY_BYTES + 32 * limits.MIB

# Pings find a peer that vanished. Neither side may object to them, however long a stream is silent.
_KEEPALIVE: Options = [
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),  # Otherwise gRPC waits a minute for a ping, whatever the line above says.
    ("grpc.http2.max_pings_without_data", 0),
]
_SERVER: Options = [
    *_KEEPALIVE,
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_ping_strikes", 0),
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
        return cast(grpc.aio.Channel, RenewingChannel(address, tls, channel_options(tls, name)))
    return grpc.aio.insecure_channel(address, channel_options(None))


def blocking_channel(address: str, tls: Tls | None) -> grpc.Channel:
    if tls:
        return grpc.secure_channel(address, tls.channel_credentials(), channel_options(tls))
    return grpc.insecure_channel(address, channel_options(None))


def metadata(context: Context) -> dict[str, Any]:
    return dict(tuple(context.invocation_metadata() or ()))  # type: ignore[arg-type, unused-ignore]


async def next_request(context: Context) -> Any:
    """A stream's next request, or None at its end. gRPC's iterator would keep each in memory until the next came."""
    request = await context.read()
    if isinstance(request, ServeError):
        raise request
    return None if request is grpc.aio.EOF else request


async def abort(context: Context, failure: ServeError) -> None:
    await context.abort(errors.RULES[failure.kind].code, *errors.to_rpc(failure))


@asynccontextmanager
async def boundary(context: Context) -> AsyncIterator[None]:
    """Ends a failed call with its typed status."""
    try:
        yield
    except errors.CALLER_GONE:
        pass
    except Exception as error:  # noqa: BLE001  `report` logs the traceback.
        await abort(context, errors.report(error))


async def _refuse(_: str, context: Context, error: ServeError) -> None:
    await abort(context, errors.report(error))


class _TypedParsing:
    """Stands in for a server while a generated stub adds its service, so that requests are parsed inside the call.

    gRPC would answer a malformed one with UNKNOWN, and log a traceback. An interceptor would slow every call.
    """

    def __init__(self, server: grpc.aio.Server, refuse: Refuse) -> None:
        self._server = server
        self._refuse = refuse

    def add_generic_rpc_handlers(self, _: object) -> None:
        """Does nothing, since a stub offers the same handlers to the method below."""

    def add_registered_method_handlers(self, service: str, handlers: Mapping[str, Any]) -> None:
        parsing = {name: _parsing(f"/{service}/{name}", each, self._refuse) for name, each in handlers.items()}
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, parsing)])


def _parsing(method: str, handler: Any, refuse: Refuse) -> Any:
    kind = next(kind for kind in ("unary_unary", "unary_stream", "stream_stream") if getattr(handler, kind))

    def parse(data: bytes) -> Any:
        gc_policy.count_received(len(data))
        try:
            return handler.request_deserializer(data)
        except DecodeError:
            return invalid("the request is not a valid protobuf message of this call's type")

    async def checked(requests: AsyncIterator[Any]) -> AsyncIterator[Any]:
        async for request in requests:
            if isinstance(request, ServeError):
                raise request
            yield request

    async def serve(request: Any, context: Context) -> Any:
        if isinstance(request, ServeError):
            return await refuse(method, context, request)
        return await getattr(handler, kind)(checked(request) if handler.request_streaming else request, context)

    async def read_and_serve(_: Any, context: Context) -> None:
        """gRPC would keep a lone request, and its bytes, for as long as the call's responses stream."""
        request = await context.read()
        if request is grpc.aio.EOF or isinstance(request, ServeError):
            return await refuse(method, context, request or invalid("the call has no request"))
        serving = handler.unary_stream(request, context)
        del request
        await serving

    if kind == "unary_stream":
        return grpc.stream_stream_rpc_method_handler(read_and_serve, parse, handler.response_serializer)
    return getattr(grpc, f"{kind}_rpc_method_handler")(serve, parse, handler.response_serializer)


class Server:
    """Serves standard health and reflection beside the given services of `pdserve.v1`."""

    def __init__(self, host: str, port: int, tls: Tls | None, services: Sequence[str], media_bytes: int = 0) -> None:
        """`media_bytes` is the room in a message for copies of media files, beside the request."""
        largest = ("grpc.max_receive_message_length", MESSAGE_BYTES + media_bytes)
        self.grpc = grpc.aio.server(options=[*_SERVER, largest])
        self._names = [f"pdserve.v1.{service}" for service in services]
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        reflection.enable_server_reflection([*self._names, health.SERVICE_NAME, reflection.SERVICE_NAME], self.grpc)
        self.certificates = Certificates(tls) if tls else None
        address = net.join(host, port)
        try:
            if self.certificates:
                self.port = self.grpc.add_secure_port(address, self.certificates.grpc_credentials)
            else:
                self.port = self.grpc.add_insecure_port(address)
        except RuntimeError as error:
            raise SetupError(f"cannot listen on {address}: choose another port") from error

    def add(self, add_to_server: Callable[[Any, Any], None], servicer: object, refuse: Refuse = _refuse) -> None:
        add_to_server(servicer, _TypedParsing(self.grpc, refuse))

    async def serve_until(self, stop: asyncio.Event, unready: Callable[[], str], dead: Callable[[], bool]) -> None:
        """Keeps the health status and the certificates up to date until the end, and then reports not serving."""
        async with Background() as tasks:
            stopping, announced = tasks.spawn(stop.wait()), None
            if self.certificates:
                tasks.spawn(self.certificates.follow())
            while not (stopping.done() or dead()):
                ready = not unready()
                if ready != announced:
                    await self.set_serving(ready)
                    announced = ready
                await asyncio.wait([stopping], timeout=_POLL_SECONDS)
        await self.set_serving(False)

    async def set_serving(self, serving: bool) -> None:
        response = health_pb2.HealthCheckResponse
        for name in ("", *self._names):
            await self._health.set(name, response.SERVING if serving else response.NOT_SERVING)
