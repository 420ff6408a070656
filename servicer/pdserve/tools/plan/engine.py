"""A model of one engine: prompts in turn, a step for all streams at once, and a prefix cache."""

import functools
import math
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass

from pdserve.contract.speeds import Speeds, Work
from pdserve.tools.bench.workloads.trace import BLOCK_TOKENS
from pdserve.tools.plan.clock import Clock
from pdserve.tools.plan.workload import Request
from pdserve_engine.footprint import Footprint, KvGroup

_FULL_ATTENTION = Footprint((KvGroup(16),))


@dataclass(frozen=True)
class Machine:
    """What every worker of a simulation is like."""

    speeds: Speeds
    kv_tokens: int = 1_000_000
    max_sequences: int = 256
    step_tokens: int = 8192
    """0: whole prompts."""
    block_size: int = 16
    footprint: Footprint = _FULL_ATTENTION

    @property
    def blocks(self) -> int:
        """`kv_tokens` counts tokens that every group of layers keeps."""
        return self.kv_tokens // self.block_size * len(self.footprint.groups)


@dataclass(eq=False)
class Served:
    """A request's progress, over all of its attempts."""

    request: Request
    sent: float
    tokens: int = 0
    first_at: float = math.nan
    last_at: float = math.nan
    longest_gap: float = 0
    cached_tokens: int = 0
    declines: int = 0
    placement: str = ""

    @property
    def length(self) -> int:
        return self.request.prompt_tokens + self.tokens

    @property
    def left(self) -> int:
        return self.request.output_tokens - self.tokens

    def add(self, tokens: int, now: float, pace: float = 0) -> None:
        """The last of them comes now, and the others `pace` apart before it."""
        start = now - (tokens - 1) * pace
        if self.tokens:
            self.longest_gap = max(self.longest_gap, start - self.last_at, pace)
        else:
            self.first_at = start
        self.tokens += tokens
        self.last_at = now


@dataclass
class _Prompt:
    answer: Served
    on_done: Callable[[int], None]
    cached: int = 0
    left: int | None = None
    """None until it has started."""


class Engine:
    """Steps that only add tokens are taken many at a time, until a stream ends or something arrives."""

    def __init__(self, clock: Clock, machine: Machine) -> None:
        self._clock = clock
        self._machine = machine
        self._cache: OrderedDict[int, None] = OrderedDict()
        self._prompts: deque[_Prompt] = deque()
        self._streams: dict[Served, Callable[[], None]] = {}
        self._dropped: dict[Served, int] = {}
        """The tokens that each left in the cache, its answer's among them."""
        self._stepping: list[Served] = []
        self._finishing: list[_Prompt] = []
        self._since = self._pace = 0.0
        self._steps = self._run = 0

    def compute(self, answer: Served, on_done: Callable[[int], None]) -> None:
        """Calls back with the tokens that were cached, once the prompt has given its token."""
        self._prompts.append(_Prompt(answer, on_done))
        self._wake()

    def generate(self, answer: Served, on_end: Callable[[], None]) -> None:
        self._streams[answer] = on_end
        self._wake()

    def drop(self, answer: Served) -> None:
        """Ends a stream early, with the tokens that it has been given."""
        del self._streams[answer]
        self._dropped[answer] = answer.length
        if answer in self._stepping:
            self._stepping.remove(answer)
            if steps := min(self._steps - 1, int((self._clock.now - self._since) / self._pace)):
                answer.add(steps, self._since + steps * self._pace, self._pace)

    def remember(self, request: Request) -> int:
        """Caches a prompt, and returns how much of it was cached already. As in vLLM, its end is evicted first."""
        cache = self._cache
        hits = next((place for place, block in enumerate(request.blocks) if block not in cache), len(request.blocks))
        for block in reversed(request.blocks):
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) * BLOCK_TOKENS > self._machine.kv_tokens:
            cache.popitem(last=False)
        return min(hits * BLOCK_TOKENS, request.prompt_tokens - 1)

    def _wake(self) -> None:
        if not self._steps:
            self._start()
        elif (steps := int((self._clock.now - self._since) / self._pace) + 1) < self._steps:
            self._stop_after(steps)

    def _start(self) -> None:
        speeds, streams = self._machine.speeds, len(self._streams)
        self._since, self._stepping = self._clock.now, list(self._streams)
        if self._prompts:
            seconds = speeds.computing(self._take_prompts()) + streams * speeds.step_sequence_seconds
            self._pace = max(seconds, speeds.step(streams))
            self._stop_after(1)
        elif streams:
            self._pace = speeds.step(streams)
            self._stop_after(min(answer.left for answer in self._stepping))

    def _take_prompts(self) -> Work:
        """As much as one step computes."""
        most, work = self._machine.step_tokens, Work()
        while self._prompts and (work.tokens < most or not work.tokens):
            prompt = self._prompts[0]
            if prompt.left is None:
                prompt.cached = max(self.remember(prompt.answer.request), self._dropped.pop(prompt.answer, 1) - 1)
                prompt.left = prompt.answer.length - prompt.cached
                work += Work(media=0 if prompt.answer.tokens else prompt.answer.request.media)
            tokens = min(prompt.left, most - work.tokens) if most else prompt.left
            prompt.left -= tokens
            work += Work(prompts=not prompt.left, tokens=tokens)
            if not prompt.left:
                self._finishing.append(self._prompts.popleft())
        return work

    def _stop_after(self, steps: int) -> None:
        self._steps, self._run = steps, self._run + 1
        seconds = self._since + steps * self._pace - self._clock.now
        self._clock.after(seconds, functools.partial(self._stop, self._run))

    def _stop(self, run: int) -> None:
        if run != self._run:
            return
        now, stepped, finished = self._clock.now, self._stepping, self._finishing
        self._stepping, self._finishing = [], []
        for answer in stepped:
            answer.add(self._steps, now, self._pace)
        ended = [self._streams.pop(answer) for answer in stepped if not answer.left]
        self._steps = 1  # What the callbacks bring waits for the next start.
        for on_end in ended:
            on_end()
        for prompt in finished:
            prompt.answer.add(1, now)
            prompt.on_done(prompt.cached)
        self._steps = 0
        self._start()
