"""Holds a request, before any prefill, until a decode worker has room for it."""

import asyncio
import contextlib
import itertools
import math
from collections import Counter, deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Generic

from pdserve.contract.affinity import affinity_key
from pdserve.router.config import RouterConfig
from pdserve.router.scheduling import filters, placement
from pdserve.router.scheduling.assignment import Assignment
from pdserve.router.scheduling.filters import Criteria
from pdserve.router.scheduling.placement import Options, Placement, Wait
from pdserve.router.scheduling.queue import FairQueue
from pdserve.router.scheduling.score import PromptEstimate
from pdserve.router.scheduling.token_estimate import PromptSummary
from pdserve.router.scheduling.view import FleetView, W
from pdserve.runtime import clock
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb

_SWEEP_SECONDS = 0.1
_ADMISSIONS_TIMED = 64


@dataclass
class Caller:
    """What the prompts of one request share."""

    tenant: int = 0
    """Which API key it came with."""
    name: str = ""
    """Stands for that key on the workers, and is the same on every router."""
    private_caches: bool = False
    model: str = ""
    """The model that a batch keeps to, if it names none."""
    admitted: bool = False
    """One of its prompts has left the queue, so the queue turns none of them away any more."""
    begun: bool = False
    """A worker has taken one of its prompts on, so a full worker is waited for without a time limit."""


@dataclass(frozen=True)
class SchedulingRequest:
    """What one attempt asks of the workers."""

    criteria: Criteria
    request: pb.GenerateRequest
    caller: Caller
    choices: int
    summary: PromptSummary
    resume: bool = False
    lost_a_worker: bool = False
    """The next decode worker then has to grant its reservation, which shows that it is alive."""
    suspected: bool = False
    """It may be what kills workers, so it runs apart from other such requests."""
    holders: frozenset[str] = frozenset()
    """The worker that has most of the media that it names by id."""
    local_reason: str = ""
    """Why it has to stay on decode, if it does."""
    length: int = 0
    """The tokens of the prompt and of the answer so far, once a worker has counted them."""
    answered: int = 0
    declines: int = 0
    """How often a prefill worker has declined it. It then keeps its turn."""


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

    def __init__(self, fleet: FleetView[W], config: RouterConfig) -> None:
        self._overdue_seconds = config.queue_timeout_seconds * placement.OVERDUE_SHARE
        self.queue: FairQueue[_Ticket[W]] = FairQueue(self._overdue_seconds)
        self._quarantine = asyncio.Lock()
        """Requests that may kill workers take it in turn, so that the one that does takes no other down with it."""
        self._fleet = fleet
        self._config = config
        self._filter = filters.Filter(fleet, config.decode_fallback)
        self._gap = config.token_gap_ms / 1000 if config.placement == "auto" else None
        self._waiting: Counter[Criteria] = Counter()
        self._missing: dict[Criteria, tuple[str, float]] = {}
        """For criteria that no worker meets: the role that is missing, and since when."""
        self._asking: set[W] = set()
        """The workers at which a reservation waits."""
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
            if asked.suspected:
                await self._quarantine.acquire()
                ticket.assignment.in_quarantine = self._quarantine
            yield ticket.assignment
        finally:
            if ticket.assignment:
                ticket.assignment.close()
            elif ticket in self.queue:
                self._leave(ticket)
            self._dispatch_soon()

    def _enter(self, ticket: _Ticket[W]) -> None:
        asked, queue = ticket.asked, self.queue
        priority, tenant = asked.request.priority, asked.caller.tenant
        ahead = asked.resume or bool(asked.declines)
        queue.add(ticket, resume=ahead, priority=priority, tenant=tenant, cost=asked.choices, now=ticket.since)
        self._waiting[asked.criteria] += 1
        self._dispatch()
        if not ahead and len(queue) > (limit := self._config.max_queued):
            last = next((each for each in queue.last_first() if not each.asked.caller.admitted), None)
            if last:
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
        ticket.decided.set()

    def _refuse(self, ticket: _Ticket[W], refusal: ServeError) -> None:
        ticket.refusal = refusal
        self._leave(ticket)

    def expected_wait(self) -> float:
        """How long the queue takes to empty, at the pace of the last admissions."""
        if not self.queue:
            return 0
        # A quiet spell before the queue formed says nothing of the pace.
        since = next(self.queue.oldest_first()).since
        admitted = [at for at in self._admitted_at if at >= since]
        start = admitted[0] if len(admitted) == _ADMISSIONS_TIMED else since
        seconds_each = (clock.now() - start) / max(1, len(admitted))
        return min(len(self.queue) * seconds_each, self._config.queue_timeout_seconds)

    def _sweep(self) -> None:
        """Turns away those that have waited too long."""
        self._dispatch()
        config, now, retry_after = self._config, clock.now(), self.expected_wait()
        shortest = min(config.queue_timeout_seconds, config.worker_wait_seconds if self._missing else math.inf)
        for ticket in list(itertools.takewhile(lambda each: now - each.since >= shortest, self.queue.oldest_first())):
            if missing := self._missing.get(ticket.asked.criteria):
                if now - max(ticket.since, missing[1]) >= config.worker_wait_seconds:
                    waited = f"{config.worker_wait_seconds:g} s (--worker-wait)"
                    problem = f"no {missing[0]} worker for this request came within {waited}"
                    self._refuse(ticket, ServeError(Kind.UNAVAILABLE, problem))
            elif now - ticket.since >= config.queue_timeout_seconds and not ticket.asked.caller.admitted:
                problem = f"no worker had room within {config.queue_timeout_seconds:g} s (--queue-timeout)"
                self._refuse(ticket, ServeError(Kind.OVERLOADED, problem, retry_after_seconds=retry_after))
        self._sweeping = asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep) if self.queue else None

    def _dispatch_soon(self) -> None:
        if (self.queue or self._asking) and not self._due:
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
                return True
            passed[criteria] += 1
            if placed is Wait.TURN and passed[criteria] < placement.LOOK_AHEAD:
                continue
            stuck.add(criteria)
            if len(stuck) == len(self._waiting):
                break
        for worker in self._asking - kept:
            worker.room.stop_asking()
        self._asking &= kept
        return False

    def _place(self, ticket: _Ticket[W], kept: set[W], now: float) -> Assignment[W] | Wait:
        """Filter, score, reserve. If there is no room, asks for it and adds the workers that it waits for to `kept`."""
        asked, fleet = ticket.asked, self._fleet
        if isinstance(found := self._filter(asked.criteria), str):
            self._missing[asked.criteria] = (found, self._missing.get(asked.criteria, ("", now))[1])
            return Wait.ROOM
        self._missing.pop(asked.criteria, None)
        decodes = [worker for worker in _large_enough(found.decodes, asked) if worker not in kept]
        prefills = [worker for worker in _large_enough(found.prefills, asked) if worker not in kept]
        if found.prefills:
            roomy = [worker for worker in prefills if worker.load.choices + asked.choices <= worker.info.max_requests]
            if not roomy:
                kept.update(prefills)
            if len(roomy) < len(found.prefills):
                decodes = filters.partnered(fleet, decodes, roomy)
            prefills = roomy
        sized: dict[tuple[int, bool], wb.ReserveRequest] = {}

        def room_on(worker: W, loads: bool) -> wb.ReserveRequest:
            if (key := (worker.kind, loads)) not in sized:
                sized[key] = self._reserve_request(asked, worker, loads)
            return sized[key]

        def has_room(worker: W, loads: bool) -> bool:
            return worker.room.has_room(room_on(worker, loads), not (asked.lost_a_worker or worker.overdue(now)))

        prompt = self._estimate(asked, found.decodes[0], now - ticket.since)
        chosen = self._choose(
            asked, Options(prefills, decodes, has_room, fleet.pair), prompt, bool(found.prefills), now
        )
        if isinstance(chosen, Placement):
            return Assignment(chosen, prompt, room_on(chosen.decode, chosen.prefill is not None), self._gap)
        if chosen is Wait.TURN:
            kept.update(self._asking.intersection(decodes))
            return chosen
        kept.update(decodes)
        self._asking.update(decodes)
        for worker in decodes:
            worker.room.ask(room_on(worker, bool(found.prefills)))
        return chosen

    def _choose(
        self, asked: SchedulingRequest, options: Options[W], prompt: PromptEstimate, splits: bool, now: float
    ) -> Placement[W] | Wait:
        route = asked.criteria.route
        if not splits:
            return placement.on_decode(options, prompt, asked.local_reason or "fallback", now)
        if asked.resume:
            return placement.split(options, prompt, "resume", now)
        if route.named_prefill or route.only_prefill:
            return placement.split(options, prompt, "probe" if route.only_prefill else "named", now)
        if self._gap is None:
            return placement.split(options, prompt, "configured", now)
        return placement.auto(options, prompt, self._gap, now)

    def _estimate(self, asked: SchedulingRequest, worker: W, waited: float) -> PromptEstimate:
        summary, estimator = asked.summary, self._fleet.estimators[worker.group]
        return PromptEstimate(
            asked.choices,
            estimator.text_tokens(summary),
            summary.media_items,
            estimator.item_tokens(summary, worker.info.max_model_len),
            summary.hashes,
            self._fleet.prefixes.find(summary.hashes),
            asked.answered,
            affinity_key(asked.request) if summary.keyed else b"",
            asked.holders,
            asked.declines,
            waited >= self._overdue_seconds,
            waited,
        )

    def _reserve_request(self, asked: SchedulingRequest, worker: W, loads: bool) -> wb.ReserveRequest:
        # An overdue request of a low priority holds up this router's queue. At the worker, it therefore gets the
        # priority of the most urgent request that waits behind it.
        priority = min(asked.request.priority, self.queue.first().asked.request.priority)
        context = worker.info.max_model_len
        tokens = min(asked.length, context) or self._fleet.estimators[worker.group].tokens(asked.summary, context)
        return wb.ReserveRequest(
            choices=asked.choices, tokens=tokens, priority=priority, resume=asked.resume, local=not loads
        )


def _large_enough(workers: Sequence[W], asked: SchedulingRequest) -> list[W]:
    able = [worker for worker in workers if asked.choices <= worker.info.max_requests]
    if workers and not able:
        role, limit = workers[0].role, max(worker.info.max_requests for worker in workers)
        raise invalid(f"n is {asked.choices}; the {role} workers' limit is {limit} (--max-requests)", "n")
    return able
