"""Shares out something that a worker has only so much of, such as decoded pixels or threads, among its tenants."""

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from pdserve_engine import progress
from pdserve_engine.progress import Progress


class Claimant(NamedTuple):
    """The request on whose behalf media is rendered."""

    tenant: str
    holding: contextlib.AsyncExitStack
    """A stack that is closed once the request no longer needs its processed media."""


CLAIMANT: ContextVar[Claimant | None] = ContextVar("claimant", default=None)


@dataclass(eq=False)
class Claim:
    """An amount that a tenant holds, or waits for."""

    tenant: str
    amount: int
    number: int
    work: Progress | None
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    in_reserve: bool = False


class Budget:
    """A queue that refuses no claim. It serves the tenant that holds least, and within a tenant the oldest claim.

    A claim that is larger than the budget is granted alone. Nothing that is held can be taken back, so a `reserve` is
    kept out of the reach of large claims. A small claim that would have to wait takes from it, up to half per tenant.
    """

    def __init__(self, size: int, reserve: int = 0) -> None:
        """The `reserve` is a part of `size`."""
        self.size = size
        self._reserve = reserve
        self._claims = 0
        self._waiting: dict[str, deque[Claim]] = {}
        self._ahead: set[Claim] = set()
        """The claims that are held, but for those in the reserve."""
        self._in_main: Counter[str] = Counter()
        self._in_reserve: Counter[str] = Counter()

    def held(self) -> int:
        return self._in_main.total() + self._in_reserve.total()

    def wanted(self) -> int:
        """The sum of the claims that wait."""
        return sum(claim.amount for claims in self._waiting.values() for claim in claims)

    async def take(self, tenant: str, amount: int, work: Progress | None = None) -> Claim:
        """Waits for a claim to be granted. A caller must not hold one meanwhile, or two could wait for each other.

        `work` is for claims that a hung thread could hold for good. A call that waits then advances only with the work
        of the claims ahead of it. Other claims end with their calls, which are watched themselves.
        """
        self._claims += 1
        claim = Claim(tenant, amount, self._claims, work)
        self._waiting.setdefault(tenant, deque()).append(claim)
        self._grant_waiting()
        try:
            with progress.following(self._work_ahead) if work else progress.excused():
                await claim.granted.wait()
        except BaseException:
            self.give_back(claim)
            raise
        return claim

    def give_back(self, claim: Claim) -> None:
        if claim.granted.is_set():
            part = self._in_reserve if claim.in_reserve else self._in_main
            part -= {claim.tenant: claim.amount}
            self._ahead.discard(claim)
        else:
            self._leave_queue(claim)
        self._grant_waiting()

    @contextlib.asynccontextmanager
    async def holding(self, tenant: str, amount: int) -> AsyncIterator[None]:
        claim = await self.take(tenant, amount)
        try:
            yield
        finally:
            self.give_back(claim)

    def _work_ahead(self) -> object:
        return {claim.number: claim.work.reading() for claim in self._ahead if claim.work}

    def _grant_waiting(self) -> None:
        while self._waiting:
            queues = sorted(self._waiting.values(), key=lambda each: (self._in_main[each[0].tenant], each[0].number))
            first, used = queues[0][0], self._in_main.total()
            if not used or used + first.amount <= self.size - self._reserve:
                self._ahead.add(first)
                self._grant(first)
            elif small := self._next_for_reserve(queues):
                small.in_reserve = True
                self._grant(small)
            else:
                return

    def _next_for_reserve(self, queues: list[deque[Claim]]) -> Claim | None:
        free = self._reserve - self._in_reserve.total()
        for claims in queues:
            most = min(free, self._reserve // 2 - self._in_reserve[claims[0].tenant])
            if most and (small := next((claim for claim in claims if claim.amount <= most), None)):
                return small
        return None

    def _grant(self, claim: Claim) -> None:
        self._leave_queue(claim)
        (self._in_reserve if claim.in_reserve else self._in_main)[claim.tenant] += claim.amount
        claim.granted.set()

    def _leave_queue(self, claim: Claim) -> None:
        self._waiting[claim.tenant].remove(claim)
        if not self._waiting[claim.tenant]:
            del self._waiting[claim.tenant]
