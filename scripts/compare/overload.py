"""More requests than decode can run: the rate that is kept up, urgent first tokens, and pauses in streams."""

import asyncio
import itertools
import random
import statistics
from collections.abc import Sequence

from pdserve.tools.bench.targets.target import BenchRecord
from pdserve.tools.bench.workloads.synthetic import Synthetic
from scripts.compare import goodput
from scripts.compare.serving import Figures
from scripts.compare.stack import Stack

SEQUENCES, LEASE_SECONDS = 4, 9
# The loads that may give the peak: one that just fills decode, and one that always has a request waiting for each slot.
CALLERS = (SEQUENCES, 2 * SEQUENCES)

_PROMPT = Synthetic(input_tokens=256)
_ANSWER_TOKENS = range(32, 97)
_REQUESTS, _TIMES_THE_PEAK, _UNLOADED = 130, 3, 10
_URGENT_APART_SECONDS = 0.5
# Each burst has a workload, the number of its requests that arrive at once, and the tokens of each answer.
_BURSTS = (
    (Synthetic(input_tokens=16, images=1, image_size=(512, 384)), 24, 500),
    (Synthetic(input_tokens=1000), 28, 100),
)


def _payloads(stack: Stack, count: int, priority: int = 0) -> list[bytes]:
    """The answers' lengths differ, or every slot would come free in the same step. Urgent requests ask for the mean
    length, since it is not known how many will be sent."""
    mixed = random.Random(0).sample(_ANSWER_TOKENS, len(_ANSWER_TOKENS))
    lengths = itertools.cycle([round(statistics.mean(mixed))] if priority else mixed)
    bodies = [body | {"max_tokens": next(lengths), "priority": priority} for body in stack.bodies(_PROMPT, 1, count)]
    return list(map(stack.sender.target.encode, bodies))


def _rate(records: Sequence[BenchRecord]) -> float:
    return len(records) / (max(record.ended for record in records) - min(record.sent for record in records))


def _first_token_ms(records: Sequence[BenchRecord]) -> float:
    return 1000 * statistics.median(record.chunks[0] - record.sent for record in records)


async def _closed(stack: Stack, payloads: Sequence[bytes], callers: int) -> list[BenchRecord]:
    stack.require_success(records := await stack.sender.at_concurrency(payloads, callers))
    return records


async def _overloaded(stack: Stack, rate: float) -> tuple[list[BenchRecord], list[BenchRecord]]:
    """Returns the ordinary requests, and the urgent ones that were sent in turn while those queued."""
    spare, urgent = _payloads(stack, _REQUESTS, priority=-1), []
    async with asyncio.TaskGroup() as group:
        flood = group.create_task(stack.sender.at_rate(_payloads(stack, _REQUESTS), rate, random.Random()))
        while spare and not (await asyncio.wait([flood], timeout=_URGENT_APART_SECONDS))[0]:
            urgent += await _closed(stack, [spare.pop()], 1)
    stack.require_success(ordinary := flood.result())
    last_start = max(record.chunks[0] for record in ordinary)
    return ordinary, [record for record in urgent if record.sent < last_start]


async def measure(stack: Stack) -> Figures:
    unloaded = await _closed(stack, _payloads(stack, _UNLOADED), 1)
    rates = {n: _rate(await _closed(stack, _payloads(stack, _REQUESTS), n)) for n in CALLERS}
    peak = max(rates.values())
    ordinary, urgent = await _overloaded(stack, _TIMES_THE_PEAK * peak)
    streams = [*ordinary, *urgent]
    for workload, count, tokens in _BURSTS:
        streams += await _closed(stack, stack.payloads(workload, tokens, count), count)
    return {
        **{f"overload_{n}_callers_per_second": rate for n, rate in rates.items()},
        "overload_per_second": _rate([*ordinary, *urgent]),
        "overload_unloaded_first_token_ms": _first_token_ms(unloaded),
        "overload_urgent_first_token_ms": _first_token_ms(urgent),
        # At the peak, a slot comes free this often.
        "overload_urgent_allowance_ms": 2 * _first_token_ms(unloaded) + 1000 / peak,
        "overload_longest_pause_ms": 1000 * max(map(goodput.longest_gap, streams)),
    }
