"""`DecodeService`: carries decode calls, one to a stream or many."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

from google.protobuf.message import DecodeError

from pdserve.contract import errors
from pdserve.telemetry import logs, tracing
from pdserve.transport import rpc
from pdserve.worker.services.outlet import CallOutlet, Outlet
from pdserve.worker.state import Worker
from pdserve_engine import limits
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_engine.process.tasks import Background
from pdserve_engine.types import Prompt
from pdserve_proto.v1 import worker_pb2 as wb

_WRITE_SECONDS = 60
_LOOK_SECONDS = 0.5
_MOST_CALL_BYTES = rpc.MESSAGE_BYTES + limits.MEDIA_BYTES

RunDecode = Callable[[wb.DecodeRequest, CallOutlet, Prompt | None], Awaitable[None]]
"""Runs one call. It is given the call's prompt if that came ahead of it."""
Unpack = Callable[[wb.Continuation], Prompt | None]


class _Parts:
    """The pieces of the large calls that are arriving on one stream."""

    def __init__(self) -> None:
        self._calls: dict[int, bytearray] = {}

    def add(self, call_id: int, part: bytes) -> None:
        if len(data := self._calls.setdefault(call_id, bytearray())) <= _MOST_CALL_BYTES:
            data += part

    def drop(self, call_id: int) -> None:
        self._calls.pop(call_id, None)

    def complete(self, call_id: int, start: wb.DecodeRequest) -> wb.DecodeRequest:
        if (data := self._calls.pop(call_id, None)) is None:
            return start
        if len(data) > _MOST_CALL_BYTES:
            raise ServeError(Kind.TOO_LARGE, f"the call is over the limit of {_MOST_CALL_BYTES:,} bytes")
        try:
            request = wb.DecodeRequest.FromString(bytes(data))
        except DecodeError:
            raise invalid("the call's parts are not a valid DecodeRequest", "start_part") from None
        request.MergeFrom(start)
        return request


async def _write(context: rpc.Context, message: Any) -> None:
    try:
        async with asyncio.timeout(_WRITE_SECONDS):
            await context.write(message)
    except TimeoutError:
        raise ServeError(Kind.SLOW_CALLER, f"the caller read nothing for {_WRITE_SECONDS} s") from None


class DecodeServicer:
    def __init__(self, worker: Worker, run: RunDecode, unpack: Unpack = lambda _: None) -> None:
        self._worker = worker
        self._run = run
        self._unpack = unpack
        self._interrupts: dict[asyncio.Task[Any], Callable[[ServeError], None]] = {}

    def interrupt(self, error: ServeError) -> None:
        """Ends every call with this error, so that its caller resumes elsewhere."""
        for task, fail in list(self._interrupts.items()):
            if task.cancel():
                fail(error)

    def _start(
        self,
        tasks: Background,
        outlet: Outlet,
        call_id: int,
        request: wb.DecodeRequest,
        trace: Mapping[str, Any],
        ahead: Prompt | None = None,
    ) -> asyncio.Task[None]:
        async def run() -> None:
            logs.REQUEST_ID.set(request.request_id)
            try:
                with tracing.span("decode", trace):
                    async with self._worker.watchdog.watching():
                        await self._run(request, CallOutlet(outlet, call_id, request.join_deltas), ahead)
            except Exception as error:  # noqa: BLE001  One call's failure must not end the stream.
                outlet.fail(call_id, errors.report(error))
            finally:
                self._worker.room.unreserve(request.reservation_id)

        task = tasks.spawn(run())
        self._interrupts[task] = functools.partial(outlet.fail, call_id)
        task.add_done_callback(self._interrupts.pop)
        return task

    async def Reserve(self, request: wb.ReserveRequest, context: rpc.Context) -> None:
        room, changed = self._worker.room, asyncio.Event()
        async with rpc.boundary(context):
            self._worker.require_open(under_way=request.resume)
            reservation = room.reserve(request, changed, changed.set, changed.set)
            try:
                while not (reservation.granted or reservation.ended):
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_LOOK_SECONDS):
                            await changed.wait()
                    self._worker.require_open(under_way=request.resume or reservation.granted)
                changed.clear()
                await _write(context, wb.ReserveResponse())
                while not reservation.ended:
                    await changed.wait()
            finally:
                room.unreserve_all(changed)

    async def Decode(self, request: wb.DecodeRequest, context: rpc.Context) -> None:
        tasks, outlet, failure = Background(), Outlet(), None
        request.join_deltas = False
        self._start(tasks, outlet, 0, request, rpc.metadata(context)).add_done_callback(lambda _: outlet.close())
        async with rpc.boundary(context), tasks:
            async for message in outlet.messages():
                for event in message.events:
                    if event.HasField("error"):
                        failure = errors.from_proto(event.error)
                    else:
                        await _write(context, event)
        if failure:
            await rpc.abort(context, failure)

    async def DecodeMany(self, requests: AsyncIterator[wb.DecodeManyRequest], context: rpc.Context) -> None:
        tasks, outlet = Background(), Outlet()
        calls: dict[int, asyncio.Task[None]] = {}
        room, parts = self._worker.room, _Parts()
        ahead: dict[int, Prompt | None] = {}

        def act(request: wb.DecodeManyRequest) -> None:
            call_id = request.call_id
            match request.WhichOneof("action"):
                case "reserve":
                    room.reserve(
                        request.reserve, outlet, functools.partial(outlet.grant, request.reserve.reservation_id)
                    )
                case "unreserve":
                    room.unreserve(request.unreserve)
                case "watch_room":
                    if request.watch_room:
                        outlet.watch(room)
                case "receipt":
                    outlet.receipts.take()
                case "start_part":
                    parts.add(call_id, request.start_part)
                case "ahead":
                    # If the prompt is refused, its `start` fails for want of a plan, and settles its KV.
                    with contextlib.suppress(ServeError):
                        ahead[call_id] = self._unpack(request.ahead)
                case "cancel":
                    if request.cancel:
                        ahead.pop(call_id, None)
                        parts.drop(call_id)
                        if call_id in calls:
                            calls[call_id].cancel()
                case _ if call_id in calls:
                    calls[call_id].cancel()
                    raise invalid("another call has this call_id", "call_id")
                case _:
                    prompt, start = ahead.pop(call_id, None), parts.complete(call_id, request.start)
                    calls[call_id] = self._start(tasks, outlet, call_id, start, request.trace_context, prompt)
                    calls[call_id].add_done_callback(functools.partial(calls.pop, call_id))

        async def read() -> ServeError | None:
            try:
                async for first in requests:
                    for request in (first, *first.more):
                        try:
                            act(request)
                        except ServeError as error:
                            outlet.fail(request.call_id, errors.report(error))
                outlet.receipts.end()
                if calls:
                    await asyncio.wait(calls.values())
            except ServeError as error:
                return error
            finally:
                outlet.close()
                room.unreserve_all(outlet)
            return None

        async with rpc.boundary(context), tasks:
            reading = tasks.spawn(read())
            async for message in outlet.messages():
                await _write(context, message)
            if malformed := await reading:
                raise malformed

    async def Release(self, request: wb.ReleaseRequest, context: rpc.Context) -> wb.ReleaseResponse:
        async with rpc.boundary(context):
            refusal = None
            for data in filter(None, request.handoffs):
                try:
                    handoff = self._worker.ledger.read(data)
                except ServeError as error:
                    refusal = error
                    continue
                if self._worker.ledger.claim(handoff):
                    self._worker.engine.release(handoff.transfer)
                    self._worker.metrics.handoffs.labels("released").inc()
            if refusal:
                raise refusal
        return wb.ReleaseResponse()
