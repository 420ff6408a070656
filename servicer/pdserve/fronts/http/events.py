"""Streams a reply as server-sent events."""

import asyncio
import contextlib
import time

from aiohttp import web

from pdserve.contract.deltas import AnyDelta
from pdserve.fronts.http.dialects.dialect import Writer
from pdserve.fronts.http.sending import send
from pdserve.router.request.outbox import Batch
from pdserve.router.router import Reply

# With more than this many bytes unsent, a stream goes through aiohttp, which waits for the caller.
_BACKLOG_BYTES = 16384
_KEEP_ALIVE = b": keep-alive\n\n"


class EventStream:
    def __init__(self, request: web.Request, response: web.StreamResponse, reply: Reply, idle_seconds: float) -> None:
        """The stream sends a keep-alive comment after `idle_seconds` of silence. 0 turns that off."""
        self._request = request
        self._response = response
        self._reply = reply
        self._idle_seconds = idle_seconds
        self._wrote_at = 0.0
        response.content_type, response.charset = "text/event-stream", "utf-8"
        response.headers.update({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def take(self) -> Batch:
        """Waits for the next batch of deltas, and sends keep-alives meanwhile."""
        if not self._idle_seconds:
            return await self._reply.take()
        self._wrote_at = time.monotonic()
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._wrote_at + self._idle_seconds - time.monotonic()):
                    return await self._reply.take()
            if time.monotonic() - self._wrote_at >= self._idle_seconds:
                self._reply.outbox.busy_since = time.monotonic()
                await send(self._request, self._response, [_KEEP_ALIVE], last=False)
                self._wrote_at = time.monotonic()

    async def write(self, writer: Writer, first: Batch) -> None:
        request, response, keeps_alive = self._request, self._response, bool(self._idle_seconds)
        await send(request, response, writer.chunks(first), last=False)
        transport = request.transport

        def write_now(number: int, delta: AnyDelta) -> bool:
            if not transport or transport.is_closing() or transport.get_write_buffer_size() > _BACKLOG_BYTES:
                return False
            if data := writer.quick_chunk(number, delta):
                transport.write(b"%x\r\n%b\r\n" % (len(data), data))
                if keeps_alive:
                    self._wrote_at = time.monotonic()
            return data is not None

        if response.headers.get("Transfer-Encoding") == "chunked":
            self._reply.outbox.shortcut = write_now
        while batch := await self.take():
            await send(request, response, writer.chunks(batch), last=False)
        await send(request, response, writer.end(), last=True)
