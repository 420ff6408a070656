"""Holds a request, before any prefill, until a prefill worker is free for it and a decode worker has room."""

import asyncio
import contextlib
import math
from collections import Counter, deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Generic

from pdserve.router.scheduling import filters, placement
from pdserve.router.scheduling.assignment import Assignment
from pdserve.router.scheduling.filters import Criteria
from pdserve.router.scheduling.placement import Wait
from pdserve.router.scheduling.placer import Placer
from pdserve.router.scheduling.queue import FairQueue, Place
from pdserve.router.scheduling.request import SchedulingRequest
from pdserve.router.scheduling.view import FleetView, W
from pdserve.runtime import clock
from pdserve_engine.errors import Kind, ServeError

_SWEEP_SECONDS = 0.1
_ADMISSIONS_TIMED = 64
# Turns count in prompt tokens that are not cached. A choice counts as this many, and each generated token as this many.
_CHOICE_WORK, _GENERATED_WORK = 64, 2


@dataclass(eq=False)
class _Ticket(Generic[W]):
    asked: SchedulingRequest
    since: float
    tried_at: float = -math.inf
    assignment: Assignment[W] | None = None
    refusal: ServeError | None = None
    decided: asyncio.Event = field(default_factory=asyncio.Event)


class Admission(Generic[W]):
    """The router's queue, and the loop that gives its requests their workers."""

    def __init__(self, fleet: FleetView[W]) -> None:
        self.queue: FairQueue[_Ticket[W]] = FairQueue(
            lambda: fleet.config.queue_timeout_seconds * placement.OVERDUE_SHARE
        )
        self._placer = Placer(fleet)
        self._fleet = fleet
        self._filter = filters.Filter(fleet, fleet.config.decode_fallback)
        self._waiting: Counter[Criteria] = Counter()
        self._short_of: dict[Criteria, str] = {}
        """The role that the requests with these criteria wait for."""
        self._missing: dict[Criteria, float] = {}
        """The time since which no worker of that role has met these criteria."""
        self._admitted_at: deque[float] = deque(maxlen=_ADMISSIONS_TIMED)
        self._due = False
        self._sweeping: asyncio.Handle | None = None
        fleet.on_room = self._dispatch_soon

    @contextlib.asynccontextmanager
    async def admit(self, asked: SchedulingRequest) -> AsyncIterator[Assignment[W]]:
        """Waits for room, which is the request's until the block ends."""
        ticket: _Ticket[W] = _Ticket(asked, clock.now())
        try:
            self._enter(ticket)
            await ticket.decided.wait()
            if ticket.refusal:
                raise ticket.refusal
            assert ticket.assignment
            yield ticket.assignment
        finally:
            if ticket.assignment:
                ticket.assignment.close()
            elif ticket in self.queue:
                self._leave(ticket)
            self._dispatch_soon()

    def _enter(self, ticket: _Ticket[W]) -> None:
        asked, queue = ticket.asked, self.queue
        caller = asked.caller
        queue.add(ticket, Place(caller.name, asked.request.priority, caller.own_priority, asked.resume), ticket.since)
        self._waiting[asked.criteria] += 1
        self._dispatch()
        if not asked.resume and len(queue) > (limit := self._fleet.config.max_queued):
            expendable = queue.most_expendable_first(caller.name, limit)
            if last := next((each for each in expendable if not each.asked.caller.admitted), None):
                problem = f"the queue is at its limit of {limit} requests (--max-queued)"
                self._refuse(last, ServeError(Kind.OVERLOADED, problem, retry_after_seconds=self.expected_wait()))
        if queue and not self._sweeping:
            self._sweeping = asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)

    def _leave(self, ticket: _Ticket[W]) -> None:
        criteria = ticket.asked.criteria
        self.queue.remove(ticket, admitted=ticket.assignment is not None)
        self._waiting[criteria] -= 1
        if not self._waiting[criteria]:
            del self._waiting[criteria]
            self._missing.pop(criteria, None)
            self._short_of.pop(criteria, None)
        ticket.decided.set()

    def _refuse(self, ticket: _Ticket[W], refusal: ServeError) -> None:
        ticket.refusal = refusal
        self._leave(ticket)

    def charge(self, tenant: str, generated: int) -> None:
        """Counts an answer's tokens against its tenant's turns."""
        self.queue.charge(tenant, _GENERATED_WORK * generated)

    def waiting_for(self, role: str) -> int:
        return sum(count for criteria, count in self._waiting.items() if self._short_of.get(criteria) == role)

    def expected_wait(self) -> float:
        """How long the queue takes to empty, at the pace of the last admissions."""
        if not self.queue:
            return 0
        # A quiet spell before the queue formed says nothing of the pace.
        since = next(self.queue.oldest_first()).since
        admitted = [at for at in self._admitted_at if at >= since]
        start = admitted[0] if len(admitted) == _ADMISSIONS_TIMED else since
        seconds_each = (clock.now() - start) / max(1, len(admitted))
        return min(len(self.queue) * seconds_each, self._fleet.config.queue_timeout_seconds)

    def _sweep(self) -> None:
        """Turns away the requests that have waited too long."""
        self._dispatch()
        config, now, retry_after = self._fleet.config, clock.now(), self.expected_wait()
        for ticket in list(self.queue.oldest_first()):
            caller, criteria = ticket.asked.caller, ticket.asked.criteria
            late = now - caller.arrived_at >= config.queue_timeout_seconds and not caller.admitted
            if criteria in self._missing:
                seconds, refusal = filters.patience(self._fleet, criteria, self._short_of[criteria], ticket.since)
                late &= seconds <= config.queue_timeout_seconds
                if late or now - max(ticket.since, self._missing[criteria]) >= seconds:
                    self._refuse(ticket, refusal)
            elif late:
                problem = f"no worker had room within {config.queue_timeout_seconds:g} s (--queue-timeout)"
                self._refuse(ticket, ServeError(Kind.OVERLOADED, problem, retry_after_seconds=retry_after))
        self._sweeping = asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep) if self.queue else None

    def _dispatch_soon(self) -> None:
        if (self.queue or self._placer.asking) and not self._due:
            self._due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._due = True  # An assignment changes its workers' load, which must not schedule another pass.
        try:
            while self._decide_one(clock.now()):
                pass
        finally:
            self._due = False

    def _decide_one(self, now: float) -> bool:
        """Admits or refuses the first request that it can. A worker that an earlier one waits for is kept for it."""
        kept: set[W] = set()
        stuck: set[Criteria] = set()
        passed: Counter[Criteria] = Counter()
        for ticket in self.queue.in_turn(now):
            if (criteria := ticket.asked.criteria) in stuck:
                continue
            # Placing is costly. A request that could not pass the first in line is not tried again for a while.
            resting = passed[criteria] and now - ticket.tried_at < _SWEEP_SECONDS
            ticket.tried_at = ticket.tried_at if resting else now
            try:
                placed = Wait.TURN if resting else self._place(ticket, kept, now)
            except ServeError as refusal:
                self._refuse(ticket, refusal)
                return True
            if isinstance(placed, Assignment):
                ticket.assignment = placed
                ticket.asked.caller.admitted = True
                self._admitted_at.append(now)
                self._leave(ticket)
                self.queue.charge(ticket.asked.caller.name, placed.work.tokens + _CHOICE_WORK * ticket.asked.choices)
                return True
            passed[criteria] += 1
            if placed is Wait.TURN and passed[criteria] < placement.LOOK_AHEAD:
                continue
            stuck.add(criteria)
            if len(stuck) == len(self._waiting):
                break
        self._placer.ask_only(kept)
        return False

    def _place(self, ticket: _Ticket[W], kept: set[W], now: float) -> Assignment[W] | Wait:
        criteria = ticket.asked.criteria
        if isinstance(found := self._filter(criteria), str):
            self._missing.setdefault(criteria, now)
            self._short_of[criteria] = found
            return Wait.ROOM
        self._missing.pop(criteria, None)
        # An overdue request of a low priority holds up this router's queue. At the worker, it therefore gets the
        # priority of the most urgent request that waits behind it.
        priority = min(ticket.asked.request.priority, self.queue.best_priority())
        placed = self._placer.place(ticket.asked, found, kept, now - ticket.since, priority)
        if isinstance(placed, Wait):
            self._short_of[criteria] = "prefill" if placed is Wait.TURN and found.prefills else "decode"
        return placed
