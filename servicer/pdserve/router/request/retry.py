"""Whether a request that failed on a worker may try again."""

import asyncio
import contextlib
import enum
import math
import random
import time
from collections import defaultdict
from collections.abc import Iterable

from pdserve.contract.errors import RULES
from pdserve.router.fleet.worker_client import Worker
from pdserve_engine.errors import Kind, ServeError

_BACK_OFF_SECONDS, _LONGEST_BACK_OFF_SECONDS = 0.05, 2.0
# These are no sign of trouble: the oldest request is never preempted, and a draining worker is not chosen again.
_FREE = (Kind.PREEMPTED, Kind.DRAINING)
# A request that was on this many workers as they died may be what kills them. A prompt that kills never gets to its
# answer, so a row is of one stage. If other requests were there too, it gets one more attempt, apart from them.
_DEATHS_IN_A_ROW, _DEATHS_IN_ALL = 2, 4
# A worker that stays frozen for longer than this counts as dead.
_COMEBACK_SECONDS = 30


class Stage(enum.Flag):
    """What a worker does for a request. One that does both legs may be at either until its first token."""

    PROMPT = enum.auto()
    ANSWER = enum.auto()


def _back_off(failures: int) -> float:
    return float(min(_BACK_OFF_SECONDS * 2 ** min(failures - 1, 16), _LONGEST_BACK_OFF_SECONDS) * random.uniform(1, 2))


def _still_lost(workers: dict[str, Worker]) -> dict[str, Worker]:
    return {name: each for name, each in workers.items() if not (each.comes_back.done() and each.comes_back.result())}


async def _one_comes_back(workers: Iterable[Worker]) -> bool:
    with contextlib.suppress(TimeoutError):
        for known in asyncio.as_completed([each.comes_back for each in workers], timeout=_COMEBACK_SECONDS):
            if await known:
                return True
    return False


class Attempts:
    """One prompt's failures so far, and the workers that it avoids."""

    def __init__(self, limit: int, queue_seconds: float, choices: int = 1) -> None:
        self.avoid: set[str] = set()
        self.lost_a_worker = False
        self.suspected = False
        """It may be what kills workers, so its next attempt must not overlap another suspect's."""
        self._choices = choices
        self.stage = Stage.PROMPT
        """Of the leg that is running."""
        self._limit = limit
        self._refused_until = time.monotonic() + queue_seconds
        self._failures = self._refusals = 0
        self._media_was_needed = False
        self._deaths: dict[str, Worker] = {}
        self._in_a_row: defaultdict[Stage, dict[str, Worker]] = defaultdict(dict)

    def progressed(self) -> None:
        """Decode added tokens. The one that a prompt gives is no progress: it comes with every attempt."""
        self._failures = self._refusals = 0
        self._deaths = _still_lost(self._deaths)
        self._in_a_row.clear()
        self.suspected = False
        self.avoid.clear()

    async def after(self, error: ServeError, workers: list[Worker], restartable: bool, begun: bool = False) -> None:
        """Returns when the next attempt may start, or raises what the caller gets.

        The last of `workers` is the worker that failed. `begun`: a worker has taken on a prompt of the request.
        """
        kind = error.kind
        if not (RULES[kind].resume or (restartable and kind is Kind.DIVERGED)):
            raise error
        if begun or kind is not Kind.OVERLOADED:
            self._refused_until = math.inf
        if kind is Kind.MEDIA_NEEDED and not self._media_was_needed:
            self._media_was_needed = True
            return
        if kind is Kind.OVERLOADED:
            await self._after_refusal(error)
            return
        if kind is Kind.WORKER_LOST:
            self.lost_a_worker = True
            if not error.failed_earlier:
                await self._blame(workers[-1])
        found_dead = kind is Kind.WORKER_LOST and error.failed_earlier and workers[-1].id not in self.avoid
        if kind is not Kind.PREEMPTED:
            self.avoid.update(each.id for each in (workers if kind is Kind.KV_LOAD_FAILED else workers[-1:]))
        if kind in _FREE or found_dead:
            await asyncio.sleep(_BACK_OFF_SECONDS if kind is Kind.DRAINING else 0)
            return
        self._failures += 1
        if self._failures >= self._limit:
            if kind is Kind.DIVERGED:
                raise error
            raise ServeError(Kind.UNAVAILABLE, f"{self._failures} attempts failed, the last because {error.message}")
        await asyncio.sleep(_back_off(self._failures))

    async def _after_refusal(self, error: ServeError) -> None:
        """A full worker is waited for like a full queue, which turns away only requests that are new."""
        if time.monotonic() >= self._refused_until:
            raise error
        self._refusals += 1
        await asyncio.sleep(_back_off(self._refusals))

    async def _blame(self, worker: Worker) -> None:
        """A worker that comes back was not killed. Until one does, the request must not put a third at risk."""
        self._deaths[worker.id] = worker
        deaths = len(self._deaths)
        for stage in self.stage:
            row = self._in_a_row[stage] = _still_lost(self._in_a_row[stage] | {worker.id: worker})
            suspected = deaths < _DEATHS_IN_ALL and len(row) >= _DEATHS_IN_A_ROW
            suspected = suspected and not await _one_comes_back(row.values())
            alone = all(each.load_when_lost <= self._choices for each in row.values())
            self.suspected |= suspected
            if deaths >= _DEATHS_IN_ALL or (suspected and (alone or len(row) > _DEATHS_IN_A_ROW)):
                raise ServeError(Kind.UNAVAILABLE, f"{deaths} workers died while serving this request; it stops here")
