"""The one stream that carries a router's calls to a decode worker."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

import grpc

from pdserve import errors, tracing
from pdserve_proto.v1 import worker_pb2 as wb

OnEvent = Callable[[wb.DecodeEvent], bool]
"""Takes an `accepted` or a `delta`. Returns whether the call is complete."""


class DecodeLink:
    def __init__(self, stub: Any) -> None:
        self._stub = stub
        self._ids = itertools.count(1)
        self._calls: dict[int, tuple[OnEvent, asyncio.Future[None]]] = {}
        self._outgoing: asyncio.Queue[wb.DecodeManyRequest] = asyncio.Queue()

    async def run(self) -> None:
        """Returns when the stream has ended. Events go to their calls at once, so no caller can hold it up."""
        stream = self._stub.DecodeMany()
        writer = asyncio.create_task(self._write(stream))
        try:
            while (step := await stream.read()) is not grpc.aio.EOF:
                for event in step.events:
                    if call := self._calls.get(event.call_id):
                        self._deliver(event, *call)
        except grpc.RpcError:
            pass
        finally:
            writer.cancel()
            stream.cancel()

    async def _write(self, stream: Any) -> None:
        try:
            while True:
                await stream.write(await self._outgoing.get())
        except (grpc.RpcError, asyncio.InvalidStateError):
            pass  # The reader sees the same failure.

    def _deliver(self, event: wb.DecodeEvent, on_event: OnEvent, done: asyncio.Future[None]) -> None:
        if done.done():
            return
        try:
            if event.HasField("error"):
                raise errors.from_proto(event.error)
            if on_event(event):
                done.set_result(None)
        except Exception as error:  # noqa: BLE001  Raised again in the call that it belongs to.
            done.set_exception(error)

    def start(self, request: wb.DecodeRequest, on_event: OnEvent) -> asyncio.Future[None]:
        """The future ends with the call. Cancelling it cancels the call."""
        call_id, done = next(self._ids), asyncio.get_running_loop().create_future()
        self._calls[call_id] = (on_event, done)
        self._outgoing.put_nowait(wb.DecodeManyRequest(call_id=call_id, start=request, trace_context=tracing.headers()))

        def end(_: object) -> None:
            del self._calls[call_id]
            if done.cancelled() or done.exception():
                self._outgoing.put_nowait(wb.DecodeManyRequest(call_id=call_id, cancel=True))

        done.add_done_callback(end)
        return done
