"""Whether a request that failed on a worker may try again."""

import asyncio
import random
import time
from collections import Counter

from pdserve.errors import RULES
from pdserve.router.worker import Worker
from pdserve_engine.errors import Kind, ServeError

_BACK_OFF_SECONDS, _LONGEST_BACK_OFF_SECONDS = 0.05, 2.0
# These are no sign of trouble: the oldest request is never preempted, and a draining worker is not chosen again.
_FREE = (Kind.PREEMPTED, Kind.DRAINING)
# A request that was on this many workers as they died may be what kills them. What kills prefill never gets to decode,
# so a row is of one role.
_DEATHS_IN_A_ROW, _DEATHS_IN_ALL = 2, 4


def _back_off(failures: int) -> float:
    return float(min(_BACK_OFF_SECONDS * 2 ** min(failures - 1, 16), _LONGEST_BACK_OFF_SECONDS) * random.uniform(1, 2))


class Attempts:
    """One prompt's failures so far, and the workers that it avoids."""

    def __init__(self, limit: int, queue_seconds: float) -> None:
        self.avoid: set[str] = set()
        self.lost_a_worker = False
        self._limit = limit
        self._refused_until = time.monotonic() + queue_seconds
        self._failures = self._refusals = 0
        self._media_was_needed = False
        self._deaths: set[str] = set()
        self._in_a_row: Counter[str] = Counter()

    def progressed(self) -> None:
        """Decode added tokens. Prefill's token is no progress: it comes with every attempt."""
        self._failures = self._refusals = 0
        self._in_a_row.clear()
        self.avoid.clear()

    async def after(self, error: ServeError, workers: list[Worker], restartable: bool) -> None:
        """Returns when the next attempt may start, or raises what the caller gets.

        The last of `workers` is the worker that failed.
        """
        kind = error.kind
        if not (RULES[kind].resume or (restartable and kind is Kind.DIVERGED)):
            raise error
        if kind is Kind.MEDIA_NEEDED and not self._media_was_needed:
            self._media_was_needed = True
            return
        if kind is Kind.OVERLOADED:
            await self._after_refusal(error, restartable)
            return
        if kind is Kind.WORKER_LOST:
            self.lost_a_worker = True
            if not error.failed_earlier:
                self._blame(workers[-1])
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

    async def _after_refusal(self, error: ServeError, restartable: bool) -> None:
        """A full worker is waited for like a full queue, and never ends an answer that the caller has begun to read."""
        if restartable and time.monotonic() >= self._refused_until:
            raise error
        self._refusals += 1
        await asyncio.sleep(_back_off(self._refusals))

    def _blame(self, worker: Worker) -> None:
        self._in_a_row[worker.role] += worker.id not in self._deaths
        self._deaths.add(worker.id)
        deaths = len(self._deaths)
        if self._in_a_row[worker.role] >= _DEATHS_IN_A_ROW or deaths >= _DEATHS_IN_ALL:
            raise ServeError(Kind.UNAVAILABLE, f"{deaths} workers died while serving this request; it stops here")
