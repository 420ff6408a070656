"""Which data-parallel rank runs a job. Each rank has a KV cache and a prefix cache of its own."""

from collections.abc import Iterable, Sequence

# A conversation leaves its rank once that rank's jobs exceed both mean * factor and mean + slack.
_FACTOR, _SLACK = 1.25, 4


def choose_rank(affinity: int, jobs: Sequence[int], able: Iterable[int]) -> int:
    """Keeps a conversation on one rank, unless that rank is not among `able` or has many more jobs than others."""
    mean = sum(jobs) / len(jobs)
    limit = max(mean * _FACTOR, mean + _SLACK)
    return min(able, key=lambda rank: (max(jobs[rank], limit), (rank - affinity) % len(jobs)))
