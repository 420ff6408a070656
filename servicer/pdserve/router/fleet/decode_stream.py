"""The one stream that carries a router's calls to a decode worker."""

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from pdserve.contract import deltas, errors
from pdserve.telemetry import tracing
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb

OnEvent = Callable[[wb.Accepted | deltas.AnyDelta], bool]
"""Takes a call's next event. Returns whether the call is complete."""

# Longer than the prefill of a short prompt, to which a millisecond matters.
_HOLD_SECONDS = 0.05
# A larger call is sent in parts of this size, with other calls' messages between them.
_PART_BYTES = 1 << 20
# An id takes up to three bytes, and a prompt that is sent ahead has to fit in one part.
_MOST_AHEAD_TOKENS = _PART_BYTES // 3


def _in_parts(call_id: int, request: wb.DecodeRequest, trace: dict[str, str]) -> Iterator[wb.DecodeManyRequest]:
    data = request.SerializeToString()
    for start in range(0, len(data), _PART_BYTES):
        yield wb.DecodeManyRequest(call_id=call_id, start_part=data[start : start + _PART_BYTES])
    yield wb.DecodeManyRequest(call_id=call_id, start={}, trace_context=trace)


class DecodeStream:
    def __init__(self, stub: Any, on_message: Callable[[wb.DecodeManyResponse], None]) -> None:
        self._stub = stub
        self._on_message = on_message
        self._ids = itertools.count(1)
        self._calls: dict[int, tuple[OnEvent, asyncio.Future[None]]] = {}
        self._outgoing: deque[wb.DecodeManyRequest] = deque()
        self._large: dict[int, Iterator[wb.DecodeManyRequest]] = {}
        """The unsent parts of each large call."""
        self._ahead: set[int] = set()
        """The calls that have not started, and whose prompts the worker has."""
        self._due = asyncio.Event()

    async def run(self) -> None:
        """Returns when the stream has ended. Events go to their calls at once, so no caller can hold it up."""
        stream = self._stub.DecodeMany()
        writer = asyncio.create_task(self._write(stream))
        try:
            while (step := await stream.read()) is not grpc.aio.EOF:
                self._on_message(step)
                for event in step.events:
                    if kind := event.WhichOneof("event"):
                        self._deliver(event.call_id, getattr(event, kind))
                if step.HasField("columns"):
                    for call_id, delta in deltas.read_columns(step.columns):
                        self._deliver(call_id, delta)
                if step.wants_receipt:
                    self.send(wb.DecodeManyRequest(receipt=True))
        except grpc.RpcError:
            pass
        finally:
            writer.cancel()
            stream.cancel()

    async def _write(self, stream: Any) -> None:
        try:
            while True:
                await self._due.wait()
                while message := self._next_message():
                    if message.reserve.begun:  # The call to prefill goes out first.
                        await asyncio.sleep(0)
                    await stream.write(message)
                self._due.clear()
        except (grpc.RpcError, asyncio.InvalidStateError):
            pass  # The reader sees the same failure.

    def _next_message(self) -> wb.DecodeManyRequest | None:
        """Small messages go first, as many in one as fit. Large calls take turns."""
        if self._outgoing:
            first, size = wb.DecodeManyRequest(), 0
            first.CopyFrom(self._outgoing.popleft())  # Whoever keeps the original must not keep the others with it.
            while self._outgoing and size < _PART_BYTES:
                size += self._outgoing[0].ByteSize()
                first.more.append(self._outgoing.popleft())
            return first
        if not self._large:
            return None
        parts = self._large.pop(call_id := next(iter(self._large)))
        if (message := next(parts)).start_part:
            self._large[call_id] = parts
        return message

    def _deliver(self, call_id: int, event: wb.Accepted | deltas.AnyDelta | pb.Error) -> None:
        if (call := self._calls.get(call_id)) is None:
            return
        on_event, done = call
        if done.done():
            return
        try:
            if isinstance(event, pb.Error):
                raise errors.from_proto(event)
            if on_event(event):
                done.set_result(None)
        except Exception as error:  # noqa: BLE001  Raised again in the call that it belongs to.
            done.set_exception(error)

    def send(self, message: wb.DecodeManyRequest) -> None:
        """A reservation that is marked `begun` only informs the worker, and needs no answer. On an idle stream it is
        held back for a moment, since waking the decode worker now could slow down the prompt's prefill."""
        if message.reserve.begun and not (self._outgoing or self._calls):
            asyncio.get_running_loop().call_later(_HOLD_SECONDS, self._due.set)
        else:
            self._due.set()
        self._outgoing.append(message)

    @contextlib.contextmanager
    def call_id(self) -> Iterator[int]:
        """Gives the id for a call. If the block does not start it, the worker forgets what was sent ahead of it."""
        call_id = next(self._ids)
        try:
            yield call_id
        finally:
            if call_id in self._ahead:
                self._ahead.remove(call_id)
                self.send(wb.DecodeManyRequest(call_id=call_id, cancel=True))

    def send_ahead(self, call_id: int, prompt: wb.Continuation) -> None:
        """Lets the worker read a call's plan and prompt while prefill computes it."""
        if len(prompt.prompt_token_ids) <= _MOST_AHEAD_TOKENS:
            self._ahead.add(call_id)
            self.send(wb.DecodeManyRequest(call_id=call_id, ahead=prompt))

    def start(self, request: wb.DecodeRequest, on_event: OnEvent, call_id: int = 0) -> asyncio.Future[None]:
        """The future ends with the call. Cancelling it cancels the call."""
        call_id, done = call_id or next(self._ids), asyncio.get_running_loop().create_future()
        self._calls[call_id] = (on_event, done)
        message = wb.DecodeManyRequest(call_id=call_id, start=request, trace_context=tracing.headers())
        if call_id in self._ahead:
            self._ahead.remove(call_id)
            message.start.continuation.plan = b""
            del message.start.continuation.prompt_token_ids[:]
        if message.start.ByteSize() > _PART_BYTES:
            self._large[call_id] = _in_parts(call_id, message.start, tracing.headers())
            self._due.set()
        else:
            self.send(message)

        def end(_: object) -> None:
            del self._calls[call_id]
            self._large.pop(call_id, None)
            if done.cancelled() or done.exception():
                self.send(wb.DecodeManyRequest(call_id=call_id, cancel=True))

        done.add_done_callback(end)
        return done
