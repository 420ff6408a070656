"""Goodput of streams and pictures that arrive side by side, whether or not the stack keeps up."""

import contextlib
import itertools
import math
import random
import statistics
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

from pdserve.tools.bench import figures
from pdserve.tools.bench.targets.target import BenchRecord
from pdserve.tools.bench.workloads.synthetic import Synthetic
from scripts.compare import commands, shares
from scripts.compare.config import AUTO, PAIR
from scripts.compare.mixes import PICTURES
from scripts.compare.serving import Figures, timed
from scripts.compare.stack import Stack, running

ARRIVING_PICTURES = 20

_STREAM, _STREAM_TOKENS = Synthetic(input_tokens=32), 200
_UNLOADED_PICTURES = 5
# Rates and limits are multiples of unloaded times, so they follow the model and the machine.
_OPEN_STREAMS, _PICTURES_SHARE_OF_A_SERVER = 4, 0.5
_FIRST_TOKEN_SLOWDOWN, _GAP_SLOWDOWN = 5, 25


@dataclass(frozen=True)
class Terms:
    """The load and the limits, which are the same for every stack and every round of a run."""

    seconds: float
    streams: int
    first_token_ms: float
    gap_ms: int

    @classmethod
    def of(cls, picture_ms: float, per_token_ms: float) -> "Terms":
        seconds = ARRIVING_PICTURES * picture_ms / 1000 / _PICTURES_SHARE_OF_A_SERVER
        streams = math.ceil(_OPEN_STREAMS * seconds / (_STREAM_TOKENS * per_token_ms / 1000))
        return cls(seconds, streams, _FIRST_TOKEN_SLOWDOWN * picture_ms, math.ceil(_GAP_SLOWDOWN * per_token_ms))

    def starts_in_time(self, record: BenchRecord) -> bool:
        return 1000 * ((record.chunks or [record.ended])[0] - record.sent) <= self.first_token_ms

    def met_by(self, record: BenchRecord) -> bool:
        return self.starts_in_time(record) and 1000 * _longest_gap(record) <= self.gap_ms


def _longest_gap(record: BenchRecord) -> float:
    return max((after - before for before, after in itertools.pairwise(record.chunks)), default=0)


async def _unloaded(stack: Stack) -> Terms:
    """Sets the terms from the stack's unloaded times. Of a pair of plain servers, only one is timed."""
    recipe = (
        replace(stack.recipe, engines=stack.recipe.engines[:1], router=None) if stack.name == PAIR else stack.recipe
    )
    async with running(recipe, stack.logs, stack.start_seconds, beside=stack) as one:
        pictures = await one.sender.at_concurrency(one.payloads(PICTURES.prompt, 2, _UNLOADED_PICTURES), 1)
        streams = await one.sender.at_concurrency(one.payloads(_STREAM, _STREAM_TOKENS, _OPEN_STREAMS), _OPEN_STREAMS)
    picture = timed(stack.summed_up(pictures, 2).first_token_ms)
    return Terms.of(picture.p50, timed(stack.summed_up(streams, _STREAM_TOKENS).per_token_ms).p50)


@contextlib.asynccontextmanager
async def _told(stack: Stack, gap_ms: int) -> AsyncIterator[Stack]:
    """Yields the stack to measure. For `auto`, that is its workers behind a new router that knows the gap limit."""
    if stack.name != AUTO:
        yield stack
        return
    async with running(commands.auto(stack.recipe, gap_ms), stack.logs, stack.start_seconds, beside=stack) as told:
        # The new router is warmed up with both kinds of request, as the other stacks' routers have been.
        for prompt in (PICTURES.prompt, _STREAM):
            told.summed_up(await told.sender.at_concurrency(told.payloads(prompt, 8, 2), 1), 8)
        yield told


class Goodput:
    """Measures each stack's goodput. The first stack that is measured sets the terms for all."""

    def __init__(self) -> None:
        self._terms: Terms | None = None
        self._rounds: Counter[str] = Counter()

    async def __call__(self, stack: Stack) -> Figures:
        terms = self._terms = self._terms or await _unloaded(stack)
        self._rounds[stack.name] += 1
        # A fixed number of arrivals at uniform times is a Poisson process. In a round, all stacks get the same times.
        rng = random.Random(self._rounds[stack.name])
        payloads = stack.payloads(PICTURES.prompt, PICTURES.output_tokens, ARRIVING_PICTURES)
        payloads += stack.payloads(_STREAM, _STREAM_TOKENS, terms.streams)
        rng.shuffle(payloads)
        times = sorted(rng.uniform(0, terms.seconds) for _ in payloads)
        async with _told(stack, terms.gap_ms) as told, shares.noted(told, "goodput") as placed:
            records = await told.sender.at_times(payloads, times)
        stack.summed_up(
            [record for record in records if record.output_tokens != _STREAM_TOKENS], PICTURES.output_tokens
        )
        stack.require_success(records)
        return {
            "goodput_per_second": sum(map(terms.met_by, records)) / terms.seconds,
            "goodput_without_gap_limit_per_second": sum(map(terms.starts_in_time, records)) / terms.seconds,
            "goodput_offered_per_second": len(records) / terms.seconds,
            "goodput_first_token_limit_ms": terms.first_token_ms,
            "goodput_gap_limit_ms": terms.gap_ms,
            "goodput_first_token_p90_ms": timed(figures.spread(map(figures.first_token, records))).p90,
            "goodput_longest_gap_ms": 1000 * statistics.median(map(_longest_gap, records)),
            **placed,
        }
