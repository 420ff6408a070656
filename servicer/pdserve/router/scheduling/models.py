"""The model names that a router answers to, and the model of the requests that name none."""

import math
from collections.abc import Callable, Iterable, Sequence

from pdserve.router.config import WORKER_WAIT_SECONDS, RouterConfig
from pdserve.runtime import clock
from pdserve_proto.v1 import worker_pb2 as wb

# A model whose workers are restarting is no 404. One that has had none for this long is retired.
RETIRED_SECONDS = 600
# A router that starts reaches the workers that are already running within this time, in no particular order.
JOINING_SECONDS = 10


class Models:
    def __init__(self, config: Callable[[], RouterConfig]) -> None:
        self.served: dict[str, int] = {}
        """The names that can be served now, each with its context length."""
        self.parents: dict[str, str] = {}
        """The base model of each of them that is an adapter."""
        self._config = config
        self._began = clock.now()
        self._served_until: dict[str, float] = {}
        self._seen_until: dict[str, float] = {}
        self._since: dict[str, float] = {}
        """When each base model came, for those that have been served and are not retired. The oldest is first."""

    def update(self, names: Iterable[str], complete: Sequence[tuple[wb.WorkerInfo, float, Sequence[str]]]) -> None:
        """Takes the names that any serving worker has. `complete` has each decode worker that can serve, with the
        time of its start and those of its adapters that it can serve."""
        now = clock.now()
        self.served = {
            name: info.max_model_len for info, _, adapters in complete for name in (*info.model_names, *adapters)
        }
        self.parents = {name: info.model_names[0] for info, _, adapters in complete for name in adapters}
        since = {name: at for name, at in self._since.items() if self._is_known(name, now)}
        for info, started_at, _ in complete:
            came = started_at if now - self._began < JOINING_SECONDS else now
            since[info.model_names[0]] = min(came, since.get(info.model_names[0], came))
        self._since = dict(sorted(since.items(), key=lambda each: (each[1], each[0])))
        self._seen_until = _until(self._seen_until, set(names), RETIRED_SECONDS)
        self._served_until = _until(self._served_until, set(self.served), 2 * self._config().queue_timeout_seconds)

    def _is_known(self, name: str, now: float) -> bool:
        return now - self._seen_until.get(name, -math.inf) < RETIRED_SECONDS

    def may_exist(self, name: str) -> bool:
        """With no worker at all, nothing can be ruled out."""
        now = clock.now()
        return self._is_known(name, now) or not any(self._is_known(each, now) for each in self._seen_until)

    def patience(self, name: str, since: float) -> tuple[float, str]:
        """How long a request that came at `since` waits for a role that has no worker, and the flag that says so."""
        name, config = name or self.default(), self._config()
        if config.worker_wait_seconds is not None:
            return config.worker_wait_seconds, "--worker-wait"
        seconds = config.queue_timeout_seconds
        was_served = any(since - until < seconds for each, until in self._served_until.items() if name in ("", each))
        return (seconds, "--queue-timeout") if was_served else (WORKER_WAIT_SECONDS, "--worker-wait")

    def default(self) -> str:
        """The model of requests that name none, or "". Unless a flag names it, it is the one that came first."""
        now = clock.now()
        return self._config().default_model or next((name for name in self._since if self._is_known(name, now)), "")


def _until(earlier: dict[str, float], present: set[str], keep_seconds: float) -> dict[str, float]:
    """When each name was last present. A name that still is gets infinity."""
    now = clock.now()
    gone = {name: min(until, now) for name, until in earlier.items() if now - until <= keep_seconds}
    return gone | dict.fromkeys(present, math.inf)
