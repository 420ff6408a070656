"""What a decode worker has yet to send on one stream: its calls' events, its grants and its room."""

import asyncio
from collections.abc import AsyncIterator, Callable

from pdserve.contract import errors
from pdserve.worker.capacity.room import Room
from pdserve_engine.errors import Kind, ServeError
from pdserve_proto.v1 import worker_pb2 as wb

_MOST_UNSENT_EVENTS = 200_000

NewEvent = Callable[[], wb.DecodeEvent]
"""Adds an event to what will be sent next. Fill it before the next `await`."""


class Outlet:
    """An engine step wakes all of its calls before it wakes the sender, so each step makes one message."""

    def __init__(self) -> None:
        self._waiting = asyncio.Event()
        self._pending = wb.DecodeManyResponse()
        self._events = self._pending.events
        self._room: Room | None = None
        self._reported: wb.Room | None = None
        self._closed = False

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
        self._closed = True
        if self._room:
            self._room.watchers.discard(self._follow_room)
        self._waiting.set()

    async def messages(self) -> AsyncIterator[wb.DecodeManyResponse]:
        while self._events or not self._closed:
            await self._waiting.wait()
            self._waiting.clear()
            if self._room and (report := self._room.report()) != self._reported:
                self._reported = report
                self._pending.room.CopyFrom(report)
            if self._events or self._pending.granted or self._pending.HasField("room"):
                message, self._pending = self._pending, wb.DecodeManyResponse()
                self._events = self._pending.events
                yield message
