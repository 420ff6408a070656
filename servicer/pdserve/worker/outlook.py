"""How much of a decode worker's room will be free by the time that a prefill started now is done."""

import math
from collections import deque
from collections.abc import Collection
from typing import Protocol

from pdserve.amount import Amount

# The share of a hand-off's life that the outlook spans at most. A wrong guess must not let a hand-off expire.
_SPAN_SHARE = 1 / 6
# With fewer ends than this in that span, the next may be long in coming.
_FEWEST_ENDS = 4


class Running(Protocol):
    """A choice that holds room now."""

    amount: Amount

    def seconds_left(self, now: float) -> float:
        """At most."""


class Outlook:
    """Learns how long prefills take and how often answers end."""

    def __init__(self, handoff_seconds: float) -> None:
        self._span = handoff_seconds * _SPAN_SHARE
        self._lead = 0.0
        self._sudden_ends: deque[float] = deque()

    def arrived(self, seconds: float) -> None:
        """A call came this long after its reservation was granted."""
        self._lead += (min(seconds, self._span) - self._lead) * (0.25 if self._lead else 1)

    def ended(self, now: float, seconds: float, at_length: bool) -> None:
        """A choice finished after running this long. One that reached `max_tokens` was seen coming."""
        if not at_length or seconds < self._lead:
            self._sudden_ends.append(now)
        self._forget(now)

    def _forget(self, now: float) -> None:
        while self._sudden_ends and self._sudden_ends[0] < now - self._span:
            self._sudden_ends.popleft()

    def freed(self, running: Collection[Running], now: float) -> Amount:
        ending = [each.amount.blocks for each in running if each.seconds_left(now) <= self._lead]
        self._forget(now)
        ends = len(self._sudden_ends)
        sudden = math.ceil(ends / self._span * self._lead) if ends >= _FEWEST_ENDS else 0
        smallest = min((each.amount.blocks for each in running), default=0)
        return Amount(len(ending) + sudden, sum(ending) + sudden * smallest)
