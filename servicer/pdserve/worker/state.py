"""Whether a worker takes work and how much it has, which all of its calls share."""

import contextlib
import math
import secrets
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from importlib import metadata

from msgspec.structs import asdict

from pdserve.contract import validation
from pdserve.contract.load import Load, Work
from pdserve.contract.revision import REVISION
from pdserve.contract.speeds import Speeds
from pdserve.runtime import clock
from pdserve.worker import kv_path
from pdserve.worker.adapters import Adapters
from pdserve.worker.capacity.account import Account, AccountEntry, Watcher
from pdserve.worker.capacity.lending import Lending
from pdserve.worker.capacity.meter import Meter
from pdserve.worker.capacity.room import Room
from pdserve.worker.config import LEAST_MAX_REQUESTS, WorkerConfig
from pdserve.worker.metrics import WorkerMetrics
from pdserve.worker.watchdog import Watchdog
from pdserve_engine import envelope, progress
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_engine.handoff import Ledger
from pdserve_engine.protocol import Generator
from pdserve_engine.types import Output
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb

# Lent answers are ended before prompts would find less than this share of the KV cache free.
_KV_FOR_PROMPTS = 0.25

_REFUSALS = {
    wb.WORKER_STATE_DRAINING: (Kind.DRAINING, "the worker is shutting down"),
    wb.WORKER_STATE_STALLED: (Kind.WORKER_LOST, "the engine does not answer"),
    wb.WORKER_STATE_DEAD: (Kind.WORKER_LOST, "the engine has died"),
}


class Worker:
    def __init__(self, config: WorkerConfig, engine: Generator) -> None:
        facts = engine.facts
        self.engine = engine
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
            ranks=facts.ranks,
            step_tokens=facts.step_tokens,
            lends=config.engine.role == "prefill" and facts.generates,
            prefills_in_turn=config.engine.role == "prefill",
            contract_revision=REVISION,
            kv_path=kv_path.survey(on_gpu=facts.pairing.get("device") == "cuda"),
        )
        self.room = Room(engine, self.info, config.engine.handoff_seconds)
        self.closing = False
        """A drain is over: not even what is under way is taken."""
        self.metrics = metrics = WorkerMetrics()
        metrics.requests.set_function(lambda: self.requests)
        metrics.reserved.set_function(lambda: self.room.promised.sequences)
        metrics.kv_blocks_used.set_function(lambda: engine.load().blocks_used)
        metrics.kv_usage.set_function(lambda: engine.load().blocks_used / facts.blocks)
        self.account = Account(facts.ranks * self.info.kv_tokens)
        self.adapters = Adapters(engine, self._announce)
        self.ledger = Ledger(self.info.worker_id, engine)
        self.meter = Meter(facts.ranks, clock.now())
        self.lending = Lending(metrics.taken_back)
        self.watchdog = Watchdog(config.progress_timeout_seconds)
        self._prompt_tokens = self._cached_tokens = 0
        self._block_hashes: Mapping[str, int] = {}
        self._draining = False
        self._announced = self.state
        self._started_at = clock.now()

    def describe(self) -> wb.WorkerInfo:
        info = wb.WorkerInfo(adapters=self.adapters.current)
        info.MergeFrom(self.info)
        return info

    @property
    def requests(self) -> int:
        """The choices that it has taken and not finished."""
        return self.account.load.choices

    def drain(self) -> None:
        self._draining = self.room.draining = True
        self._announce()

    def close(self) -> None:
        self.closing = True
        self._announce()

    def _announce(self) -> None:
        self._announced = self.state
        for watcher in self.account.watchers:
            watcher.on_news()

    def check_state(self) -> None:
        """An engine that stalls or dies says nothing, so call this often. It also takes over the engine's counts."""
        counted, self._block_hashes = self._block_hashes, self.engine.load().block_hashes
        for outcome, count in self._block_hashes.items():
            self.metrics.block_hashes.labels(outcome).inc(count - counted.get(outcome, 0))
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
        """A draining decode worker still takes what is under way, which may have nowhere else to go."""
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

    def prefill_call(self, request: wb.PrefillRequest) -> contextlib.AbstractContextManager[AccountEntry]:
        resumes, hint = request.HasField("resume"), request.hint
        choices = max(1, len(request.resume.choices) if resumes else validation.choice_count(request.request))
        return self.call(hint, Load(choices, 0, _expected(hint)), resumes)

    @contextlib.contextmanager
    def decode_call(self, request: wb.DecodeRequest) -> Iterator[AccountEntry]:
        resumes, hint, given = request.HasField("continuation"), request.hint, request.continuation.choices
        if self.info.lends and resumes:
            raise invalid("a prefill worker takes only requests with no continuation", "continuation")
        choices = max(1, len(given) or validation.choice_count(request.request))
        load = Load(choices, choices, Work() if given and all(each.handoff for each in given) else _expected(hint))
        with (
            self.call(hint, load, resumes or self.room.has_granted(request.reservation_id)) as entry,
            self.lending.call(hint.token_gap_seconds) if self.info.lends else contextlib.nullcontext(),
        ):
            yield entry

    @contextlib.asynccontextmanager
    async def computing(
        self, entry: AccountEntry, tokens: int, new_media: int
    ) -> AsyncIterator[Callable[[Output], None]]:
        """Spans the engine's work on a prompt. The block passes on the first output."""
        if entry.load.backlog.prompts and not entry.hint.HasField("work"):
            entry.set_backlog(Work(1, tokens, new_media))
        if self.lending and not entry.load.streams:
            await self.lending.make_way(self._hold_up(tokens))
        done: Work | None = None

        def finish(first: Output) -> None:
            nonlocal done
            done = Work(1, max(1, tokens - first.cached_tokens), new_media)
            self._prompt_tokens += tokens
            self._cached_tokens += first.cached_tokens
            entry.has_kv(done.tokens)

        # A prompt in chunks waits for the streams' steps too, so its time says little of a prompt's.
        timed = not (entry.hint.chunk_tokens and self.requests > entry.load.choices)
        self.meter.begin_prompt(clock.now())
        try:
            with progress.following(self.engine_work):
                yield finish
        finally:
            self.meter.end_prompt(done if timed else None, clock.now())

    def engine_work(self) -> float:
        return self.engine.load().work

    def work_ahead_of_streams(self) -> float:
        """The engine's work, but only while a stream may have to wait for it: beside prompts, or if it is preempted."""
        load = self.engine.load()
        return load.work if load.waiting or self.account.load.backlog.prompts or load.silent_seconds > 1 else 0

    def _hold_up(self, tokens: int) -> float:
        """The gap that the backlog would make in a lent stream. Infinite if this prompt needs the stream's blocks."""
        facts = self.engine.facts
        free = 1 - self.engine.load().blocks_used / facts.blocks - facts.footprint.peak(tokens) / facts.rank_blocks
        speeds = Speeds().updated(self.meter.speeds(clock.now()))
        return speeds.hold_up(self.account.load.backlog, facts.step_tokens) if free >= _KV_FOR_PROMPTS else math.inf

    def status(self, watcher: Watcher) -> wb.WorkerStatus:
        load = self.engine.load()
        status = wb.WorkerStatus(
            state=self.state,
            closing=self.closing,
            uptime_seconds=clock.now() - self._started_at,
            running=load.running,
            waiting=load.waiting,
            kv_blocks_used=load.blocks_used,
            engine_silent_seconds=max(load.silent_seconds, self.room.silent_seconds()),
            speeds=self.meter.speeds(clock.now()),
            fetching=self.meter.fetching,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
        )
        self.account.report(watcher, status)
        if watcher.adapter_changes != self.adapters.changes:
            watcher.adapter_changes = self.adapters.changes
            status.adapters.CopyFrom(self.adapters.state())
        return status


def _expected(hint: wb.Hint) -> Work:
    return Work(1, hint.work.tokens, hint.work.media)
