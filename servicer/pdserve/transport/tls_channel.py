"""A TLS channel that takes up new certificates. In gRPC's Python API, a channel keeps its first ones for life."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partialmethod
from typing import Any, Self

import grpc

from pdserve.transport import file_watch
from pdserve.transport.tls import Tls


class RenewingChannel:
    """Stands in for `grpc.aio.Channel`. An open connection needs no certificate, so the channel under it is replaced
    only when it cannot connect, and then no call is running on it."""

    def __init__(self, address: str, tls: Tls, options: Sequence[tuple[str, Any]]) -> None:
        self._credentials = file_watch.Watched("client certificates", tls.files, tls.channel_credentials)
        self._address, self._options = address, options
        self._channel = self._open()
        self._polled_at = time.monotonic()
        self._closing: asyncio.Task[None] | None = None

    def _open(self) -> grpc.aio.Channel:
        return grpc.aio.secure_channel(self._address, self._credentials.value, self._options)

    def _current(self) -> grpc.aio.Channel:
        due = time.monotonic() - self._polled_at >= file_watch.POLL_SECONDS
        if due and self._channel.get_state() is grpc.ChannelConnectivity.TRANSIENT_FAILURE:
            self._polled_at = time.monotonic()
            if self._credentials.poll():
                self._closing = asyncio.create_task(self._channel.close(None))
                self._channel = self._open()
        return self._channel

    def _method(self, kind: str, *path: Any, **codecs: Any) -> Callable[..., Any]:
        return lambda *request, **options: getattr(self._current(), kind)(*path, **codecs)(*request, **options)

    unary_unary = partialmethod(_method, "unary_unary")
    unary_stream = partialmethod(_method, "unary_stream")
    stream_unary = partialmethod(_method, "stream_unary")
    stream_stream = partialmethod(_method, "stream_stream")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._channel, name)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._channel.close(None)
