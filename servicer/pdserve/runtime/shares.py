"""Divides one limit among the tenants that want some of it."""

from collections import Counter


class Shares:
    """A tenant may take whatever is free. Once all is taken, one that has less than an equal part still gets that part.

    What others hold cannot be taken back, so the total then goes over the limit until they have finished.
    """

    def __init__(self, most_over: float) -> None:
        """`most_over` is how far the total may go over the limit, as a share of it."""
        self.total = 0
        self.held: Counter[str] = Counter()
        self._most_over = most_over

    def add(self, tenant: str, amount: int) -> None:
        self.total += amount
        self.held[tenant] += amount
        if not self.held[tenant]:
            del self.held[tenant]

    def is_within_share(self, tenant: str, more: int, limit: int) -> bool:
        return self.held[tenant] + more <= max(1, limit // (len(self.held) + (tenant not in self.held)))

    def is_owed(self, tenant: str, more: int, limit: int) -> bool:
        return self.is_within_share(tenant, more, limit) and self.total + more <= limit * (1 + self._most_over)

    def allows(self, tenant: str, more: int, limit: int) -> bool:
        return self.total + more <= limit or self.is_owed(tenant, more, limit)
