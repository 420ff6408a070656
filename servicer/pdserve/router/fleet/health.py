"""Which pairs of workers really serve. This is the one place that turns outcomes into a verdict on workers.

A failed request proves nothing, since it may fail everywhere. It only casts doubt, which a probe settles. A worker that
passes its probes is taken out all the same if requests keep failing there and then succeed on its peers.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass, field

from pdserve.router.fleet.probe import probe
from pdserve.router.fleet.worker_client import WorkerClient
from pdserve.router.scheduling.view import Standing
from pdserve.runtime import clock
from pdserve_engine.errors import Kind, ServeError
from pdserve_engine.process.tasks import Background

logger = logging.getLogger(__name__)

Pair = tuple[WorkerClient | None, WorkerClient]
"""A prefill worker and a decode worker, or a decode worker that has no partner and does both legs."""
Subject = tuple[WorkerClient, ...]
"""Where a request failed: one worker, or the prefill worker and the decode worker of a hand-off."""

_PROBES_AT_ONCE = 64
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 15
# A pair that has passed a probe keeps its traffic for this long, so that a flood of bad requests cannot shut it out.
_TRUSTED_SECONDS = 1
# Each success leaves this share of the strikes. So failing over about one request in twenty takes a subject out.
_STRIKES, _STRIKES_KEPT = 2.5, 0.98
# A failure that has cost its caller this much time is enough by itself.
_COSTLY_SECONDS = 5
# A subject that is struck out rests before it is probed. The rest doubles if it was also out in the last ten minutes.
_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS, _REMEMBERED_SECONDS = 5, 120, 600


@dataclass(frozen=True)
class Failure:
    subject: Subject
    error: ServeError
    seconds: float
    """How long the leg had gone without a token."""
    at: float = field(default_factory=clock.now)


@dataclass(eq=False)
class _PairRecord:
    tried: bool
    failure: ServeError | None = None
    passed_at: float = -math.inf
    back_at: float = -math.inf
    rests_until: float = -math.inf
    probing: bool = False
    decided: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class _Strikes:
    count: float = 0
    out_at: float = -math.inf
    rest_seconds: float = 0


class Health:
    def __init__(self, warm_up: bool, on_change: Callable[[], None]) -> None:
        """With `warm_up`, a new pair is unproven until its first probe has ended."""
        self.standings: dict[Pair, Standing] = {}
        """The standings of the pairs that are not sound."""
        self._warm_up = warm_up
        self._on_change = on_change
        self._records: dict[Pair, _PairRecord] = {}
        self._pairs_of: dict[WorkerClient, list[Pair]] = {}
        self._strikes: dict[Subject, _Strikes] = {}
        self._turns = asyncio.Semaphore(_PROBES_AT_ONCE)
        self._tasks: Background | None = None

    @contextlib.asynccontextmanager
    async def probing(self) -> AsyncIterator[None]:
        """Outside this block, every pair counts as sound."""
        async with Background() as self._tasks:
            try:
                yield
            finally:
                self._tasks = None

    def follow(self, pairs: Iterable[Pair]) -> None:
        """Takes all the pairs that there are now."""
        earlier, self._records, self._pairs_of = self._records, {}, {}
        for pair in pairs if self._tasks else ():
            is_new = pair not in earlier
            self._records[pair] = record = earlier.pop(pair, None) or _PairRecord(not (self._warm_up and pair[0]))
            for worker in filter(None, pair):
                self._pairs_of.setdefault(worker, []).append(pair)
            if is_new and not record.tried:
                self.standings[pair] = Standing.UNPROVEN
                self._start_probing(pair)
        for pair, record in earlier.items():
            self.standings.pop(pair, None)
            record.decided.set()
        self._strikes = {each: kept for each, kept in self._strikes.items() if self._pairs(each)}

    @property
    def warming(self) -> bool:
        return any(not self._records[pair].tried for pair in self.standings)

    def total_failure(self) -> ServeError | None:
        """A pair's failure, if every pair that has been tried fails."""
        if len(self.standings) < len(self._records):
            return None
        failures = [record.failure for record in self._records.values() if record.tried]
        return failures[0] if failures and all(failures) else None

    def out(self, *subject: WorkerClient) -> ServeError | None:
        """Why a worker or a pair gets no traffic, if so. It does get some while nothing else can serve its model."""
        failures = [self._records[pair].failure for pair in self._pairs(subject)]
        return failures[0] if failures and all(failures) and self._can_spare(subject) else None

    def all_out(self) -> Iterator[tuple[Subject, ServeError]]:
        """Each worker that is out, and then each pair that is out although neither of its workers is."""
        failing = [pair for pair, standing in self.standings.items() if standing is Standing.FAILING]
        workers = {worker: self.out(worker) for worker in {each: None for pair in failing for each in pair} if worker}
        yield from (((worker,), failure) for worker, failure in workers.items() if failure)
        for prefill, decode in failing:
            if prefill and not (workers[prefill] or workers[decode]) and (failure := self.out(prefill, decode)):
                yield (prefill, decode), failure

    def _pairs(self, subject: Subject) -> list[Pair]:
        if len(subject) == 1:
            return self._pairs_of.get(subject[0], [])
        return [pair] if (pair := (subject[0], subject[1])) in self._records else []

    def _can_spare(self, subject: Subject) -> bool:
        own, model = set(self._pairs(subject)), subject[0].info.model_names[0]
        return any(
            not record.failure and pair not in own and pair[1].info.model_names[0] == model
            for pair, record in self._records.items()
        )

    def doubt(self, subject: Subject) -> None:
        """Probes every pair of these workers, and prefers other pairs meanwhile. A fleet's only pair is not probed."""
        if len(self._records) < 2:
            return
        for pair in {pair: None for worker in subject for pair in self._pairs_of.get(worker, ())}:
            if not (record := self._records[pair]).probing:
                if clock.now() - record.passed_at > _TRUSTED_SECONDS:
                    self._set(pair, Standing.UNPROVEN)
                self._start_probing(pair)

    def doubt_after(self, seconds: float, subject: Subject) -> asyncio.TimerHandle | None:
        """Doubts the subject once a leg is late with its first token. Cancel the timer when that token comes."""
        return asyncio.get_running_loop().call_later(seconds, self.doubt, subject) if len(self._records) > 1 else None

    async def is_at_fault(self, failure: Failure) -> bool:
        """Waits for the probes that the failure has started, and says whether its subject is out."""
        for record in [self._records[pair] for pair in self._pairs(failure.subject)]:
            if record.probing:
                await record.decided.wait()
        return self.out(*failure.subject) is not None

    def succeeded(self, subject: Subject) -> None:
        if strikes := self._strikes.get(subject):
            strikes.count *= _STRIKES_KEPT

    def blame(self, failure: Failure) -> None:
        """Counts a failure against its subject, since the same request has succeeded on a peer."""
        subject, now = failure.subject, clock.now()
        # A failure from before the subject's last spell out has been dealt with.
        if all(self._records[p].failure or failure.at < self._records[p].back_at for p in self._pairs(subject)):
            return
        strikes = self._strikes.setdefault(subject, _Strikes())
        strikes.count += _STRIKES if failure.seconds > _COSTLY_SECONDS else 1
        if strikes.count < _STRIKES or not self._can_spare(subject):
            return
        again = now - strikes.out_at < _REMEMBERED_SECONDS
        rest = min(2 * strikes.rest_seconds, _LONGEST_REST_SECONDS) if again else _FIRST_REST_SECONDS
        # One more failure soon after its return takes it out again.
        self._strikes[subject] = _Strikes(_STRIKES, now, rest)
        for pair in self._pairs(subject):
            self._records[pair].rests_until = now + rest
            self._start_probing(pair)
            self._decide(pair, failure.error)

    def _start_probing(self, pair: Pair) -> None:
        record = self._records[pair]
        if self._tasks and not record.probing:
            record.probing = True
            record.decided.clear()
            self._tasks.spawn(self._probe_until_sound(pair, record))

    async def _probe_until_sound(self, pair: Pair, record: _PairRecord) -> None:
        """A probe that is under way is never cancelled, since its hand-off might then wait for its lease to end."""
        pause, due = _FIRST_PAUSE_SECONDS, record.passed_at + _TRUSTED_SECONDS
        while True:
            await asyncio.sleep(max(0, max(due, record.rests_until) - clock.now()))
            async with self._turns:
                if self._records.get(pair) is not record:
                    return
                error = await probe(*pair)
            if self._records.get(pair) is not record:
                return
            kind = error and error.kind
            if clock.now() < record.rests_until or kind in (Kind.DRAINING, Kind.WORKER_LOST):
                pass  # It was struck out meanwhile, or is about to leave the pool.
            elif kind not in (None, Kind.OVERLOADED, Kind.PREEMPTED):
                self._decide(pair, error)
            elif not (error and record.failure):  # A full worker is no sign of a fault, and none of a recovery.
                record.probing, record.passed_at = False, clock.now()
                self._decide(pair, None)
                return
            pause, due = min(2 * pause, _LONGEST_PAUSE_SECONDS), clock.now() + pause

    def _decide(self, pair: Pair, failure: ServeError | None) -> None:
        record = self._records[pair]
        fields = {"prefill": pair[0].address if pair[0] else "", "decode": pair[1].address}
        if failure and not record.failure:
            logger.warning("a pair of workers fails, and is probed", extra=fields | {"cause": failure.message})
        elif record.failure and not failure:
            logger.info("a pair of workers serves again", extra=fields)
            record.back_at = clock.now()
        # A new error has no traceback, which would keep a request in memory.
        record.tried, record.failure = True, failure and ServeError(failure.kind, failure.message)
        record.decided.set()
        self._set(pair, Standing.FAILING if failure else Standing.SOUND)

    def _set(self, pair: Pair, standing: Standing) -> None:
        self.standings[pair] = standing
        if standing is Standing.SOUND:
            del self.standings[pair]
        self._on_change()
