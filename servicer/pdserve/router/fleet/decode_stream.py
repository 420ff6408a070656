"""The one stream that carries a router's calls to a decode worker."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any

import grpc

from pdserve.contract import errors
from pdserve.telemetry import tracing
from pdserve_proto.v1 import worker_pb2 as wb

OnEvent = Callable[[wb.DecodeEvent], bool]
"""Takes an `accepted` or a `delta`. Returns whether the call is complete."""

# Longer than the prefill of a short prompt, to which a millisecond matters.
_HOLD_SECONDS = 0.05


class DecodeLink:
    """Sends calls down a `DecodeMany` stream, and gives each its own events."""

    def __init__(self, stub: Any, on_message: Callable[[wb.DecodeManyResponse], None]) -> None:
        self._stub = stub
        self._on_message = on_message
        self._ids = itertools.count(1)
        self._calls: dict[int, tuple[OnEvent, asyncio.Future[None]]] = {}
        self._outgoing: deque[wb.DecodeManyRequest] = deque()
        self._due = asyncio.Event()

    async def run(self) -> None:
        """Returns when the stream has ended. Events go to their calls at once, so no caller can hold it up."""
        stream = self._stub.DecodeMany()
        writer = asyncio.create_task(self._write(stream))
        try:
            while (step := await stream.read()) is not grpc.aio.EOF:
                self._on_message(step)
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
                await self._due.wait()
                while self._outgoing:
                    if (message := self._outgoing.popleft()).reserve.begun:  # The call to prefill goes out first.
                        await asyncio.sleep(0)
                    await stream.write(message)
                self._due.clear()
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

    def send(self, message: wb.DecodeManyRequest) -> None:
        """Nothing waits for a reservation that has begun. On an idle link it is held for the next message, so that
        waking the worker takes no time from the first token."""
        if message.reserve.begun and not (self._outgoing or self._calls):
            asyncio.get_running_loop().call_later(_HOLD_SECONDS, self._due.set)
        else:
            self._due.set()
        self._outgoing.append(message)

    def start(self, request: wb.DecodeRequest, on_event: OnEvent) -> asyncio.Future[None]:
        """The future ends with the call. Cancelling it cancels the call."""
        call_id, done = next(self._ids), asyncio.get_running_loop().create_future()
        self._calls[call_id] = (on_event, done)
        self.send(wb.DecodeManyRequest(call_id=call_id, start=request, trace_context=tracing.headers()))

        def end(_: object) -> None:
            del self._calls[call_id]
            if done.cancelled() or done.exception():
                self.send(wb.DecodeManyRequest(call_id=call_id, cancel=True))

        done.add_done_callback(end)
        return done
