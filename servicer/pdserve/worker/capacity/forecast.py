"""How much of a decode worker's room will be free by the time that a prefill started now is done."""

import math
from collections import deque
from collections.abc import Collection
from typing import Protocol

from pdserve.contract.capacity import Capacity

# The share of a hand-off's life that the forecast spans at most. A wrong guess must not let a hand-off expire.
_SPAN_SHARE = 1 / 6
# Answers that stop before their token limit are counted on only if this many have done so within that span.
_FEWEST_ENDS = 4


class Running(Protocol):
    """A choice that holds room now."""

    blocks_per_token: float
    generated: int
    started_at: float

    @property
    def blocks(self) -> int: ...

    def seconds_left(self, now: float) -> float:
        """An upper bound on the time until this answer reaches its token limit."""


class Forecast:
    """Learns how long prefills take and how often answers end."""

    def __init__(self, handoff_seconds: float) -> None:
        self._span = handoff_seconds * _SPAN_SHARE
        self._lead = 0.0
        self._sudden_ends: deque[tuple[float, int]] = deque()
        """The time of each end that could not be foreseen, and the blocks that it freed."""

    def arrived(self, seconds: float) -> None:
        """Notes that a call came this long after its reservation was granted."""
        self._lead += (min(seconds, self._span) - self._lead) * (0.25 if self._lead else 1)

    def ended(self, choice: Running, now: float, at_length: bool) -> None:
        """Notes an end that `freed` could not foresee: before the token limit, or sooner than a prefill takes."""
        if not at_length or now - choice.started_at < self._lead:
            self._sudden_ends.append((now, choice.blocks))
        self._forget(now)

    def _forget(self, now: float) -> None:
        while self._sudden_ends and self._sudden_ends[0][0] < now - self._span:
            self._sudden_ends.popleft()

    def freed(self, running: Collection[Running], now: float) -> Capacity:
        """The room that ending answers will free, less what the others grow by. Its blocks may be negative."""
        sequences, blocks = 0, 0.0
        for each in running:
            if each.seconds_left(now) <= self._lead:
                sequences, blocks = sequences + 1, blocks + each.blocks
            elif now > each.started_at:
                blocks -= each.blocks_per_token * max(0, each.generated - 1) / (now - each.started_at) * self._lead
        self._forget(now)
        if len(self._sudden_ends) >= _FEWEST_ENDS:
            share = self._lead / self._span
            sequences += math.ceil(len(self._sudden_ends) * share)
            blocks += sum(size for _, size in self._sudden_ends) * share
        return Capacity(sequences, round(blocks))
