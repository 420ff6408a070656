"""What happens after an attempt that has not finished its answer. `Retry.after` is the one place that decides."""

import asyncio
import contextlib
import enum
import math
import random
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from pdserve.router.config import RouterConfig
from pdserve.router.fleet.health import Failure, Health, Subject
from pdserve.router.fleet.worker_client import WorkerClient
from pdserve.runtime import clock
from pdserve_engine.errors import Kind, ServeError

_BACK_OFF_SECONDS, _LONGEST_BACK_OFF_SECONDS = 0.05, 2.0
# A request that was on this many workers as they died may be what kills them. Deaths in a row are counted for each
# stage apart, since a prompt that kills never gets to its answer.
_DEATHS_IN_A_ROW, _DEATHS_IN_ALL = 2, 4
# A worker that stays frozen for longer than this counts as dead.
_COMEBACK_SECONDS = 30


class Paused(Exception):
    """The router has stopped the answer itself: a probe has asked for that, or the caller is far behind."""


class Stage(enum.Flag):
    """What a worker does for a request. One that does both legs may be at either until its first token."""

    PROMPT = enum.auto()
    ANSWER = enum.auto()


@dataclass(frozen=True)
class Outcome:
    """How an attempt ended early."""

    cause: ServeError | Paused
    worker: WorkerClient
    """The worker that failed."""
    prefill: WorkerClient | None = None
    stage: Stage = Stage.PROMPT
    seconds: float = 0
    """How long the leg had gone without a token."""
    progressed: bool = False
    """Decode added tokens before the end."""
    restartable: bool = True
    """The caller has seen none of the answer."""
    begun: bool = False
    """A worker has taken on a prompt of the request."""
    names_media: bool = False
    """The request names media by id, so the router has copies of those files."""


class Next(enum.Enum):
    PLACE_AGAIN = enum.auto()
    """Nothing has gone wrong, so this does not count as a resume."""
    RESUME = enum.auto()
    START_OVER = enum.auto()
    """The tokens so far are dropped. The caller has seen none of them."""


class Retry:
    """One prompt's failures so far, and what its next attempt has to do differently."""

    def __init__(self, config: RouterConfig, health: Health, choices: int = 1) -> None:
        self.avoid: set[str] = set()
        self.send_media = False
        """Decode gets the media itself, in place of its identity."""
        self.send_copies = False
        """Every worker gets the router's copies of the files that are named by id."""
        self.lost_a_worker = False
        self.suspected = False
        """The request may be what kills workers, so its next attempt must not overlap another suspect's."""
        self.health = health
        self._choices = choices
        self._most_failures = config.max_attempts
        self._refused_until = clock.now() + config.queue_timeout_seconds
        self._failures = self._refusals = 0
        self._doubts: list[Failure] = []
        """Those of the counted failures that may turn out to be a worker's fault."""
        self._doubted: set[Subject] = set()
        self._unexplained: list[Failure] = []
        """Failures that are held against their workers if the request succeeds elsewhere."""
        self._deaths: dict[str, WorkerClient] = {}
        self._in_a_row: defaultdict[Stage, dict[str, WorkerClient]] = defaultdict(dict)

    async def after(self, outcome: Outcome) -> Next:
        """Returns when the next attempt may start, or raises the error that the caller gets."""
        error, worker = outcome.cause, outcome.worker
        kind = error.kind if isinstance(error, ServeError) else None
        # An answer that starts over loses its progress.
        if isinstance(error, Paused) or (outcome.progressed and kind is not Kind.DIVERGED):
            self._forgive()
        if not isinstance(error, ServeError):
            return Next.PLACE_AGAIN
        if outcome.begun or kind is not Kind.OVERLOADED:
            self._refused_until = math.inf

        match kind:
            case Kind.MEDIA_UNKNOWN if outcome.names_media and not self.send_copies:
                self.send_copies = True
                return Next.PLACE_AGAIN
            case Kind.MEDIA_NEEDED if not self.send_media:
                self.send_media = True
            case Kind.OVERLOADED if clock.now() < self._refused_until:  # A full worker is waited for, as the queue is.
                self._refusals += 1
                await _back_off(self._refusals)
            case Kind.PREEMPTED:  # This cannot go on for ever, since the oldest request is never preempted.
                await asyncio.sleep(0)
            case Kind.DRAINING:
                self.avoid.add(worker.id)
                await asyncio.sleep(_BACK_OFF_SECONDS)
            case Kind.WORKER_LOST if error.failed_earlier and worker.id not in self.avoid:
                self.lost_a_worker = True
                self.avoid.add(worker.id)
                await asyncio.sleep(0)
            case Kind.WORKER_LOST:
                self.lost_a_worker = True
                if not error.failed_earlier:
                    await self._blame(worker, outcome.stage)
                await self._count_failure(error, worker)
            case Kind.INTERNAL | Kind.STALLED:
                await self._doubt(error, (worker,), outcome.seconds)
            case Kind.KV_LOAD_FAILED:
                await self._doubt(error, (outcome.prefill, worker) if outcome.prefill else (worker,), outcome.seconds)
            case Kind.HANDOFF_REFUSED | Kind.MEDIA_NEEDED:
                await self._count_failure(error, worker)
            case Kind.DIVERGED if outcome.restartable and self._failures + 1 < self._most_failures:
                await self._count_failure(error, worker)
                return Next.START_OVER
            case _:
                raise error
        return Next.RESUME

    def succeeded(self, *subject: WorkerClient) -> None:
        """A worker has done its leg, or a pair its hand-off. So the request was not why their peers failed."""
        self.health.succeeded(subject)
        for failure in self._unexplained[:]:
            if [each.role for each in failure.subject] == [each.role for each in subject]:
                self._unexplained.remove(failure)
                if failure.subject != subject:
                    self.health.blame(failure)

    def _forgive(self) -> None:
        """The counts start again once decode has produced a token."""
        self._failures = self._refusals = 0
        self._doubts.clear()
        self._doubted.clear()
        self._deaths = _still_lost(self._deaths)
        self._in_a_row.clear()
        self.suspected = False
        self.avoid.clear()

    async def _doubt(self, error: ServeError, subject: Subject, seconds: float) -> None:
        failure = Failure(subject, ServeError(error.kind, error.message), seconds)
        if subject not in self._doubted:
            self._doubted.add(subject)
            self._doubts.append(failure)
        self._unexplained.append(failure)
        self.health.doubt(subject)
        await self._count_failure(error, *subject)

    async def _count_failure(self, error: ServeError, *workers: WorkerClient) -> None:
        """The first attempt on workers that turn out to be sick does not count. A request that goes back to them has
        nowhere else to go."""
        self.avoid.update(worker.id for worker in workers)
        self._failures += 1
        while self._failures >= self._most_failures and self._doubts:
            self._failures -= await self.health.is_at_fault(self._doubts.pop(0))
        if self._failures >= self._most_failures:
            kind = Kind.INTERNAL if error.kind is Kind.INTERNAL else Kind.UNAVAILABLE
            raise ServeError(kind, f"{self._failures} attempts failed, the last because {error.message}")
        await _back_off(self._failures)

    async def _blame(self, worker: WorkerClient, stages: Stage) -> None:
        """Stops a request that kills workers.

        After two deaths in a row, it waits to see whether either worker comes back, and so was not killed. If neither
        does and other requests were on them too, it gets one more attempt, apart from those.
        """
        self._deaths[worker.id] = worker
        deaths = len(self._deaths)
        for stage in stages:
            row = self._in_a_row[stage] = _still_lost(self._in_a_row[stage] | {worker.id: worker})
            suspected = deaths < _DEATHS_IN_ALL and len(row) >= _DEATHS_IN_A_ROW
            suspected = suspected and not await _one_comes_back(row.values())
            alone = all(each.choices_when_lost <= self._choices for each in row.values())
            self.suspected |= suspected
            if deaths >= _DEATHS_IN_ALL or (suspected and (alone or len(row) > _DEATHS_IN_A_ROW)):
                problem = f"{deaths} workers died while serving this request; it stops here"
                raise ServeError(Kind.UNAVAILABLE, problem, do_not_retry=True)


async def _back_off(failures: int) -> None:
    seconds = min(_BACK_OFF_SECONDS * 2 ** min(failures - 1, 16), _LONGEST_BACK_OFF_SECONDS)
    await asyncio.sleep(seconds * random.uniform(1, 2))


def _still_lost(workers: dict[str, WorkerClient]) -> dict[str, WorkerClient]:
    return {name: each for name, each in workers.items() if not (each.comes_back.done() and each.comes_back.result())}


async def _one_comes_back(workers: Iterable[WorkerClient]) -> bool:
    with contextlib.suppress(TimeoutError):
        for known in asyncio.as_completed([each.comes_back for each in workers], timeout=_COMEBACK_SECONDS):
            if await known:
                return True
    return False
