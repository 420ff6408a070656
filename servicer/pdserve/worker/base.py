"""Whether a worker of any role takes work, and how much it has."""

import contextlib
import secrets
from collections.abc import Iterator
from importlib import metadata

from msgspec.structs import asdict

from pdserve.contract.load import Load
from pdserve.contract.revision import REVISION
from pdserve.runtime import clock
from pdserve.worker.capacity.account import Account, AccountEntry, Watcher
from pdserve.worker.config import WorkerConfig
from pdserve.worker.metrics import WorkerMetrics
from pdserve.worker.watchdog import Watchdog
from pdserve_engine import envelope
from pdserve_engine.errors import Kind, ServeError
from pdserve_engine.protocol import Running
from pdserve_engine.types import ModelFacts
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb

_REFUSALS = {
    wb.WORKER_STATE_DRAINING: (Kind.DRAINING, "the worker is shutting down"),
    wb.WORKER_STATE_STALLED: (Kind.WORKER_LOST, "the engine does not answer"),
    wb.WORKER_STATE_DEAD: (Kind.WORKER_LOST, "the engine has died"),
}


class BaseWorker:
    """What a worker of any role has."""

    def __init__(self, config: WorkerConfig, engine: Running, facts: ModelFacts, max_requests: int) -> None:
        self.engine = engine
        self.info = wb.WorkerInfo(
            worker_id=f"{config.engine.role}-{secrets.token_hex(6)}",
            role=f"ROLE_{config.engine.role.upper()}",
            model_names=facts.model_names,
            max_model_len=facts.max_model_len,
            pairing={**facts.pairing, "plan_version": str(envelope.VERSION)},
            max_requests=max_requests,
            version=metadata.version("pdserve"),
            takes_pictures=facts.takes_pictures,
            ranks=1,
            contract_revision=REVISION,
        )
        self.closing = False
        """Whether a drain is over, so that the worker refuses even the requests that are under way."""
        self.metrics = WorkerMetrics()
        self.metrics.requests.set_function(lambda: self.requests)
        self.account = Account(0)
        self.watchdog = Watchdog(config.progress_timeout_seconds)
        self._draining = False
        self._announced = self.state
        self._started_at = clock.now()

    def describe(self) -> wb.WorkerInfo:
        return self.info

    @property
    def requests(self) -> int:
        """The choices that the worker has taken and not finished."""
        return self.account.load.choices

    def drain(self) -> None:
        self._draining = True
        self._announce()

    def close(self) -> None:
        self.closing = True
        self._announce()

    def _announce(self) -> None:
        self._announced = self.state
        for watcher in self.account.watchers:
            watcher.on_news()

    def check_state(self) -> None:
        """Tells routers if the state has changed. Call it often, since an engine that stalls or dies says nothing."""
        if self.state != self._announced:
            self._announce()

    async def reset_cache(self) -> bool:
        if emptied := await self.engine.reset_cache():
            self.account.prefixes.reset()
            self._announce()
        return emptied

    @property
    def state(self) -> wb.WorkerState:
        health = self.engine.health()
        if health != "ok":
            return wb.WORKER_STATE_DEAD if health == "dead" else wb.WORKER_STATE_STALLED
        return wb.WORKER_STATE_DRAINING if self._draining else wb.WORKER_STATE_SERVING

    def unready(self) -> str:
        return _REFUSALS.get(self.state, (None, ""))[1]

    def unhealthy(self) -> str:
        return "" if self.engine.health() == "ok" else self.unready()

    def require_open(self, under_way: bool) -> None:
        """Raises unless the worker takes calls. A draining decode worker still takes those that are `under_way`."""
        state = self.state
        finishing = under_way and self.info.role == pb.ROLE_DECODE and not self.closing
        if state in _REFUSALS and not (finishing and state == wb.WORKER_STATE_DRAINING):
            raise ServeError(*_REFUSALS[state], failed_earlier=state != wb.WORKER_STATE_DRAINING)

    @contextlib.contextmanager
    def call(self, hint: wb.Hint, load: Load, under_way: bool) -> Iterator[AccountEntry]:
        """Takes a call on, and counts its load until the block ends.

        A call that is `under_way` has a reservation, tokens at its caller or KV on prefill, and may exceed the limit.
        """
        self.require_open(under_way)
        limit = self.info.max_requests
        if self.requests + load.choices > (2 * limit if under_way else limit):
            raise ServeError(Kind.OVERLOADED, f"the worker is at its limit of {limit} requests (--max-requests)")
        entry = AccountEntry(self.account, hint)
        entry.set(load)
        try:
            yield entry
        finally:
            entry.set(Load())

    def status(self, watcher: Watcher) -> wb.WorkerStatus:
        load = self.engine.load()
        status = wb.WorkerStatus(
            state=self.state,
            closing=self.closing,
            uptime_seconds=clock.now() - self._started_at,
            running=load.running,
            waiting=load.waiting,
            kv_blocks_used=load.blocks_used,
            engine_silent_seconds=load.silent_seconds,
            tiers=map(asdict, load.tiers),
        )
        self.account.report(watcher, status)
        return status
