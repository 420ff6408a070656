"""Whether a request that failed on a worker may try again."""

import asyncio
import random

from pdserve.errors import RULES
from pdserve_engine.errors import Kind, ServeError

_BACK_OFF_SECONDS = 0.05
# These are no sign of trouble: the oldest request is never preempted, and a draining worker is not chosen again.
_FREE = (Kind.PREEMPTED, Kind.DRAINING)
# A request that was on this many workers as they died may be what kills them.
_DEATHS_IN_A_ROW, _DEATHS_IN_ALL = 2, 4


class Attempts:
    def __init__(self, limit: int) -> None:
        self.avoid: set[str] = set()
        self._limit = limit
        self._failures = 0
        self._deaths: list[str] = []
        self._deaths_before_progress = 0

    def progressed(self) -> None:
        """Decode added tokens. Prefill's token is no progress: it comes with every attempt."""
        self._failures = 0
        self._deaths_before_progress = len(self._deaths)
        self.avoid.clear()

    async def after(self, error: ServeError, worker_ids: list[str], restartable: bool) -> None:
        """Returns when the next attempt may start, or raises what the caller gets.

        The last of `worker_ids` is the worker that failed.
        """
        if not (RULES[error.kind].resume or (restartable and error.kind is Kind.DIVERGED)):
            raise error
        if error.kind is Kind.WORKER_LOST and worker_ids[-1] not in self._deaths:
            self._deaths.append(worker_ids[-1])
            deaths = len(self._deaths)
            if deaths - self._deaths_before_progress >= _DEATHS_IN_A_ROW or deaths >= _DEATHS_IN_ALL:
                raise ServeError(Kind.UNAVAILABLE, f"{deaths} workers died while serving this request; it stops here")
        if error.kind is not Kind.PREEMPTED:
            self.avoid.update(worker_ids if error.kind is Kind.KV_LOAD_FAILED else worker_ids[-1:])
        if error.kind in _FREE:
            await asyncio.sleep(_BACK_OFF_SECONDS if error.kind is Kind.DRAINING else 0)
            return
        self._failures += 1
        if self._failures >= self._limit:
            if error.kind in (Kind.OVERLOADED, Kind.DIVERGED):
                raise error
            raise ServeError(Kind.UNAVAILABLE, f"{self._failures} attempts failed, the last because {error.message}")
        await asyncio.sleep(_BACK_OFF_SECONDS * 2 ** (self._failures - 1) * random.uniform(1, 2))
