"""Holds each key to the limits on its line of the key file. Keys with one name count together."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from pdserve.router.keys import Key
from pdserve.runtime import clock
from pdserve_engine.errors import Kind, ServeError

_MINUTE = 60


@dataclass
class _Bucket:
    """What a tenant has lately used. It drains at the pace of the limit."""

    used: float = 0
    at: float = 0


def _rates(key: Key) -> dict[str, int]:
    rates = {"requests": key.terms.requests_per_minute, "tokens": key.terms.tokens_per_minute}
    return {what: limit for what, limit in rates.items() if limit}


class Quotas:
    def __init__(self) -> None:
        self._buckets: defaultdict[tuple[str, str], _Bucket] = defaultdict(_Bucket)
        self._open: Counter[str] = Counter()

    def _bucket(self, key: Key, what: str, limit: int) -> _Bucket:
        bucket, now = self._buckets[key.digest, what], clock.now()
        bucket.used, bucket.at = max(0, bucket.used - (now - bucket.at) * limit / _MINUTE), now
        return bucket

    def require(self, key: Key, what: str) -> None:
        """Raises unless the key has any of its "requests" or "tokens" left."""
        if (limit := _rates(key).get(what)) and (over := self._bucket(key, what, limit).used + 1 - limit) > 0:
            problem = f"the API key is at its limit of {limit:,} {what} a minute"
            raise ServeError(Kind.OVERLOADED, problem, retry_after_seconds=over * _MINUTE / limit)

    def use(self, key: Key, what: str, amount: int) -> None:
        """A negative amount gives back what was guessed too high."""
        if limit := _rates(key).get(what):
            self._bucket(key, what, limit).used += amount

    @contextlib.contextmanager
    def opened(self, key: Key) -> Iterator[None]:
        """Spans a request. One that is refused uses nothing up."""
        if (limit := key.terms.open_requests) and self._open[key.digest] >= limit:
            raise ServeError(Kind.OVERLOADED, f"the API key is at its limit of {limit:,} open requests")
        for what in _rates(key):
            self.require(key, what)
        self.use(key, "requests", 1)
        self._open[key.digest] += 1
        try:
            yield
        finally:
            self._open[key.digest] -= 1

    def headers(self, key: Key) -> dict[str, str]:
        """OpenAI's rate-limit headers, for the rates that the key has a limit on."""
        headers = {}
        for what, limit in _rates(key).items():
            used = self._bucket(key, what, limit).used
            headers[f"x-ratelimit-limit-{what}"] = str(limit)
            headers[f"x-ratelimit-remaining-{what}"] = str(max(0, math.floor(limit - used)))
            headers[f"x-ratelimit-reset-{what}"] = f"{math.ceil(used * _MINUTE / limit)}s"
        return headers


def priority(key: Key, asked: int, has_rivals: bool) -> int:
    """The priority that a request has against other tenants. Only the key file can put it ahead of their default."""
    if (best := key.terms.best_priority) is None:
        return max(asked, 0) if has_rivals else asked
    if asked and asked < best:  # A request that names no priority has 0.
        problem = f"the API key may ask for no priority below {best}"
        raise ServeError(Kind.OVERLOADED, problem, "priority", do_not_retry=True)
    return max(asked, best)
