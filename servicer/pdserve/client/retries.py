"""Decides whether a caller sends a failed request again, and when."""

import random
import time
from dataclasses import dataclass

from pdserve_engine.errors import Kind, ServeError

# The pauses of ten retries add up to about a minute, which a router's restart fits in.
RETRIES_FOR_ONE, RETRIES_FOR_MANY = 2, 10
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 8.0


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        self._at = None if timeout is None else time.monotonic() + timeout

    def seconds_left(self) -> float | None:
        return None if self._at is None else self._at - time.monotonic()


@dataclass
class Retries:
    """The retries of one request."""

    left: int
    deadline: Deadline
    waits_for_room: bool = False
    """A full router uses up no retry. Among many requests, it may be the caller's own that keep it full."""
    _failures: int = 0

    def pause_after(self, error: ServeError) -> float:
        """The seconds to wait before the next attempt. Raises the error if there is to be none."""
        backoff = min(_FIRST_PAUSE_SECONDS * 2 ** min(self._failures, 16), _LONGEST_PAUSE_SECONDS)
        # Callers that were turned away together must not all come back together.
        pause = max(backoff, error.retry_after_seconds) * random.uniform(1, 1.25)
        seconds = self.deadline.seconds_left()
        if not (error.retryable and self.left) or (seconds is not None and pause >= seconds):
            raise error
        self._failures += 1
        self.left -= not (self.waits_for_room and error.kind is Kind.OVERLOADED)
        return pause
