"""How much KV a decode worker's link can be asked to load, from how fast it has loaded so far."""

from pdserve_engine import limits

# This speed is assumed until a load has been timed. NIXL reaches it between GPUs when it falls back to TCP.
_ASSUMED_BYTES_PER_SECOND = 0.5e9
# A small load's time is mostly the engine's step, and says little of the link.
_LEAST_BYTES = 256 * limits.MIB
# Shares of a hand-off's life: for all the loads that are promised, and for those that run at once.
_PROMISED_SHARE, _TURN_SHARE = 1 / 3, 1 / 20


class Bandwidth:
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
        # The link's speed lies between these, since the loads that are still open may have all but arrived. Only a
        # long spell can lower the estimate: in a short one, the engine's step takes most of the time.
        least, most = self._moved / max(seconds, 1e-3), (self._moved + self.loading_bytes) / max(seconds, 1e-3)
        if least > self._speed:
            self._speed = min(least, 4 * self._speed)  # In steps, since cached KV counts and does not move.
        elif stretched and most < self._speed:
            self._speed = most
        self._busy_since, self._moved = now, 0
