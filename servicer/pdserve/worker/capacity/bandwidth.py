"""How much KV a decode worker's link can be asked to load, from how fast it has loaded so far."""

from pdserve_engine import limits

# Until a load has been timed: what NIXL reaches between GPUs when it falls back to TCP.
_ASSUMED_BYTES_PER_SECOND = 0.5e9
# A small load's time is mostly the engine's step, and says little of the link.
_LEAST_BYTES = 256 * limits.MIB
# Shares of a hand-off's life: for all the loads that are promised, and for those that run at once.
_PROMISED_SHARE, _TURN_SHARE = 1 / 3, 1 / 20


class Link:
    """A decode worker's estimate of its link's speed."""

    def __init__(self, handoff_seconds: float) -> None:
        self._handoff_seconds = handoff_seconds
        self._speed = _ASSUMED_BYTES_PER_SECOND
        self._busy_since = 0.0
        self._moved = 0
        self.loading_bytes = 0

    @property
    def window(self) -> int:
        """The bytes that may be promised. All of them load well before their hand-offs expire."""
        return max(_LEAST_BYTES, int(self._speed * self._handoff_seconds * _PROMISED_SHARE))

    @property
    def turn(self) -> int:
        """The bytes that may load at once. More would only make each of them finish later."""
        return max(_LEAST_BYTES, int(self._speed * self._handoff_seconds * _TURN_SHARE))

    def begin(self, size: int, now: float) -> None:
        if not self.loading_bytes:
            self._busy_since, self._moved = now, 0
        self.loading_bytes += size

    def end(self, size: int, now: float, loaded: bool) -> None:
        self.loading_bytes -= size
        self._moved += size * loaded
        seconds = now - self._busy_since
        stretched = seconds > self._handoff_seconds * _TURN_SHARE
        if self.loading_bytes and not stretched:
            return
        # A short spell shows only that the link is at least this fast. In a long one, what is still loading may
        # have all but arrived, so it takes a lower bound than that to lower the estimate.
        least, most = self._moved / max(seconds, 1e-3), (self._moved + self.loading_bytes) / max(seconds, 1e-3)
        if least > self._speed:
            self._speed = min(least, 4 * self._speed)  # KV that decode had cached was counted, but did not move.
        elif stretched and most < self._speed:
            self._speed = most
        self._busy_since, self._moved = now, 0
