"""`DecodeService`: carries decode calls, one to a stream or many."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from pdserve.contract import errors
from pdserve.telemetry import logs, tracing
from pdserve.transport import rpc
from pdserve.worker.capacity.room import Room
from pdserve.worker.prompts.prompts import Prompts
from pdserve.worker.services.decode_call import DecodeCall
from pdserve.worker.state import WorkerService
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_engine.handoff import Ledger
from pdserve_engine.process.tasks import Background
from pdserve_proto.v1 import worker_pb2 as wb

_WRITE_SECONDS = 60
_LOOK_SECONDS = 0.5
_MOST_UNSENT_EVENTS = 200_000


class _Outlet:
    """Events that wait to be sent. An engine step wakes all of its calls before it wakes the sender, so each
    step makes one message."""

    def __init__(self) -> None:
        self._waiting = asyncio.Event()
        self._pending = wb.DecodeManyResponse()
        self._events = self._pending.events
        self._room: Room | None = None
        self._reported: wb.Room | None = None
        self.closed = False

    def watch(self, room: Room) -> None:
        self._room = room
        room.watchers.add(self._follow_room)
        self._waiting.set()

    def _follow_room(self) -> None:
        if self._room and self._room.report() != self._reported:
            self._waiting.set()

    def grant(self, reservation_id: str) -> None:
        self._pending.granted.append(reservation_id)
        self._waiting.set()

    def add(self, call_id: int) -> wb.DecodeEvent:
        if len(self._events) > _MOST_UNSENT_EVENTS:
            raise ServeError(Kind.SLOW_CALLER, "the caller does not read its events")
        self._waiting.set()
        return self._events.add(call_id=call_id)

    def fail(self, call_id: int, error: ServeError) -> None:
        self._waiting.set()
        self._events.add(call_id=call_id, error=errors.to_proto(error))

    def close(self) -> None:
        self.closed = True
        if self._room:
            self._room.watchers.discard(self._follow_room)
        self._waiting.set()

    async def messages(self) -> AsyncIterator[wb.DecodeManyResponse]:
        while self._events or not self.closed:
            await self._waiting.wait()
            self._waiting.clear()
            if self._room and (report := self._room.report()) != self._reported:
                self._reported = report
                self._pending.room.CopyFrom(report)
            if self._events or self._pending.granted or self._pending.HasField("room"):
                message, self._pending = self._pending, wb.DecodeManyResponse()
                self._events = self._pending.events
                yield message


async def _write(context: rpc.Context, message: Any) -> None:
    try:
        async with asyncio.timeout(_WRITE_SECONDS):
            await context.write(message)
    except TimeoutError:
        raise ServeError(Kind.SLOW_CALLER, f"the caller read nothing for {_WRITE_SECONDS} s") from None


class DecodeServicer:
    """Serves `DecodeService`."""

    def __init__(self, service: WorkerService, prompts: Prompts) -> None:
        self._service = service
        self._prompts = prompts
        self._ledger = Ledger(service.info.worker_id, service.engine)
        self._interrupts: dict[asyncio.Task[Any], Callable[[ServeError], None]] = {}

    def interrupt(self, error: ServeError) -> None:
        """Ends every call with this error, so that its caller resumes elsewhere."""
        for task, fail in list(self._interrupts.items()):
            if task.cancel():
                fail(error)

    def _start(
        self, tasks: Background, outlet: _Outlet, call_id: int, request: wb.DecodeRequest, trace: Mapping[str, Any]
    ) -> asyncio.Task[None]:
        async def run() -> None:
            logs.REQUEST_ID.set(request.request_id)
            new_event = functools.partial(outlet.add, call_id)
            try:
                with tracing.span("decode", trace):
                    await DecodeCall(self._service, self._prompts, self._ledger, request, new_event).run()
            except Exception as error:  # noqa: BLE001  One call's failure must not end the stream.
                outlet.fail(call_id, errors.report(error))

        task = tasks.spawn(run())
        self._interrupts[task] = functools.partial(outlet.fail, call_id)
        task.add_done_callback(self._interrupts.pop)
        return task

    async def Reserve(self, request: wb.ReserveRequest, context: rpc.Context) -> None:
        room, changed = self._service.room, asyncio.Event()
        async with rpc.boundary(context):
            self._service.require_open(under_way=request.resume)
            reservation = room.reserve(request, changed, changed.set, changed.set)
            try:
                while not (reservation.granted or reservation.ended):
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_LOOK_SECONDS):
                            await changed.wait()
                    self._service.require_open(under_way=request.resume or reservation.granted)
                changed.clear()
                await _write(context, wb.ReserveResponse())
                while not reservation.ended:
                    await changed.wait()
            finally:
                room.unreserve_all(changed)

    async def Decode(self, request: wb.DecodeRequest, context: rpc.Context) -> None:
        tasks, outlet, failure = Background(), _Outlet(), None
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
        tasks, outlet = Background(), _Outlet()
        calls: dict[int, asyncio.Task[None]] = {}

        async def read() -> ServeError | None:
            try:
                async for request in requests:
                    call_id = request.call_id
                    action = request.WhichOneof("action")
                    if action in ("reserve", "unreserve", "watch_room"):
                        self._about_room(request, outlet)
                    elif action == "cancel":
                        if request.cancel and call_id in calls:
                            calls[call_id].cancel()
                    elif call_id in calls:
                        calls[call_id].cancel()
                        outlet.fail(call_id, invalid("another call has this call_id", "call_id"))
                    else:
                        calls[call_id] = self._start(tasks, outlet, call_id, request.start, request.trace_context)
                        calls[call_id].add_done_callback(functools.partial(calls.pop, call_id))
                if calls:
                    await asyncio.wait(calls.values())
            except ServeError as error:
                return error
            finally:
                outlet.close()
                self._service.room.unreserve_all(outlet)
            return None

        async with rpc.boundary(context), tasks:
            reading = tasks.spawn(read())
            async for message in outlet.messages():
                await _write(context, message)
            if malformed := await reading:
                raise malformed

    def _about_room(self, request: wb.DecodeManyRequest, outlet: _Outlet) -> None:
        room = self._service.room
        if request.HasField("reserve"):
            try:
                room.reserve(request.reserve, outlet, functools.partial(outlet.grant, request.reserve.reservation_id))
            except ServeError as error:
                outlet.fail(request.call_id, errors.report(error))
        elif request.HasField("unreserve"):
            room.unreserve(request.unreserve)
        elif request.watch_room:
            outlet.watch(room)

    async def Release(self, request: wb.ReleaseRequest, context: rpc.Context) -> wb.ReleaseResponse:
        async with rpc.boundary(context):
            refusal = None
            for data in filter(None, request.handoffs):
                try:
                    handoff = self._ledger.read(data)
                except ServeError as error:
                    refusal = error
                    continue
                if self._ledger.claim(handoff):
                    self._service.engine.release(handoff.transfer)
                    self._service.metrics.handoffs.labels("released").inc()
            if refusal:
                raise refusal
        return wb.ReleaseResponse()
