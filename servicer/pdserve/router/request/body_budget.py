"""Bounds the bytes of the requests that a router holds. It keeps each until its answer ends, for a resume."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterator

from pdserve_engine import limits
from pdserve_engine.errors import Kind, ServeError

# Smaller requests are not counted, so they never wait behind large ones. `--max-requests` bounds their sum.
_UNCOUNTED_BYTES = 64 * 1024


class Share:
    """One request's part of the budget."""

    def __init__(self, budget: "Budget") -> None:
        self.size = 0
        self._budget = budget

    async def grow(self, size: int, seconds: float) -> None:
        """Waits its turn for this many bytes in all, for `seconds` at most. Call it once: two that held some and
        waited for more could wait for each other."""
        budget = self._budget
        if not is_counted(size):
            return
        budget.waiting.append(turn := (self, size, asyncio.Event()))
        try:
            budget.grant_waiting()
            if not turn[2].is_set():
                async with asyncio.timeout(seconds):
                    await turn[2].wait()
        except TimeoutError:
            problem = f"the router holds its limit of {budget.size // limits.MIB} MiB of requests (--body-budget)"
            raise ServeError(Kind.OVERLOADED, problem) from None
        finally:
            if not turn[2].is_set():
                budget.waiting.remove(turn)
                budget.grant_waiting()

    def shrink(self, size: int) -> None:
        if size < self.size:
            self._budget.held -= self.size - size
            self.size = size
            self._budget.grant_waiting()


def is_counted(size: int) -> bool:
    return size > _UNCOUNTED_BYTES


class Budget:
    """The bytes that `--body-budget` allows, and those in use."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.held = 0
        self.waiting: deque[tuple[Share, int, asyncio.Event]] = deque()

    @contextlib.contextmanager
    def share(self) -> Iterator[Share]:
        share = Share(self)
        try:
            yield share
        finally:
            share.shrink(0)

    def grant_waiting(self) -> None:
        while self.waiting and (self.held + self.waiting[0][1] <= self.size or not self.held):
            share, size, admitted = self.waiting.popleft()
            share.size = size
            self.held += share.size
            admitted.set()
