"""Goodput of long prompts and streams that arrive side by side, whether or not the stack keeps up."""

import itertools
import random
import statistics
from collections.abc import Sequence

from pdserve.tools.bench import figures
from pdserve.tools.bench.targets.target import BenchRecord
from pdserve.tools.bench.workloads.synthetic import Synthetic
from scripts.compare import shares
from scripts.compare.serving import Figures, timed
from scripts.compare.stack import Failed, Stack
from scripts.paced import pace

# The prompts take three quarters of four GPUs' time and the streams little, so three of our workers are prefill.
WORKERS = 4
SECONDS, EACH_PER_SECOND = 8, 12
FIRST_TOKEN_MS, GAPS_MS = 1000, (25, 50)
# One try is too noisy to choose a chunk size by, so this many of the best run in every round.
FINALISTS = 2
# The prompt and the answer's tokens of a long prompt, and of a stream.
KINDS = ((Synthetic(input_tokens=8000), 32), (Synthetic(input_tokens=400), 200))


def longest_gap(record: BenchRecord, skipped: int = 0) -> float:
    return max((after - before for before, after in itertools.pairwise(record.chunks[skipped:])), default=0)


def good_per_second(records: Sequence[BenchRecord], gap_ms: float, skipped: int = 0) -> float:
    """With one chunk `skipped`, the answer counts as starting at its second. A hand-off then delays the start."""
    started = (record for record in records if 1000 * (record.chunks[skipped] - record.sent) <= FIRST_TOKEN_MS)
    return sum(1000 * longest_gap(record, skipped) <= gap_ms for record in started) / SECONDS


def engine() -> Figures:
    """Every request that is offered, and the times of a request that has a GPU to itself."""
    longest = KINDS[0][0].input_tokens
    alone = {
        "per_second": len(KINDS) * EACH_PER_SECOND,
        "first_token_p90_ms": 1000 * pace.step_seconds([(0, longest)]),
        "longest_gap_ms": 1000 * pace.step_seconds([(longest, 1)]),
    }
    return {f"goodput_{gap}_{name}": value for gap in GAPS_MS for name, value in alone.items()}


async def measure(gaps_ms: Sequence[int], seed: int, stack: Stack) -> Figures:
    """Judges one load by each of these limits on the gap. With one seed, all stacks get the same arrivals."""
    rng, count = random.Random(seed), round(SECONDS * EACH_PER_SECOND)
    payloads = [payload for prompt, tokens in KINDS for payload in stack.payloads(prompt, tokens, count)]
    rng.shuffle(payloads)
    # A fixed number of arrivals at uniform times is a Poisson process.
    times = sorted(rng.uniform(0, SECONDS) for _ in payloads)
    async with shares.noted(stack, f"goodput_{gaps_ms[0]}") as found:
        records = await stack.sender.at_times(payloads, times)
    stack.require_success(records)
    if sum(record.output_tokens for record in records) != count * sum(tokens for _, tokens in KINDS):
        raise Failed(f"{stack.name} did not give as many tokens as were asked for")
    for gap in gaps_ms:
        found |= {
            f"goodput_{gap}_per_second": good_per_second(records, gap),
            f"goodput_{gap}_from_second_token": good_per_second(records, gap, skipped=1),
            f"goodput_{gap}_first_token_p90_ms": timed(figures.spread(map(figures.first_token, records))).p90,
            f"goodput_{gap}_longest_gap_ms": 1000 * statistics.median(map(longest_gap, records)),
        }
    return found
