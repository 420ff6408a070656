"""Bounds the bytes of the requests that a router holds in memory, and shares them among tenants."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Iterator

from pdserve.runtime.shares import Shares
from pdserve_engine import limits
from pdserve_engine.errors import Kind, ServeError

# Smaller requests are not counted, so they never wait behind large ones. `--max-requests` bounds their sum.
_UNCOUNTED_BYTES = 64 * 1024
_MOST_OVER = 0.25


class Share:
    """One request's part of the budget."""

    def __init__(self, budget: "Budget", tenant: str) -> None:
        self.size = 0
        self.budget = budget
        self.tenant = tenant
        self._kept = False

    async def grow(self, size: int, seconds: float) -> None:
        """Waits its turn for this many bytes in all, for `seconds` at most. Ask for all that the request may
        need, since the budget lets one request past its limit when all that hold some of it wait."""
        budget = self.budget
        if not is_counted(size):
            return
        budget.join(turn := (self, size, asyncio.Event()))
        try:
            budget.grant_waiting()
            if seconds and not turn[2].is_set():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await turn[2].wait()
            if not turn[2].is_set():
                problem = f"the router holds its limit of {budget.size // limits.MIB} MiB of requests (--body-budget)"
                raise ServeError(Kind.OVERLOADED, problem)
        finally:
            if not turn[2].is_set():
                budget.leave(turn)
                budget.grant_waiting()

    def take(self, size: int) -> bool:
        """Grows to this many bytes in all, if that needs no waiting."""
        budget, more = self.budget, size - self.size
        if not self.size and self.tenant in budget.lines:
            return False
        fits = not budget.lines and budget.held + more <= budget.size
        if taken := fits or budget.shares.is_owed(self.tenant, more, budget.size):
            budget.shares.add(self.tenant, more)
            self.size = size
        return taken

    def keep(self) -> bool:
        """The request is now needed only for a resume. Returns whether it may stay in memory, which leaves half of
        the budget to new requests."""
        budget = self.budget
        if budget.kept + self.size <= budget.size // 2 and not budget.lines:
            self._kept = True
            budget.kept += self.size
        return self._kept

    def shrink(self, size: int) -> None:
        if size < self.size:
            self.budget.kept -= (self.size - size) * self._kept
            self.budget.shares.add(self.tenant, size - self.size)
            self.size = size
            self.budget.grant_waiting()


def is_counted(size: int) -> bool:
    return size > _UNCOUNTED_BYTES


_Turn = tuple[Share, int, asyncio.Event]


class Budget:
    """The bytes that `--body-budget` allows, and those in use."""

    def __init__(self, size: int, tenants: Callable[[], int]) -> None:
        self.size = size
        self.shares = Shares(_MOST_OVER, tenants)
        self.kept = 0
        """The part of `held` that is there only for resumes."""
        self.lines: dict[str, deque[_Turn]] = {}
        """Each tenant's requests that wait."""
        self._held_by_waiting = 0

    @property
    def held(self) -> int:
        return self.shares.total

    @property
    def waiting(self) -> int:
        return sum(map(len, self.lines.values()))

    @contextlib.contextmanager
    def share(self, tenant: str) -> Iterator[Share]:
        share = Share(self, tenant)
        try:
            yield share
        finally:
            share.shrink(0)

    def join(self, turn: _Turn) -> None:
        self._held_by_waiting += turn[0].size
        self.lines.setdefault(turn[0].tenant, deque()).append(turn)

    def leave(self, turn: _Turn) -> None:
        self._held_by_waiting -= turn[0].size
        line = self.lines[turn[0].tenant]
        line.remove(turn)
        if not line:
            del self.lines[turn[0].tenant]

    def grant_waiting(self) -> None:
        while turn := self._next():
            share, size, admitted = turn
            self.leave(turn)
            self.shares.add(share.tenant, size - share.size)
            share.size = size
            admitted.set()

    def _next(self) -> _Turn | None:
        """The tenant that holds the least is first. Another may pass it only within its own share."""
        shares = self.shares
        for place, tenant in enumerate(sorted(self.lines, key=shares.held.__getitem__)):
            share, size, _ = turn = self.lines[tenant][0]
            if shares.is_owed(tenant, more := size - share.size, self.size):
                return turn
            if not place and (self.held + more <= self.size or self.held == self.kept + self._held_by_waiting):
                return turn
        return None
