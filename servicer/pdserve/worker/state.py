"""What all the calls of a prefill or decode worker share: its room, its adapters and its measured speeds."""

import contextlib
import math
from collections.abc import AsyncIterator, Callable, Iterator, Mapping

from msgspec.structs import asdict

from pdserve.contract import validation
from pdserve.contract.load import Load, Work
from pdserve.contract.speeds import Speeds
from pdserve.runtime import clock
from pdserve.worker import kv_path
from pdserve.worker.adapters import Adapters
from pdserve.worker.base import BaseWorker
from pdserve.worker.capacity.account import Account, AccountEntry, Watcher
from pdserve.worker.capacity.lending import Lending
from pdserve.worker.capacity.meter import Meter
from pdserve.worker.capacity.room import Room
from pdserve.worker.config import LEAST_MAX_REQUESTS, WorkerConfig
from pdserve_engine import progress
from pdserve_engine.errors import invalid
from pdserve_engine.handoff import Ledger
from pdserve_engine.protocol import Generator
from pdserve_engine.types import Output
from pdserve_proto.v1 import worker_pb2 as wb

# Lent answers are ended before prompts would find less than this share of the KV cache free.
_KV_FOR_PROMPTS = 0.25


class Worker(BaseWorker):
    engine: Generator

    def __init__(self, config: WorkerConfig, engine: Generator) -> None:
        facts, prefills = engine.facts, config.engine.role == "prefill"
        footprint, max_requests = facts.footprint, config.max_requests or max(LEAST_MAX_REQUESTS, facts.sequences)
        super().__init__(config, engine, facts, max_requests)
        own = wb.WorkerInfo(
            pairing={"dialects": " ".join(facts.dialects)},
            kv_block_size=facts.block_size,
            kv_blocks=facts.blocks,
            kv_tokens=facts.rank_blocks // len(footprint.groups) * facts.block_size,
            kv_shape=asdict(facts.kv_shape),
            attention_windows=facts.attention_windows,
            max_sequences=min(facts.sequences, max_requests),
            kv_block_bytes=footprint.block_bytes,
            kv_groups=map(asdict, footprint.groups),
            in_flight_tokens=footprint.in_flight_tokens,
            dialects=facts.dialects,
            ranks=facts.ranks,
            step_tokens=facts.step_tokens,
            lends=prefills and facts.generates,
            prefills_in_turn=prefills,
            takes_embeddings=prefills and facts.takes_embeddings,
            kv_path=kv_path.survey(on_gpu=facts.pairing.get("device") == "cuda"),
        )
        self.info.MergeFrom(own)
        self.room = Room(engine, self.info, config.engine.handoff_seconds)
        metrics = self.metrics
        metrics.reserved.set_function(lambda: self.room.promised.sequences)
        metrics.kv_blocks_used.set_function(lambda: engine.load().blocks_used)
        metrics.kv_usage.set_function(lambda: engine.load().blocks_used / facts.blocks)
        self.account = Account(max([facts.ranks * self.info.kv_tokens, *(t.size_tokens for t in engine.load().tiers)]))
        self.adapters = Adapters(engine, self._announce)
        self.ledger = Ledger(self.info.worker_id, engine)
        self.meter = Meter(facts.ranks, clock.now())
        self.lending = Lending(metrics.taken_back)
        self.failing_encoders: Callable[[], Mapping[str, str]] = dict
        self._prompt_tokens = self._cached_tokens = 0

    def describe(self) -> wb.WorkerInfo:
        info = wb.WorkerInfo(adapters=self.adapters.current)
        info.MergeFrom(self.info)
        return info

    def drain(self) -> None:
        self.room.draining = True
        super().drain()

    def check_state(self) -> None:
        self.metrics.follow(self.engine.load())
        super().check_state()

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
        self, entry: AccountEntry, tokens: int, new_media: int, begun: bool = False
    ) -> AsyncIterator[Callable[[Output], None]]:
        """Spans the engine's work on a prompt. The block passes on the first output.

        A prompt that was `begun` early has less left to do than its count of tokens says.
        """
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
        timed = not (begun or (entry.hint.chunk_tokens and self.requests > entry.load.choices))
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
        status = super().status(watcher)
        own = wb.WorkerStatus(
            engine_silent_seconds=max(status.engine_silent_seconds, self.room.silent_seconds()),
            speeds=self.meter.speeds(clock.now()),
            fetching=self.meter.fetching,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            failing_encoders=self.failing_encoders(),
        )
        status.MergeFrom(own)
        if watcher.adapter_changes != self.adapters.changes:
            watcher.adapter_changes = self.adapters.changes
            status.adapters.CopyFrom(self.adapters.state())
        return status


def _expected(hint: wb.Hint) -> Work:
    return Work(1, hint.work.tokens, hint.work.media)
