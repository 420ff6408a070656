"""Whether a worker takes work, how much it has, and `WorkerService`, which reports both."""

import asyncio
import contextlib
import functools
import math
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from importlib import metadata

from msgspec.structs import asdict

from pdserve.contract.speeds import Speeds, Work
from pdserve.transport import rpc
from pdserve.worker import kv_path
from pdserve.worker.capacity.account import NEWS_SECONDS, Activity, Entry, Watcher
from pdserve.worker.capacity.lending import Lending
from pdserve.worker.capacity.meter import Meter
from pdserve.worker.capacity.room import Room
from pdserve.worker.config import LEAST_MAX_REQUESTS, WorkerConfig
from pdserve.worker.media.directory import Directory
from pdserve.worker.media.files import Files
from pdserve.worker.metrics import Metrics
from pdserve_engine import envelope
from pdserve_engine.errors import Kind, ServeError
from pdserve_engine.protocol import Engine
from pdserve_engine.types import Job, Output
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb

_HEARTBEAT_SECONDS = 0.5
# Lent answers are ended before prompts would find less than this share of the KV cache free.
_KV_FOR_PROMPTS = 0.25

_REFUSALS = {
    wb.WORKER_STATE_DRAINING: (Kind.DRAINING, "the worker is shutting down"),
    wb.WORKER_STATE_STALLED: (Kind.WORKER_LOST, "the engine does not answer"),
    wb.WORKER_STATE_DEAD: (Kind.WORKER_LOST, "the engine has died"),
}


class WorkerService:
    """The state that all of a worker's calls share."""

    def __init__(self, config: WorkerConfig, engine: Engine) -> None:
        facts = engine.facts
        self.engine = engine
        self.requests = 0
        footprint, max_requests = facts.footprint, config.max_requests or max(LEAST_MAX_REQUESTS, facts.sequences)
        self.info = wb.WorkerInfo(
            worker_id=f"{config.engine.role}-{secrets.token_hex(6)}",
            role=f"ROLE_{config.engine.role.upper()}",
            model_names=facts.model_names,
            max_model_len=facts.max_model_len,
            pairing={**facts.pairing, "plan_version": str(envelope.VERSION), "dialects": " ".join(facts.dialects)},
            max_requests=max_requests,
            kv_block_size=facts.block_size,
            kv_blocks=facts.blocks,
            kv_tokens=facts.rank_blocks // len(footprint.groups) * facts.block_size,
            version=metadata.version("pdserve"),
            kv_shape=asdict(facts.kv_shape),
            attention_windows=facts.attention_windows,
            takes_pictures=facts.takes_pictures,
            max_sequences=min(facts.sequences, max_requests),
            kv_block_bytes=footprint.block_bytes,
            kv_groups=map(asdict, footprint.groups),
            in_flight_tokens=footprint.in_flight_tokens,
            dialects=facts.dialects,
            adapters=facts.adapters,
            ranks=facts.ranks,
            step_tokens=facts.step_tokens,
            lends=config.engine.role == "prefill" and facts.generates,
            prefills_in_turn=config.engine.role == "prefill",
            kv_path=kv_path.survey(on_gpu=facts.pairing.get("device") == "cuda"),
        )
        self.room = Room(engine, self.info, config.engine.handoff_seconds)
        self.closing = False
        """A drain is over: not even what is under way is taken."""
        self.metrics = metrics = Metrics()
        metrics.requests.set_function(lambda: self.requests)
        metrics.reserved.set_function(lambda: self.room.promised.sequences)
        metrics.kv_blocks_used.set_function(lambda: engine.load().blocks_used)
        metrics.kv_usage.set_function(lambda: engine.load().blocks_used / facts.blocks)
        self.files = files = Files(engine.memory.size)
        self.directory = Directory(files)
        for shelf in (engine.memory.tensors, engine.memory.identities, files.files, files.names):
            metrics.memory_bytes.labels(shelf.kind).set_function(functools.partial(getattr, shelf, "currsize"))
        self.activity = Activity(facts.ranks * self.info.kv_tokens)
        self.meter = Meter(facts.ranks, time.monotonic())
        self.lending = Lending(metrics.taken_back)
        self._prompt_tokens = self._cached_tokens = 0
        self._draining = False
        self._announced = self.state

    def drain(self) -> None:
        self._draining = self.room.draining = True
        self._announce()

    def close(self) -> None:
        self.closing = True
        self._announce()

    def _announce(self) -> None:
        self._announced = self.state
        for watcher in self.activity.watchers:
            watcher.on_news()

    def check_state(self) -> None:
        """An engine that stalls or dies says nothing, so call this often."""
        if self.state != self._announced:
            self._announce()

    async def reset_cache(self) -> bool:
        self.engine.memory.clear()
        if emptied := await self.engine.reset_cache():
            self.activity.reset()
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
        """A draining decode worker still takes what is under way, which may have nowhere else to go."""
        state = self.state
        finishing = under_way and self.info.role == pb.ROLE_DECODE and not self.closing
        if state in _REFUSALS and not (finishing and state == wb.WORKER_STATE_DRAINING):
            raise ServeError(*_REFUSALS[state], failed_earlier=state != wb.WORKER_STATE_DRAINING)

    @contextlib.contextmanager
    def admit(self, choices: int, under_way: bool) -> Iterator[None]:
        """What is `under_way` has a reservation, tokens at its caller or KV on prefill. It gets extra room."""
        self.require_open(under_way)
        limit = self.info.max_requests
        if self.requests + choices > (2 * limit if under_way else limit):
            raise ServeError(Kind.OVERLOADED, f"the worker is at its limit of {limit} requests (--max-requests)")
        self.requests += choices
        try:
            yield
        finally:
            self.requests -= choices

    @contextlib.asynccontextmanager
    async def computing(self, entry: Entry, job: Job, new_media: int) -> AsyncIterator[Callable[[Output], None]]:
        """Spans the engine's work on a prompt. The block passes on the first output."""
        if entry.work.prompts and not entry.hint.HasField("work"):
            entry.set(Work(1, job.length, new_media), entry.streams)
        if self.lending and not entry.streams:
            await self.lending.make_way(self._hold_up(job))
        done: Work | None = None

        def finish(first: Output) -> None:
            nonlocal done
            done = Work(1, max(1, job.length - first.cached_tokens), new_media)
            self._prompt_tokens += job.length
            self._cached_tokens += first.cached_tokens
            entry.has_kv(done.tokens)

        self.meter.begin_prompt(time.monotonic())
        try:
            yield finish
        finally:
            self.meter.end_prompt(done, time.monotonic())

    def _hold_up(self, job: Job) -> float:
        facts = self.engine.facts
        free = 1 - self.engine.load().blocks_used / facts.blocks - facts.footprint.peak(job.length) / facts.rank_blocks
        speeds = Speeds().updated(self.meter.speeds(time.monotonic()))
        return speeds.hold_up(self.activity.backlog, facts.step_tokens) if free >= _KV_FOR_PROMPTS else math.inf

    async def GetInfo(self, request: wb.GetInfoRequest, context: rpc.Context) -> wb.WorkerInfo:
        if request.ask_engine:
            async with rpc.boundary(context):
                await self.engine.ping()
        return self.info

    async def WatchStatus(self, request: wb.WatchStatusRequest, context: rpc.Context) -> None:
        changed = asyncio.Event()
        watcher = Watcher(request.router_id, changed.set)
        async with rpc.boundary(context):
            with self.activity.watched(watcher), self.directory.watched(request) as beat:
                while True:
                    changed.clear()
                    beat()
                    if self.unhealthy():  # The router leaves it out when it reads this status.
                        self.directory.forget()
                    self.activity.report(watcher, status := self._status())
                    await context.write(status)
                    await asyncio.sleep(NEWS_SECONDS)
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_HEARTBEAT_SECONDS - NEWS_SECONDS):
                            await changed.wait()

    def _status(self) -> wb.WorkerStatus:
        load = self.engine.load()
        return wb.WorkerStatus(
            state=self.state,
            closing=self.closing,
            requests=self.requests,
            running=load.running,
            waiting=load.waiting,
            kv_blocks_used=load.blocks_used,
            engine_silent_seconds=max(load.silent_seconds, self.room.silent_seconds()),
            speeds=self.meter.speeds(time.monotonic()),
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            holders_seconds=self.directory.seconds,
        )
