"""The model names that a router answers to."""

import math
from collections.abc import Iterable, Sequence

from pdserve.router.config import WORKER_WAIT_SECONDS, RouterConfig
from pdserve.runtime import clock
from pdserve_proto.v1 import worker_pb2 as wb

# A model whose workers are restarting is no 404. One that has had none for this long is retired.
RETIRED_SECONDS = 600


class Models:
    def __init__(self, config: RouterConfig) -> None:
        self.served: dict[str, int] = {}
        """The names that can be served now, each with its context length."""
        self.parents: dict[str, str] = {}
        """The base model of each of them that is an adapter."""
        self._config = config
        self._wait_seconds = WORKER_WAIT_SECONDS if config.worker_wait_seconds is None else config.worker_wait_seconds
        self._served_until: dict[str, float] = {}
        self._seen_until: dict[str, float] = {}
        self._own_until: dict[str, float] = {}

    def update(self, present: Iterable[wb.WorkerInfo], complete: Sequence[tuple[wb.WorkerInfo, Sequence[str]]]) -> None:
        """Takes every serving worker, and each decode worker that can serve, with those of its adapters that it can."""
        self.served = {
            name: info.max_model_len for info, adapters in complete for name in (*info.model_names, *adapters)
        }
        self.parents = {name: info.model_names[0] for info, adapters in complete for name in adapters}
        names = {name for info in present for name in (*info.model_names, *info.adapters)}
        self._seen_until = _until(self._seen_until, names, RETIRED_SECONDS)
        self._served_until = _until(self._served_until, set(self.served), 2 * self._config.queue_timeout_seconds)
        self._own_until = _until(self._own_until, {info.model_names[0] for info, _ in complete}, self._wait_seconds)

    def may_exist(self, name: str) -> bool:
        """With no worker at all, nothing can be ruled out."""
        now = clock.now()
        known = {name for name, until in self._seen_until.items() if now - until < RETIRED_SECONDS}
        return name in known or not known

    def patience(self, name: str, since: float) -> tuple[float, str]:
        """How long a request that came at `since` waits for a role that has no worker, and the flag that says so."""
        name, seconds = name or self.default(), self._config.queue_timeout_seconds
        was_served = any(since - until < seconds for each, until in self._served_until.items() if name in ("", each))
        if was_served and self._config.worker_wait_seconds is None:
            return seconds, "--queue-timeout"
        return self._wait_seconds, "--worker-wait"

    def default(self) -> str:
        """The model of requests that name none, or "". It is the same on every router, and outlasts a restart."""
        now = clock.now()
        return min((name for name, until in self._own_until.items() if now - until <= self._wait_seconds), default="")


def _until(earlier: dict[str, float], present: set[str], keep_seconds: float) -> dict[str, float]:
    """When each name was last present. For those that still are, it is infinity."""
    now = clock.now()
    gone = {name: min(until, now) for name, until in earlier.items() if now - until <= keep_seconds}
    return gone | dict.fromkeys(present, math.inf)
