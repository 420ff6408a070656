"""Divides one limit among the tenants that want some of it."""

from collections import Counter
from collections.abc import Callable


class Shares:
    """A tenant may take whatever is free. Once all is taken, one that has less than an equal part still gets that part.

    What others hold cannot be taken back, so the total then goes over the limit until they have finished.
    """

    def __init__(self, most_over: float, tenants: Callable[[], int]) -> None:
        """`most_over` is how far the total may go over the limit, as a share of it. Beyond that, a tenant gets only
        its part among all the `tenants` that there are, which adds the limit once more at most."""
        self.total = 0
        self.held: Counter[str] = Counter()
        self._most_over = most_over
        self._tenants = tenants

    def add(self, tenant: str, amount: int) -> None:
        self.total += amount
        self.held[tenant] += amount
        if not self.held[tenant]:
            del self.held[tenant]

    def is_within_share(self, tenant: str, more: int, limit: int) -> bool:
        return self.held[tenant] + more <= max(1, limit // (len(self.held) + (tenant not in self.held)))

    def is_owed(self, tenant: str, more: int, limit: int) -> bool:
        if not self.is_within_share(tenant, more, limit):
            return False
        is_least = self.held[tenant] + more <= max(1, limit // max(1, self._tenants()))
        return is_least or self.total + more <= limit * (1 + self._most_over)

    def allows(self, tenant: str, more: int, limit: int) -> bool:
        return self.total + more <= limit or self.is_owed(tenant, more, limit)
