"""What a decode worker has yet to send on one stream: its calls' events and tokens, its grants and its room."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable, Iterator

from pdserve.contract import deltas, errors
from pdserve.contract.deltas import TextDelta
from pdserve.contract.speeds import GAP_SHARE
from pdserve.runtime import clock
from pdserve.worker.capacity.room import Room
from pdserve.worker.services.receipts import Receipts
from pdserve_engine.errors import Kind, ServeError
from pdserve_engine.text.pipeline import Delta
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb

# Deltas that add only text are joined, take next to no memory, and do not count.
_MOST_UNSENT_DELTAS = 200_000
# This bounds the size of an event with logprobs.
_MOST_JOINED_DELTAS = 256
# A stream with this many choices is under load, so their tokens wait for the next step's.
_BUSY_CHOICES = 32
# No token is held for more than 25 ms. The rest of that time is for a timer that is late.
_HOLD_SECONDS = 0.024
# Nobody waits for the middle of a whole answer. Its router only needs the tokens for a resume.
_WHOLE_HOLD_SECONDS = 0.25
_NEVER_HELD_DELTAS = 2
# The event loop's timers are no finer than this.
_TIMER_SECONDS = 0.001

Fill = Callable[[pb.ChoiceDelta, Delta], None]
"""Writes a delta as the contract's message."""


class Outlet:
    """Gathers one stream's messages. A step gives all its tokens before the sender wakes, so it makes one at most."""

    def __init__(self) -> None:
        self.receipts = Receipts()
        self.choices = 0
        """How many open choices may have their deltas joined."""
        self._waiting = asyncio.Event()
        self._pending = wb.DecodeManyResponse()
        self._unsent_deltas = 0
        self._due: dict[_Joiner, None] = {}
        self._held: dict[_Joiner, None] = {}
        """The choices whose tokens wait for more, the oldest first."""
        self._room: Room | None = None
        self._reported: wb.Room | None = None
        self._closed = False

    def watch(self, room: Room) -> None:
        self._room = room
        room.watchers[self._follow_room] = None
        self._waiting.set()

    def _follow_room(self) -> None:
        if self._room and self._room.report() != self._reported:
            self._waiting.set()

    def grant(self, reservation_id: str) -> None:
        self._pending.granted.append(reservation_id)
        self._waiting.set()

    def count_unsent(self) -> None:
        """Counts a delta that takes memory until the next message. If there are too many, its call has to resume."""
        self._unsent_deltas += 1
        if self._unsent_deltas > _MOST_UNSENT_DELTAS:
            raise ServeError(Kind.PREEMPTED, "the router is too far behind in reading this worker's tokens")

    def add(self, call_id: int) -> wb.DecodeEvent:
        self._waiting.set()
        return self._pending.events.add(call_id=call_id)

    def fail(self, call_id: int, error: ServeError) -> None:
        self.add(call_id).error.CopyFrom(errors.to_proto(error))

    def hold(self, joiner: "_Joiner") -> None:
        if not self._held:
            self._waiting.set()
        self._held[joiner] = None

    def send(self, joiner: "_Joiner") -> None:
        if not self._due:
            self._waiting.set()
        self._due[joiner] = None

    def send_as_event(self, joiner: "_Joiner") -> None:
        self._held.pop(joiner, None)
        self._due.pop(joiner, None)
        for delta in deltas.join_in_order(joiner.take_parts()):
            self.add(joiner.call_id).delta.CopyFrom(delta)

    def close(self) -> None:
        self._closed = True
        self.receipts.end()
        if self._room:
            self._room.watchers.pop(self._follow_room, None)
        self._waiting.set()

    async def messages(self) -> AsyncIterator[wb.DecodeManyResponse]:
        while self._pending.events or not self._closed:
            await self._wait()
            await self.receipts.wait_if_behind()
            if self._hold_seconds_left() <= _TIMER_SECONDS:
                self._due |= self._held
            self._write_due()
            self._waiting.clear()
            if self._room and (report := self._room.report()) != self._reported:
                self._reported = report
                self._pending.room.CopyFrom(report)
            if self._pending.ListFields():
                message, self._pending, self._unsent_deltas = self._pending, wb.DecodeManyResponse(), 0
                message.wants_receipt = self.receipts.ask()
                yield message

    async def _wait(self) -> None:
        if not self._held:
            await self._waiting.wait()
            return
        timer = asyncio.get_running_loop().call_later(self._hold_seconds_left(), self._waiting.set)
        await self._waiting.wait()
        timer.cancel()

    def _hold_seconds_left(self) -> float:
        return next(iter(self._held)).held_until - clock.now() if self._held else math.inf

    def _write_due(self) -> None:
        due, self._due = self._due, {}
        call_ids, rows = [], []
        for joiner in due:
            if row := joiner.take_row():
                self._held.pop(joiner, None)
                call_ids.append(joiner.call_id)
                rows.append(row)
            else:
                self.send_as_event(joiner)
        if rows:
            deltas.write_columns(self._pending.columns, call_ids, rows)


class _Joiner:
    """One choice's deltas, joined until the outlet takes them."""

    def __init__(self, outlet: Outlet, call_id: int, index: int, fill: Fill, token_gap: float, whole: bool) -> None:
        self.call_id = call_id
        self.held_until = 0.0
        self._outlet = outlet
        self._index = index
        self._fill = fill
        self._whole = whole
        self._most_gap = math.inf if whole else token_gap * GAP_SHARE
        self._hold_seconds = _WHOLE_HOLD_SECONDS if whole else _HOLD_SECONDS
        self._parts: list[pb.ChoiceDelta] = []
        """The deltas up to the last one that could not be added to a row."""
        self._row: TextDelta | None = None
        """The deltas after `_parts`, joined."""
        self._count = 0
        self._added_at = 0.0

    def add(self, delta: Delta) -> None:
        now, outlet, row = clock.now(), self._outlet, self._row
        if row is None and not self._parts:
            self.held_until = min(now + self._hold_seconds, self._added_at + self._most_gap)
        if delta.finish or delta.tool_calls or delta.logprobs or (delta.reasoning and row and row.text):
            outlet.count_unsent()
            self._fill(part := pb.ChoiceDelta(), delta)
            self._parts = self.take_parts()
            self._parts.append(part)
            if delta.finish or len(self._parts) >= _MOST_JOINED_DELTAS:
                outlet.send_as_event(self)
                return
        else:
            (delta.text + delta.reasoning).encode()  # Text that cannot be sent must fail this call, not the stream.
            if row is None:
                self._row = TextDelta(self._index, list(delta.token_ids), delta.text, delta.reasoning)
            else:
                row.token_ids += delta.token_ids
                row.text += delta.text
                row.reasoning += delta.reasoning
        # Holding is of use only if the next step, at the pace of this one, comes in time.
        next_at, self._added_at = 2 * now - self._added_at, now
        self._count += 1
        may_wait = self._whole or outlet.choices >= _BUSY_CHOICES
        if not (may_wait and next_at < self.held_until and self._count > _NEVER_HELD_DELTAS):
            outlet.send(self)
        elif not self._whole:  # A whole answer's tokens need no timer. They go with a later one.
            outlet.hold(self)

    def take_row(self) -> TextDelta | None:
        """Takes the joined deltas as a row, or returns None if any of them has more than text."""
        if self._parts:
            return None
        row, self._row = self._row, None
        return row

    def take_parts(self) -> list[pb.ChoiceDelta]:
        parts, row, self._parts, self._row = self._parts, self._row, [], None
        if row:
            parts.append(deltas.as_proto(row))
        return parts


class CallOutlet:
    """One call's share of an outlet."""

    def __init__(self, outlet: Outlet, call_id: int, joins: bool) -> None:
        self._outlet = outlet
        self._call_id = call_id
        self._joins = joins
        if joins:
            outlet.receipts.begin()

    def new_event(self) -> wb.DecodeEvent:
        """Adds an event to what will be sent next. Fill it before the next `await`."""
        self._outlet.count_unsent()
        return self._outlet.add(self._call_id)

    @contextlib.contextmanager
    def choice(
        self, index: int, fill: Fill, token_gap: float = math.inf, whole: bool = False
    ) -> Iterator[Callable[[Delta], None]]:
        """Gives the function that sends one choice's deltas. Joining them makes no gap longer than `token_gap`,
        unless the caller reads only the `whole` answer."""
        if not self._joins:
            yield lambda delta: fill(self.new_event().delta, delta)
            return
        joiner = _Joiner(self._outlet, self._call_id, index, fill, token_gap, whole)
        self._outlet.choices += 1
        try:
            yield joiner.add
        finally:
            self._outlet.choices -= 1
            self._outlet.send_as_event(joiner)
