"""Holds a request, before any prefill, until a decode worker has room for it."""

import asyncio
import contextlib
import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

from pdserve.contract.affinity import affinity_key
from pdserve.router.config import RouterConfig
from pdserve.router.fleet.pool import Pool
from pdserve.router.fleet.worker_client import Worker
from pdserve.router.scheduling import filters, placement
from pdserve.router.scheduling.assignment import Charge
from pdserve.router.scheduling.filters import Want
from pdserve.router.scheduling.grant import Grant
from pdserve.router.scheduling.placement import Options, Placement, Wait
from pdserve.router.scheduling.queue import FairQueue
from pdserve.router.scheduling.score import Prompt
from pdserve.router.scheduling.token_estimate import Size, Sizes
from pdserve.router.scheduling.view import GroupKey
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
    started: bool = False
    """One of them has been admitted, so none is turned away by the queue any more."""
    begun: bool = False
    """A worker has taken one of them on, so a full worker is waited for without a time limit."""


@dataclass(frozen=True)
class Need:
    """What one attempt asks of the workers."""

    want: Want
    request: pb.GenerateRequest
    caller: Caller
    choices: int
    size: Size
    resume: bool = False
    wary: bool = False
    """It has lost a worker, so the next has to answer before it is sent there."""
    holders: frozenset[str] = frozenset()
    """The worker that has most of the media that it names by id."""
    local_reason: str = ""
    """Why it has to stay on decode, if it does."""
    length: int = 0
    """The prompt and the answer so far, once a worker has counted them."""
    answered: int = 0
    declines: int = 0
    """How often a prefill worker has declined it. It then keeps its turn."""


@dataclass(eq=False)
class _Ticket:
    need: Need
    since: float
    tried_at: float = -math.inf
    grant: Grant | None = None
    refusal: ServeError | None = None
    decided: asyncio.Event = field(default_factory=asyncio.Event)


class Admission:
    """The router's queue, and the loop that gives its requests their workers."""

    def __init__(self, pool: Pool, config: RouterConfig) -> None:
        self._overdue_seconds = config.queue_timeout_seconds * placement.OVERDUE_SHARE
        self.queue: FairQueue[_Ticket] = FairQueue(self._overdue_seconds)
        self.sizes: defaultdict[GroupKey, Sizes] = defaultdict(Sizes)
        self.quarantine = asyncio.Lock()
        """Requests that may kill workers take it in turn, so that the one that does takes no other down with it."""
        self._pool = pool
        self._config = config
        self._filter = filters.Filter(pool, config.decode_fallback)
        self._gap = config.token_gap_ms / 1000 if config.placement == "auto" else None
        self._wants: Counter[Want] = Counter()
        self._missing: dict[Want, tuple[str, float]] = {}
        self._asking: set[Worker] = set()
        self._admitted_at: deque[float] = deque(maxlen=_ADMISSIONS_TIMED)
        self._due: asyncio.Handle | None = None
        self._sweeping: asyncio.Handle | None = None
        pool.on_room = self.dispatch_soon

    @contextlib.asynccontextmanager
    async def admit(self, need: Need) -> AsyncIterator[Grant]:
        """Waits for room, which is the request's until the block ends."""
        ticket = _Ticket(need, time.monotonic())
        try:
            self._enter(ticket)
            await ticket.decided.wait()
            if ticket.refusal:
                raise ticket.refusal
            assert ticket.grant
            yield ticket.grant
        finally:
            if ticket.grant:
                ticket.grant.close()
            elif ticket in self.queue:
                self._leave(ticket)
            self.dispatch_soon()

    def _enter(self, ticket: _Ticket) -> None:
        need, queue = ticket.need, self.queue
        priority, tenant = need.request.priority, need.caller.tenant
        ahead = need.resume or bool(need.declines)
        queue.add(ticket, resume=ahead, priority=priority, tenant=tenant, cost=need.choices, now=ticket.since)
        self._wants[need.want] += 1
        self._dispatch()
        if not ahead and len(queue) > (limit := self._config.max_queued):
            last = next((each for each in queue.last_first() if not each.need.caller.started), None)
            if last:
                self._refuse(last, self._overloaded(f"the queue is at its limit of {limit} requests (--max-queued)"))
        if queue and not self._sweeping:
            self._sweeping = asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)

    def _leave(self, ticket: _Ticket) -> None:
        want = ticket.need.want
        self.queue.remove(ticket, admitted=ticket.grant is not None)
        self._wants[want] -= 1
        if not self._wants[want]:
            del self._wants[want]
            self._missing.pop(want, None)
        ticket.decided.set()

    def _refuse(self, ticket: _Ticket, refusal: ServeError) -> None:
        ticket.refusal = refusal
        self._leave(ticket)

    def _overloaded(self, message: str) -> ServeError:
        return ServeError(Kind.OVERLOADED, message, retry_after_seconds=self.expected_wait())

    def expected_wait(self) -> float:
        """How long the queue takes to empty, at the pace of the last admissions."""
        if not self.queue:
            return 0
        now = time.monotonic()
        # A quiet spell before the queue formed says nothing of the pace.
        since = min(ticket.since for ticket in self.queue.last_first())
        admitted = [at for at in self._admitted_at if at >= since]
        start = admitted[0] if len(admitted) == _ADMISSIONS_TIMED else since
        seconds_each = (now - start) / max(1, len(admitted))
        return min(len(self.queue) * seconds_each, self._config.queue_timeout_seconds)

    def _sweep(self) -> None:
        """Turns away those that have waited too long."""
        self._dispatch()
        config, now, timed_out = self._config, time.monotonic(), []
        for ticket in list(self.queue.last_first()):
            if missing := self._missing.get(ticket.need.want):
                if now - max(ticket.since, missing[1]) >= config.worker_wait_seconds:
                    waited = f"{config.worker_wait_seconds:g} s (--worker-wait)"
                    problem = f"no {missing[0]} worker for this request came within {waited}"
                    self._refuse(ticket, ServeError(Kind.UNAVAILABLE, problem))
            elif now - ticket.since >= config.queue_timeout_seconds and not ticket.need.caller.started:
                timed_out.append(ticket)
        seconds = self.expected_wait() if timed_out else 0
        for ticket in timed_out:
            problem = f"no worker had room within {config.queue_timeout_seconds:g} s (--queue-timeout)"
            self._refuse(ticket, ServeError(Kind.OVERLOADED, problem, retry_after_seconds=seconds))
        self._sweeping = asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep) if self.queue else None

    def dispatch_soon(self) -> None:
        if (self.queue or self._asking) and not self._due:
            self._due = asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._due = None
        while self._decide_one(time.monotonic()):
            pass

    def _decide_one(self, now: float) -> bool:
        """Admits or refuses the first request that it can. A worker that an earlier one waits for is kept for it."""
        kept: set[Worker] = set()
        stuck: set[Want] = set()
        passed: Counter[Want] = Counter()
        for ticket in self.queue.in_turn(now):
            if (want := ticket.need.want) in stuck:
                continue
            # Placing is costly, and one that could not pass the first in line seldom can a moment later.
            resting = passed[want] and now - ticket.tried_at < _SWEEP_SECONDS
            ticket.tried_at = ticket.tried_at if resting else now
            try:
                placed = Wait.TURN if resting else self._place(ticket, kept, now)
            except ServeError as refusal:
                self._refuse(ticket, refusal)
                return True
            if isinstance(placed, Grant):
                ticket.grant = placed
                ticket.need.caller.started = True
                self._admitted_at.append(now)
                self._leave(ticket)
                return True
            passed[want] += 1
            if placed is Wait.TURN and passed[want] < placement.LOOK_AHEAD:
                continue
            stuck.add(want)
            if len(stuck) == len(self._wants):
                break
        for worker in self._asking - kept:
            worker.reservations.stop_asking()
        self._asking &= kept
        return False

    def _place(self, ticket: _Ticket, kept: set[Worker], now: float) -> Grant | Wait:
        """Filter, score, admit. If there is no room, asks for it and adds the workers that it waits for to `kept`."""
        need = ticket.need
        pool, found = self._pool, self._filter(need.want)
        if isinstance(found, str):
            self._missing[need.want] = (found, self._missing.get(need.want, ("", now))[1])
            return Wait.ROOM
        self._missing.pop(need.want, None)
        decodes = [worker for worker in _large_enough(found.decodes, need) if worker not in kept]
        prefills = [worker for worker in _large_enough(found.prefills, need) if worker not in kept]
        if found.prefills:
            roomy = [worker for worker in prefills if filters.takes(worker, need.choices)]
            if not roomy:
                kept.update(prefills)
            if len(roomy) < len(found.prefills):
                decodes = filters.partnered(pool, decodes, roomy)
            prefills = roomy
        sized: dict[tuple[int, bool], wb.ReserveRequest] = {}

        def wanted(worker: Worker, loads: bool) -> wb.ReserveRequest:
            if (key := (worker.kind, loads)) not in sized:
                sized[key] = self._wanted(need, worker.group, worker.info.max_model_len, local=not loads)
            return sized[key]

        options = Options(prefills, decodes, lambda w, loads: _has_room(w, wanted(w, loads), need, now), pool.pair)
        prompt = self._prompt(need, found.decodes[0], now - ticket.since >= self._overdue_seconds)
        chosen = self._choose(need, options, prompt, bool(found.prefills), now)
        if isinstance(chosen, Placement):
            return Grant(Charge(chosen, prompt, self._gap, now), wanted(chosen.decode, chosen.prefill is not None))
        if chosen is Wait.TURN:
            kept.update(self._asking.intersection(decodes))
            return chosen
        kept.update(decodes)
        for worker in decodes:
            if worker.takes_reservations:
                worker.reservations.ask(wanted(worker, bool(found.prefills)))
                self._asking.add(worker)
        return chosen

    def _choose(
        self, need: Need, options: Options[Worker], prompt: Prompt, has_prefill: bool, now: float
    ) -> Placement[Worker] | Wait:
        route = need.want.route
        if not has_prefill:
            return placement.on_decode(options, prompt, need.local_reason or "fallback", now)
        if need.resume:
            return placement.split(options, prompt, "resume", now)
        if route.named_prefill or route.only_prefill:
            return placement.split(options, prompt, "probe" if route.only_prefill else "named", now)
        if self._gap is None:
            return placement.split(options, prompt, "configured", now)
        return placement.auto(options, prompt, self._gap, now)

    def _prompt(self, need: Need, worker: Worker, overdue: bool) -> Prompt:
        size, sizes = need.size, self.sizes[worker.group]
        return Prompt(
            need.choices,
            sizes.text_tokens(size),
            size.media_items,
            sizes.item_tokens(size, worker.info.max_model_len),
            size.marks,
            self._pool.survey.caches.find(size.marks),
            need.answered,
            affinity_key(need.request) if size.keyed else b"",
            need.holders,
            need.declines,
            overdue,
        )

    def _wanted(self, need: Need, group: GroupKey, context: int, local: bool) -> wb.ReserveRequest:
        # An overdue request that has its turn must not wait behind other routers' while it holds up this one's.
        priority = min(need.request.priority, self.queue.first().need.request.priority)
        tokens = min(need.length, context) or self.sizes[group].tokens(need.size, context)
        return wb.ReserveRequest(
            choices=need.choices, tokens=tokens, priority=priority, resume=need.resume, local=local
        )


def _large_enough(workers: Sequence[Worker], need: Need) -> list[Worker]:
    able = [worker for worker in workers if need.choices <= worker.max_requests]
    if workers and not able:
        role, limit = workers[0].role, max(worker.info.max_requests for worker in workers)
        raise invalid(f"n is {need.choices}; the {role} workers' limit is {limit} (--max-requests)", "n")
    return able


def _has_room(worker: Worker, wanted: wb.ReserveRequest, need: Need, now: float) -> bool:
    if not worker.takes_reservations:
        return filters.takes(worker, need.choices)
    asked, amount = worker.reservations.asked, worker.reservations.amount(wanted)
    if asked:
        return asked.granted and filters.covered(worker, asked, amount)
    return not need.wary and filters.plainly_fits(worker, amount, now)
