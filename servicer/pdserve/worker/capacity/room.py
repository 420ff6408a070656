"""A decode worker's room, counted over all of its callers and ranks.

A request is first *promised* room, before its prefill, and then *seated*, when its call has come and the engine can
start on it at once. A call that has no reservation is promised room as it arrives. Room is promised on a
rank, but the seat may be on another: only the call says which rank has the conversation in its cache.
"""

import asyncio
import bisect
import contextlib
import math
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass, field

from pdserve.contract.capacity import Capacity
from pdserve.runtime import clock
from pdserve.worker.capacity.bandwidth import Bandwidth
from pdserve.worker.capacity.rank import Rank, Seat
from pdserve_engine import limits, progress
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_engine.protocol import Generator
from pdserve_engine.ranks import choose_rank
from pdserve_proto.v1 import worker_pb2 as wb

# The engine's use of blocks and the forecast change without any event here, so they are polled. That happens one tick
# after an event, and every tick while a request waits. At other times it is rarer, since each poll wakes the process.
_TICK_SECONDS, _RUNNING_SECONDS, _IDLE_SECONDS = 0.025, 0.1, 0.5
# A reservation that has waited this long goes ahead of any priority, so that no caller is shut out.
_OVERDUE_SECONDS = 10
# The share of a hand-off's life that it may wait for a seat. The rest is for its load.
_WAIT_SHARE = 0.75


def _total(sizes: Iterable[Capacity]) -> Capacity:
    return sum(sizes, Capacity())


@dataclass(eq=False, kw_only=True)
class _Claim:
    """The room that a request's choices need."""

    choices: Sequence[Capacity] = ()
    ranks: Sequence[int] = ()
    """Where each choice is promised room. Empty while nothing is promised."""

    @property
    def size(self) -> Capacity:
        return _total(self.choices)


@dataclass(eq=False)
class Reservation(_Claim):
    """Room that a caller has asked for, before its request arrives."""

    owner: object
    on_granted: Callable[[], None]
    on_ended: Callable[[], None] | None
    since: float
    """When it was asked for, and later when it was granted."""
    resume: bool = False
    priority: int = 0
    ended: bool = False

    @property
    def granted(self) -> bool:
        return bool(self.ranks)

    def order(self, now: float) -> tuple[bool, float, float]:
        return not self.resume, -math.inf if now - self.since > _OVERDUE_SECONDS else self.priority, self.since


@dataclass(eq=False)
class _Call(_Claim):
    priority: int
    affinity: int
    seats: list[Seat]
    seated: asyncio.Event = field(default_factory=asyncio.Event)


class Room:
    """Grants reservations and seats, and reports what is free."""

    def __init__(self, engine: Generator, info: wb.WorkerInfo, handoff_seconds: float) -> None:
        self.promised = Capacity()
        self.draining = False
        self.watchers: dict[Callable[[], None], None] = {}
        """Called when `report` has something new."""
        self._engine = engine
        self._info = info
        self._wait_seconds = handoff_seconds * _WAIT_SHARE
        self._bandwidth = Bandwidth(handoff_seconds)
        facts = engine.facts
        self._footprint = facts.footprint
        self._rank_capacity = Capacity(facts.sequences // facts.ranks, int(facts.rank_blocks * (1 - facts.watermark)))
        self._ranks = [
            Rank(self._rank_capacity, facts.footprint.spare_tokens, handoff_seconds) for _ in range(facts.ranks)
        ]
        self._reservations: dict[str, Reservation] = {}
        self._asking: dict[Reservation, None] = {}
        self._line: list[_Call] = []
        self._report: wb.Room | None = None
        self._stirred = asyncio.Event()
        self._progress, self._progress_at = 0, clock.now()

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
        reservation = self._reservations.get(name) or Reservation(owner, on_granted, on_ended, clock.now())
        if not name or reservation.owner is not owner:
            raise invalid("give the reservation an id that no other has", "reservation_id")
        if name not in self._reservations and len(self._reservations) >= limits.RESERVATIONS:
            raise ServeError(Kind.OVERLOADED, f"the worker has its limit of {limits.RESERVATIONS:,} reservations")
        self._reservations[name] = reservation
        each = Capacity.needed(self._footprint, 1, min(request.tokens, self._info.max_model_len), not request.local)
        if not (reservation.granted and (each * choices).fits(reservation.size)):
            self._withdraw(reservation)
            reservation.choices = [each] * choices
            reservation.resume, reservation.priority = request.resume, request.priority
            self._asking[reservation] = None
            if request.begun:
                self._grant(reservation, self._spread(reservation)[0])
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

    def _grant(self, reservation: Reservation, ranks: Sequence[int]) -> None:
        del self._asking[reservation]
        self._promise(reservation, ranks)
        reservation.since = clock.now()
        reservation.on_granted()

    def _withdraw(self, reservation: Reservation) -> None:
        self._asking.pop(reservation, None)
        self._take_back(reservation)

    def _promise(self, claim: _Claim, ranks: Sequence[int]) -> None:
        claim.ranks = ranks
        for rank, size in zip(ranks, claim.choices, strict=True):
            self.promised += size
            self._ranks[rank].promised += size.capped(self._rank_capacity)

    def _take_back(self, claim: _Claim) -> None:
        for rank, size in zip(claim.ranks, claim.choices, strict=False):
            self.promised -= size
            self._ranks[rank].promised -= size.capped(self._rank_capacity)
        claim.ranks = ()

    @contextlib.asynccontextmanager
    async def seated(
        self, name: str, sizes: Sequence[tuple[int, bool]], priority: int, affinity: int
    ) -> AsyncIterator[list[Seat]]:
        """Takes up the reservation, and waits for a seat per choice. `sizes` has its tokens, and whether it loads."""
        seats = [Seat(self._footprint, tokens, loads, self._start, self._vacate) for tokens, loads in sizes]
        call = _Call(priority, affinity, seats, choices=[seat.size for seat in seats])
        bisect.insort(self._line, call, key=lambda each: each.priority)
        if self.has_granted(name):
            reservation = self._reservations[name]
            self._take_back(reservation)
            for rank in self._ranks:
                rank.forecast.arrived(clock.now() - reservation.since + _TICK_SECONDS)
        try:
            if name in self._reservations:
                self.unreserve(name)
            else:
                self._advance()
            if not call.seated.is_set():
                await self._wait(call, expires=any(loads for _, loads in sizes))
            yield seats
        finally:
            if not call.seated.is_set():
                self._line.remove(call)
                self._take_back(call)
                self._advance()
            for seat in seats:
                self._vacate(seat, finished=False)

    async def _wait(self, call: _Call, expires: bool) -> None:
        try:
            async with asyncio.timeout(self._wait_seconds if expires else None):
                with progress.following(lambda: self._engine.load().work):
                    await call.seated.wait()
        except TimeoutError:
            raise ServeError(Kind.PREEMPTED, "decode had no room for the request while its hand-off was good") from None

    def _start(self, seat: Seat) -> None:
        self._end_load(seat, loaded=True)
        if not self._busy:
            self._progress_at = seat.started_at
        self._ranks[seat.rank].start(seat)
        self._advance()

    def _end_load(self, seat: Seat, loaded: bool) -> None:
        if seat.size.load_bytes:
            self._bandwidth.end(seat.size.load_bytes, clock.now(), loaded)

    def _vacate(self, seat: Seat, finished: bool) -> None:
        rank = self._ranks[seat.rank]
        if seat in rank.starting:
            self._end_load(seat, loaded=False)
        elif seat not in rank.running:
            return
        elif finished:
            rank.forecast.ended(seat, clock.now(), seat.generated >= seat.most_tokens)
        rank.remove(seat)
        self._advance()

    @property
    def _busy(self) -> bool:
        return any(rank.running for rank in self._ranks)

    @property
    def _seats(self) -> int:
        return sum(rank.seats for rank in self._ranks)

    def _unused(self) -> list[Capacity]:
        load = self._engine.load()
        return [rank.unused(part) for rank, part in zip(self._ranks, load.ranks or [load], strict=True)]

    def _worker_has(self, claim: _Claim, load_bytes: int, less: Capacity) -> bool:
        """Checks what the ranks share: the worker's limit on sequences, and the link."""
        capacity = Capacity(self._info.max_sequences, 0, load_bytes)
        return claim.size.capped(capacity).fits(
            capacity - Capacity(self._seats, 0, self._bandwidth.loading_bytes) - less
        )

    def _spread(self, claim: _Claim, ahead: bool = False) -> tuple[list[int], bool]:
        """The roomiest rank for each choice, and whether all of them fit. `ahead` counts on the forecast."""
        free = [unused - rank.promised for rank, unused in zip(self._ranks, self._unused(), strict=True)]
        if ahead:
            now = clock.now()
            free = [each + rank.freed(now) for rank, each in zip(self._ranks, free, strict=True)]
        ranks, fits = [], True
        for choice in claim.choices:
            size = choice.capped(self._rank_capacity)
            rank = max(range(len(free)), key=lambda each: (free[each].sequences > 0, free[each].blocks))
            fits = fits and size.fits(free[rank])
            free[rank] -= size
            ranks.append(rank)
        return ranks, fits

    def _advance(self) -> None:
        """Seats calls and grants reservations, each strictly in order, so that small ones cannot starve a large one."""
        self._report = None
        self._stirred.set()
        while self._line and self._seat(self._line[0]):
            del self._line[0]
        for call in self._line:
            if not call.ranks:
                self._promise(call, self._spread(call, ahead=True)[0])
        now = clock.now()
        for reservation in sorted(self._asking, key=lambda each: each.order(now)):
            if self.draining and not reservation.resume:
                return
            ranks, fits = self._spread(reservation, ahead=True)
            ending = Capacity(sum(rank.freed(now).sequences for rank in self._ranks))
            fits = fits and self._worker_has(reservation, self._bandwidth.window, self.promised - ending)
            if not fits and (self._seats or self.promised.sequences):
                return
            self._grant(reservation, ranks)

    def _seat(self, call: _Call) -> bool:
        """Seats all of a call's choices or none. An empty worker seats even a call that is too large for it."""
        self._take_back(call)
        empty = not self._seats
        if not (empty or self._worker_has(call, self._bandwidth.turn, Capacity())):
            return False
        unused, seats, numbers = self._unused(), [rank.seats for rank in self._ranks], range(len(self._ranks))
        for seat in call.seats:
            size = seat.size.capped(self._rank_capacity)
            able = [number for number in numbers if size.fits(unused[number])]
            if not (able or empty):
                return False
            unpromised = [number for number in able if size.fits(unused[number] - self._ranks[number].promised)]
            seat.rank = choose_rank(call.affinity, seats, unpromised or able or numbers)
            unused[seat.rank] -= size
            seats[seat.rank] += 1
        for seat in call.seats:
            self._ranks[seat.rank].seat(seat)
        if load_bytes := call.size.load_bytes:
            self._bandwidth.begin(load_bytes, clock.now())
        call.seated.set()
        return True

    def report(self) -> wb.Room:
        """What routers are told. It is cached until something changes."""
        if self._report is None:
            ranks = [unused - rank.promised for rank, unused in zip(self._ranks, self._unused(), strict=True)]
            capacity = Capacity(
                self._info.max_sequences, self._rank_capacity.blocks * len(ranks), self._bandwidth.window
            )
            free = Capacity(
                capacity.sequences - self._seats - self.promised.sequences,
                _total(ranks).blocks,
                capacity.load_bytes - self._bandwidth.loading_bytes - self.promised.load_bytes,
            )
            self._report = wb.Room(
                capacity=capacity.to_proto(self._footprint),
                free=free.to_proto(self._footprint),
                waiting=len(self._asking),
                watchers=len(self.watchers),
                ranks=[rank.to_proto(self._footprint) for rank in ranks] if len(ranks) > 1 else (),
            )
        return self._report

    def silent_seconds(self) -> float:
        """How long no running choice has had a token."""
        return clock.now() - self._progress_at if self._busy else 0

    async def run(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RUNNING_SECONDS if self._busy else _IDLE_SECONDS):
                    await self._stirred.wait()
                await asyncio.sleep(_TICK_SECONDS)
            generated = sum(seat.generated for rank in self._ranks for seat in rank.running)
            if generated != self._progress:
                self._progress, self._progress_at = generated, clock.now()
            for rank in self._ranks:
                rank.look_again()
            self._advance()
            if not (self._line or self._asking):
                self._stirred.clear()
            for watcher in self.watchers:
                watcher()
