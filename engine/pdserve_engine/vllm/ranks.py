"""Which data-parallel rank runs a job. Each rank has a prefix cache of its own."""

from collections import Counter

# A rank is passed over beyond both mean * factor and mean + slack.
_FACTOR, _SLACK = 1.25, 4


class Ranks:
    """Keeps a conversation on one rank, unless that rank has much more to do than the others."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._jobs: Counter[int] = Counter()

    def take(self, affinity: int) -> int:
        mean = self._jobs.total() / self._count
        limit = max(mean * _FACTOR, mean + _SLACK)
        in_turn = ((affinity + step) % self._count for step in range(self._count))
        rank = next(rank for rank in in_turn if self._jobs[rank] <= limit)
        self._jobs[rank] += 1
        return rank

    def give_back(self, rank: int) -> None:
        self._jobs[rank] -= 1
