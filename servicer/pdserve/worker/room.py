"""A decode worker's room, counted over all of its callers.

A request is first *promised* room, before its prefill, and then *seated*, when its call has come and the engine can
start on it at once. A call that has no reservation is promised room as it arrives.
"""

import asyncio
import bisect
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field

from pdserve.amount import Amount
from pdserve.worker.link import Link
from pdserve.worker.outlook import Outlook
from pdserve_engine import limits
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_engine.protocol import Engine
from pdserve_proto.v1 import worker_pb2 as wb

# The engine's use of blocks, and the outlook, change with no event here. They are looked at a tick after any event
# and for as long as a request waits. Otherwise a look can wait, and each one wakes the process.
_TICK_SECONDS, _RUNNING_SECONDS, _IDLE_SECONDS = 0.025, 0.1, 0.5
# A reservation that has waited this long goes ahead of any priority, so that no caller is shut out.
_OVERDUE_SECONDS = 10
# The share of a hand-off's life that it may wait for a seat. The rest is for its load.
_WAIT_SHARE = 0.75


@dataclass(eq=False)
class Reservation:
    """Room that a caller has asked for, before its request arrives."""

    owner: object
    on_granted: Callable[[], None]
    on_ended: Callable[[], None] | None
    since: float
    """When it was asked for, and later when it was granted."""
    amount: Amount = field(default_factory=Amount)
    resume: bool = False
    priority: int = 0
    granted: bool = False
    ended: bool = False

    def rank(self, now: float) -> tuple[bool, float, float]:
        return not self.resume, -math.inf if now - self.since > _OVERDUE_SECONDS else self.priority, self.since


class Seat:
    """One choice's place in the engine. Leaving the block frees it."""

    def __init__(self, room: "Room", amount: Amount) -> None:
        self.amount = amount
        self.generated = 0
        self.most_tokens = 0
        self.started_at = 0.0
        self._room = room

    def start(self, most_tokens: int) -> None:
        """The engine has given its first output, so its KV is loaded and counts among the engine's blocks."""
        self.most_tokens, self.started_at = most_tokens, time.monotonic()
        self._room.started(self)

    def seconds_left(self, now: float) -> float:
        if self.generated < 2:
            return math.inf
        return (self.most_tokens - self.generated) * (now - self.started_at) / (self.generated - 1)

    def __enter__(self) -> None:
        pass

    def __exit__(self, failure: object, *_: object) -> None:
        self._room.vacate(self, finished=failure is None)


@dataclass(eq=False)
class _Call:
    rank: int
    seats: list[Seat]
    amount: Amount
    seated: asyncio.Event = field(default_factory=asyncio.Event)


class Room:
    """Grants reservations and seats, and reports what is free."""

    def __init__(self, engine: Engine, info: wb.WorkerInfo, handoff_seconds: float) -> None:
        self.promised = Amount()
        self.draining = False
        self.watchers: set[Callable[[], None]] = set()
        """Called when `report` has something new."""
        self._engine = engine
        self._info = info
        self._wait_seconds = handoff_seconds * _WAIT_SHARE
        self._link = Link(handoff_seconds)
        self._outlook = Outlook(handoff_seconds)
        self._reservations: dict[str, Reservation] = {}
        self._asking: set[Reservation] = set()
        self._line: list[_Call] = []
        self._starting: set[Seat] = set()
        self._starting_blocks = 0
        self._running: set[Seat] = set()
        self._report: wb.Room | None = None
        self._stirred = asyncio.Event()
        self._progress, self._progress_at = 0, time.monotonic()

    def reserve(
        self,
        request: wb.ReserveRequest,
        owner: object,
        on_granted: Callable[[], None],
        on_ended: Callable[[], None] | None = None,
    ) -> Reservation:
        """Makes a reservation, or changes one of the same owner. One that grows must be granted again."""
        name, choices = request.reservation_id, request.choices or 1
        limits.at_most(len(name), limits.REQUEST_ID_LENGTH, "the reservation id's length", "reservation_id")
        limits.at_most(choices, limits.N, "the number of choices", "choices")
        reservation = self._reservations.get(name) or Reservation(owner, on_granted, on_ended, time.monotonic())
        if not name or reservation.owner is not owner:
            raise invalid("give the reservation an id that no other has", "reservation_id")
        if name not in self._reservations and len(self._reservations) >= limits.RESERVATIONS:
            raise ServeError(Kind.OVERLOADED, f"the worker has its limit of {limits.RESERVATIONS:,} reservations")
        self._reservations[name] = reservation
        amount = Amount.needed(self._info, choices, min(request.tokens, self._info.max_model_len), not request.local)
        if not (reservation.granted and amount.fits(reservation.amount)):
            self._withdraw(reservation)
            reservation.amount, reservation.resume, reservation.priority = amount, request.resume, request.priority
            self._asking.add(reservation)
            if request.begun:
                self._grant(reservation)
            self._advance()
        return reservation

    def has_granted(self, name: str) -> bool:
        return name in self._reservations and self._reservations[name].granted

    def unreserve(self, name: str) -> None:
        if reservation := self._reservations.pop(name, None):
            self._withdraw(reservation)
            reservation.ended = True
            if reservation.on_ended:
                reservation.on_ended()
            self._advance()

    def unreserve_all(self, owner: object) -> None:
        for name in [name for name, reservation in self._reservations.items() if reservation.owner is owner]:
            self.unreserve(name)

    def _grant(self, reservation: Reservation) -> None:
        self._asking.remove(reservation)
        self.promised += reservation.amount
        reservation.granted, reservation.since = True, time.monotonic()
        reservation.on_granted()

    def _withdraw(self, reservation: Reservation) -> None:
        self._asking.discard(reservation)
        if reservation.granted:
            self.promised -= reservation.amount
            reservation.granted = False

    @contextlib.asynccontextmanager
    async def seated(self, name: str, sizes: Sequence[tuple[int, bool]], rank: int) -> AsyncIterator[list[Seat]]:
        """Takes up the reservation, and waits for a seat per choice. `sizes` has its tokens, and whether it loads."""
        seats = [Seat(self, Amount.needed(self._info, 1, tokens, loads)) for tokens, loads in sizes]
        call = _Call(rank, seats, sum((seat.amount for seat in seats), Amount()))
        bisect.insort(self._line, call, key=lambda each: each.rank)
        self.promised += call.amount
        if self.has_granted(name):
            self._outlook.arrived(time.monotonic() - self._reservations[name].since + _TICK_SECONDS)
        try:
            self.unreserve(name)
            self._advance()
            if not call.seated.is_set():
                await self._wait(call, expires=any(loads for _, loads in sizes))
            yield seats
        finally:
            if not call.seated.is_set():
                self._line.remove(call)
                self.promised -= call.amount
                self._advance()
            for seat in seats:
                self.vacate(seat, finished=False)

    async def _wait(self, call: _Call, expires: bool) -> None:
        try:
            async with asyncio.timeout(self._wait_seconds if expires else None):
                await call.seated.wait()
        except TimeoutError:
            raise ServeError(Kind.PREEMPTED, "decode had no room for the request while its hand-off was good") from None

    def started(self, seat: Seat) -> None:
        self._end_start(seat, loaded=True)
        if not self._running:
            self._progress_at = seat.started_at
        self._running.add(seat)
        self._advance()

    def _end_start(self, seat: Seat, loaded: bool) -> None:
        self._starting.remove(seat)
        self._starting_blocks -= seat.amount.blocks
        if seat.amount.load_bytes:
            self._link.end(seat.amount.load_bytes, time.monotonic(), loaded)

    def vacate(self, seat: Seat, finished: bool) -> None:
        if seat in self._starting:
            self._end_start(seat, loaded=False)
        elif seat in self._running:
            self._running.remove(seat)
            if finished:
                now = time.monotonic()
                self._outlook.ended(now, now - seat.started_at, seat.generated >= seat.most_tokens)
        else:
            return
        self._advance()

    def _capacity(self, load_bytes: int) -> Amount:
        return Amount(self._info.max_sequences, self._engine.facts.prompt_blocks, load_bytes)

    def _unused(self, load_bytes: int) -> Amount:
        """The engine's own count of blocks allows for shared prefixes and sliding windows."""
        facts, load, running = self._engine.facts, self._engine.load(), len(self._running)
        blocks = facts.prompt_blocks * (facts.blocks - load.blocks_used) // facts.blocks
        if running and load.waiting > len(self._starting):  # It has preempted some, which get its blocks first.
            blocks = 0
        return Amount(
            self._info.max_sequences - running - len(self._starting),
            blocks - self._starting_blocks - running,
            load_bytes - self._link.loading_bytes,
        )

    def _advance(self) -> None:
        """Nobody passes the first in either line, so that a large request is not shut out by small ones."""
        self._report = None
        self._stirred.set()
        while self._line and self._can_seat(self._line[0].amount):
            self._seat(self._line.pop(0))
        if not self._asking:
            return
        now, window = time.monotonic(), self._link.window
        soon_unused = self._unused(window) + self._outlook.freed(self._running, now)
        for reservation in sorted(self._asking, key=lambda each: each.rank(now)):
            empty = not (self._running or self._starting or self.promised.sequences)
            fits = reservation.amount.capped(self._capacity(window)).fits(soon_unused - self.promised)
            if not (fits or empty) or (self.draining and not reservation.resume):
                return
            self._grant(reservation)

    def _can_seat(self, amount: Amount) -> bool:
        turn = self._link.turn
        return not (self._running or self._starting) or amount.capped(self._capacity(turn)).fits(self._unused(turn))

    def _seat(self, call: _Call) -> None:
        self.promised -= call.amount
        self._starting.update(call.seats)
        self._starting_blocks += call.amount.blocks
        if call.amount.load_bytes:
            self._link.begin(call.amount.load_bytes, time.monotonic())
        call.seated.set()

    def report(self) -> wb.Room:
        """The same object, for as long as nothing has changed."""
        if self._report is None:
            self._report = wb.Room(
                capacity=self._capacity(self._link.window).to_proto(),
                free=(self._unused(self._link.window) - self.promised).to_proto(),
                waiting=len(self._asking),
                watchers=len(self.watchers),
            )
        return self._report

    def silent_seconds(self) -> float:
        """How long no running choice has had a token."""
        return time.monotonic() - self._progress_at if self._running else 0

    async def run(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RUNNING_SECONDS if self._running else _IDLE_SECONDS):
                    await self._stirred.wait()
                await asyncio.sleep(_TICK_SECONDS)
            progress = sum(seat.generated for seat in self._running)
            if progress != self._progress:
                self._progress, self._progress_at = progress, time.monotonic()
            self._advance()
            if not (self._line or self._asking):
                self._stirred.clear()
            for watcher in self.watchers:
                watcher()
