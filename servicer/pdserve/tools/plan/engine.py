"""A model of one engine: prompts in turn, a step for all streams at once, and a prefix cache."""

import asyncio
import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from pdserve.contract.load import Work
from pdserve.contract.speeds import Speeds
from pdserve.runtime import clock
from pdserve.tools.plan.caches import Cache, Tier
from pdserve.tools.plan.workload import PlannedRequest
from pdserve.worker.capacity.rank import Seat
from pdserve_engine.errors import Kind, ServeError
from pdserve_engine.footprint import Footprint, KvGroup
from pdserve_engine.protocol import Health
from pdserve_engine.types import EngineLoad, Facts, TierLoad

# The next step starts this much later, so that the calls which the last one has woken are in time for it.
_SETTLE_SECONDS = 1e-7
# Counting the streams' blocks takes long, so a count is used for this long.
_COUNT_SECONDS = 0.05
_FULL_ATTENTION = Footprint((KvGroup(16),))


@dataclass(frozen=True)
class Machine:
    """What every worker of a simulation is like."""

    speeds: Speeds
    kv_tokens: int = 1_000_000
    max_sequences: int = 256
    step_tokens: int = 8192
    """The most prompt tokens in one step, or 0 if prompts are computed whole."""
    block_size: int = 16
    footprint: Footprint = _FULL_ATTENTION
    tiers: tuple[Tier, ...] = ()
    """The tiers behind the worker's own cache, the fastest first."""

    @property
    def blocks(self) -> int:
        """The cache's size in blocks. Each of the `kv_tokens` is kept by every group of layers."""
        return self.kv_tokens // self.block_size * len(self.footprint.groups)


@dataclass(eq=False)
class Served:
    """A request's progress, over all of its attempts."""

    request: PlannedRequest
    sent: float
    tokens: int = 0
    first_at: float = math.inf
    """When the caller got its first token, which the router may have held back."""
    last_at: float = 0
    longest_gap: float = 0
    cached_tokens: int = 0
    placement: str = ""

    @property
    def length(self) -> int:
        return self.request.prompt_tokens + self.tokens

    @property
    def left(self) -> int:
        return self.request.output_tokens - self.tokens

    def add(self, tokens: int, now: float, pace: float = 0) -> None:
        """Adds tokens to the answer. The last comes now, and the others `pace` apart before it."""
        start = now - (tokens - 1) * pace
        self.longest_gap = max(self.longest_gap, start - max(self.last_at, self.first_at), pace * (tokens > 1))
        self.tokens += tokens
        self.last_at = now


@dataclass(eq=False)
class _Job:
    answer: Served
    left: int | None = None
    """The steps that a stream has left, or the tokens that a prompt has left once it has started."""
    seat: Seat | None = None
    chunk_tokens: int = 0
    media: int = 0
    """The items that the engine has to encode."""
    cached: int = 0
    blocks: int = 0
    done: asyncio.Future[None] = field(default_factory=asyncio.Future)


class ModelEngine:
    """Steps that only add tokens are taken many at a time, until a stream ends or something arrives."""

    def __init__(self, machine: Machine, shared: Mapping[Tier, Cache]) -> None:
        self.facts = Facts(
            model_names=["model"],
            max_model_len=2**31,
            vocab_size=1,
            pairing={},
            block_size=machine.block_size,
            blocks=machine.blocks,
            footprint=machine.footprint,
            sequences=machine.max_sequences,
            step_tokens=machine.step_tokens,
        )
        self._machine = machine
        self._cache = Cache(machine.kv_tokens)
        self._tiers = {tier: shared.get(tier) or Cache(tier.tokens) for tier in machine.tiers}
        self._reported = [
            TierLoad(tier.name, tier.name * tier.shared, size_tokens=tier.tokens, token_seconds=tier.token_seconds)
            for tier in machine.tiers
        ]
        self._loading = asyncio.Lock()
        self._prompts: deque[_Job] = deque()
        self._streams: dict[_Job, None] = {}
        self._dropped: dict[Served, int] = {}
        """The tokens that each stream which ended early has left in the cache."""
        self._stepping: dict[_Job, None] = {}
        self._finishing: list[_Job] = []
        self._timer: asyncio.TimerHandle | None = None
        self._since = self._pace = self._counted_at = 0.0
        self._steps = self._blocks = 0

    def health(self) -> Health:
        return "ok"

    def load(self) -> EngineLoad:
        if clock.now() - self._counted_at > _COUNT_SECONDS:
            self._counted_at, steps = clock.now(), self._steps_so_far()
            for job in self._streams:
                self._count(job, steps * (job in self._stepping))
            if self._blocks > self._machine.blocks and not (newest := next(reversed(self._streams))).done.done():
                newest.done.set_exception(ServeError(Kind.PREEMPTED, "the KV cache had no room for the request"))
        return EngineLoad(len(self._streams), 0, self._blocks, tiers=self._reported)

    def _count(self, job: _Job, more: int = 0) -> None:
        assert job.seat
        job.seat.generated = job.seat.most_tokens - job.answer.left + more
        before, job.blocks = job.blocks, job.seat.blocks
        self._blocks += job.blocks - before

    async def compute(self, answer: Served, chunk_tokens: int, media: int) -> int:
        """Returns the tokens that were cached, once the prompt has given its token."""
        loaded = await self._load(answer.request) if self._tiers else 0
        self._prompts.append(job := _Job(answer, chunk_tokens=chunk_tokens, media=media, cached=loaded))
        self._wake()
        await job.done
        return job.cached

    async def _load(self, request: PlannedRequest) -> int:
        """Loads a prompt's KV, one prompt at a time and beside the steps. Each tier gives what faster ones lack."""
        reach, seconds = self._cache.has(request), 0.0
        for tier, cache in self._tiers.items():
            more = max(0, cache.has(request) - reach)
            reach, seconds = reach + more, seconds + more * tier.token_seconds
        if not seconds:
            return 0
        async with self._loading:
            await asyncio.sleep(seconds)
        return reach

    async def generate(self, answer: Served, seat: Seat, steps: int) -> None:
        """Runs a stream for `steps`. If it is cancelled or preempted, the answer keeps the tokens that it has."""
        self._streams[job := _Job(answer, steps, seat)] = None
        self._count(job)
        self._wake()
        try:
            await job.done
        finally:
            if job in self._stepping and (steps := self._steps_so_far()):
                answer.add(steps, self._since + steps * self._pace, self._pace)
            if job.left:
                self._dropped[answer] = answer.length
            self._count(job)
            self._blocks -= job.blocks
            self._stepping.pop(job, None)
            del self._streams[job]

    def remember(self, request: PlannedRequest) -> int:
        """Caches a prompt, and returns how much of it the engine's own cache had already."""
        had = self._cache.has(request)
        for cache in (self._cache, *self._tiers.values()):
            cache.add(request)
        return had

    def _steps_so_far(self) -> int:
        return min(self._steps - 1, int((clock.now() - self._since) / self._pace)) if self._steps else 0

    def _wake(self) -> None:
        if not self._timer:
            self._start_soon()
        elif (steps := self._steps_so_far() + 1) < self._steps:
            self._timer.cancel()
            self._stop_after(steps)

    def _start_soon(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_SETTLE_SECONDS, self._start)

    def _start(self) -> None:
        speeds, streams = self._machine.speeds, len(self._streams)
        self._timer, self._since, self._stepping = None, clock.now(), dict(self._streams)
        if self._prompts:
            seconds = speeds.computing(self._take_prompts()) + streams * speeds.step_sequence_seconds
            self._pace = max(seconds, speeds.step(streams))
            self._stop_after(1)
        elif streams:
            self._pace = speeds.step(streams)
            self._stop_after(min(job.left or 0 for job in self._stepping))

    def _take_prompts(self) -> Work:
        """Takes as much of the waiting prompts as one step computes."""
        most, work = self._machine.step_tokens, Work()
        if self._streams:
            most = max(job.chunk_tokens for job in self._prompts) or most
        while self._prompts and (work.tokens < most or not work.tokens):
            job = self._prompts[0]
            if job.left is None:
                job.cached = max(job.cached, self.remember(job.answer.request), self._dropped.pop(job.answer, 1) - 1)
                job.left = job.answer.length - job.cached
                work += Work(media=job.media)
            tokens = min(job.left, most - work.tokens) if most else job.left
            job.left -= tokens
            work += Work(prompts=not job.left, tokens=tokens)
            if not job.left:
                self._finishing.append(self._prompts.popleft())
        return work

    def _stop_after(self, steps: int) -> None:
        self._steps = steps
        self._timer = asyncio.get_running_loop().call_at(self._since + steps * self._pace, self._stop)

    def _stop(self) -> None:
        now = clock.now()
        for job in (*self._stepping, *self._finishing):
            if not job.done.done():
                steps = self._steps if job.seat else 1
                job.answer.add(steps, now, self._pace)
                job.left = max(0, (job.left or 0) - steps)
                if not job.left:
                    job.done.set_result(None)
        self._stepping, self._finishing, self._steps = {}, [], 0
        self._start_soon()
