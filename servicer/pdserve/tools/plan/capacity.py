"""Tunes a layout, and finds the highest load that it sustains. Layouts are compared by that."""

import dataclasses
import math
import statistics
from collections.abc import Sequence

from msgspec.structs import asdict

from pdserve.contract.load import Work
from pdserve.tools.plan.engine import Machine, Served
from pdserve.tools.plan.simulate import FleetLayout, GoodputLimits, Prediction, predict, serve
from pdserve.tools.plan.workload import Workload

STEP_SIZES = (128, 256, 512, 1024, 2048, 4096, 8192)
_LIKELIEST_SIZE = 512
GOOD_SHARE = 0.9
HEADROOM = 1.15
"""A layout that sustains less than this many times the load stands at a cliff."""

# A try has 30 s of load, but no fewer requests than this, and no more than this for each worker.
_SECONDS, TRY_REQUESTS = 30, 300
# A try always lasts at least as long as this many answers take, one after another.
_ANSWERS = 8
# Work is piling up if the open requests grow by this share of the arrivals.
_GROWTH = 0.03
_FIRST_FACTOR, _LARGEST_FACTOR, _MOST_TRIES, _PRECISION = 1.2, 4, 10, 1.05
# Loads this close are a tie, which goes to the layout that is simplest to run.
_TIE = 0.95
_SIMPLEST_FIRST = ("plain", "split", "auto")


class Rating(Prediction, frozen=True, kw_only=True):
    """A tuned layout's figures under the given load, and the most that it could take."""

    step_tokens: int
    sustained_requests_per_second: float


def _piles_up(answers: Sequence[Served]) -> bool:
    """Whether the open requests keep growing in number. Larger batches can hide that from latencies for long."""
    first, third = answers[0].sent, (answers[-1].sent - answers[0].sent) / 3

    def mean_open(since: float) -> float:
        return sum(max(0, min(each.last_at, since + third) - max(each.sent, since)) for each in answers) / third

    def arrivals(since: float) -> int:
        return max(1, sum(since <= each.sent < since + third for each in answers))

    if not third:
        return False
    middle, last = mean_open(first + third), mean_open(first + 2 * third)
    # If more arrive in the last third by chance, more are open then, even on a layout that keeps up.
    expected = middle * max(1, arrivals(first + 2 * third) / arrivals(first + third))
    return last - expected > _GROWTH * len(answers) / 3 + math.sqrt(middle)


@dataclasses.dataclass(frozen=True)
class _Search:
    """Looks for the highest load that a layout sustains with one step size."""

    workload: Workload
    layout: FleetLayout
    machine: Machine
    limits: GoodputLimits
    routers: int

    def sustains(self, rate: float) -> bool:
        answer = statistics.fmean(each.output_tokens for each in self.workload.requests) * self.machine.speeds.step(1)
        usual = min(_SECONDS * rate, TRY_REQUESTS * (self.layout.prefill + self.layout.decode))
        sample = self.workload.sample(rate, round(max(TRY_REQUESTS, usual, _ANSWERS * answer * rate)))
        may_miss = (1 - GOOD_SHARE) * len(sample.requests)

        def has_failed(answer: Served) -> bool:
            nonlocal may_miss
            may_miss -= not self.limits.met_by(answer)
            return may_miss < 0

        answers = serve(sample, self.layout, self.machine, self.limits.token_gap_ms / 1000, self.routers, has_failed)
        return may_miss >= 0 and not _piles_up(answers)

    def highest(self, rate: float, low: float = 0) -> float:
        """Steps away from `rate` until the outcome changes, and then bisects. It looks only at rates above `low`."""
        high, factor = math.inf, _FIRST_FACTOR
        for _ in range(_MOST_TRIES):
            low, high = (rate, high) if self.sustains(rate) else (low, rate)
            if high <= low * _PRECISION:
                break
            rate = low * factor if high == math.inf else math.sqrt(low * high) or high / factor
            factor = min(factor**2, _LARGEST_FACTOR)
        return low


def _sizes(layout: FleetLayout, machine: Machine, limits: GoodputLimits) -> Sequence[int]:
    """The step sizes worth trying, the likeliest first. A plain server's step holds up its streams, and has to fit."""
    if layout.placement == "split":  # Its decode workers compute no prompts.
        return STEP_SIZES[-1:]
    fitting = [n for n in STEP_SIZES if 1000 * machine.speeds.computing(Work(tokens=n)) <= limits.token_gap_ms]
    sizes = STEP_SIZES if layout.prefill else fitting or STEP_SIZES[:1]
    return sorted(sizes, key=lambda size: abs(math.log2(size / _LIKELIEST_SIZE)))


def _rough_rate(workload: Workload, layout: FleetLayout, machine: Machine) -> float:
    """Where the search starts: most of what the workers could do with full batches and nothing cached."""
    speeds, requests = machine.speeds, workload.requests
    prompt = statistics.fmean(speeds.computing(Work(1, each.prompt_tokens, each.media)) for each in requests)
    token = speeds.step(machine.max_sequences) / machine.max_sequences
    answer = token * statistics.fmean(each.output_tokens for each in requests)
    if layout.placement == "split":
        return 0.8 / max(prompt / layout.prefill, answer / layout.decode)
    return 0.8 * (layout.prefill + layout.decode) / (prompt + answer)


def rate(
    workload: Workload,
    layout: FleetLayout,
    machine: Machine,
    limits: GoodputLimits,
    routers: int = 1,
    tune: bool = True,
) -> Rating:
    """Each step size has to beat the best so far, so most of them take a single try."""
    sizes = _sizes(layout, machine, limits) if tune else [machine.step_tokens]
    machines = [dataclasses.replace(machine, step_tokens=size) for size in sizes]
    highest, tuned = 0.0, machines[0]
    for each in machines:
        first = highest * _PRECISION or _rough_rate(workload, layout, machine)
        if (found := _Search(workload, layout, each, limits, routers).highest(first, highest)) > highest:
            highest, tuned = found, each
    figures = asdict(predict(workload, layout, tuned, limits, routers))
    return Rating(**figures, step_tokens=tuned.step_tokens, sustained_requests_per_second=highest)


def best(ratings: Sequence[Rating]) -> Rating:
    """The layout that sustains the highest load. A tie goes to the simplest, and then to the fastest."""
    most = max(each.sustained_requests_per_second for each in ratings)
    near = [each for each in ratings if each.sustained_requests_per_second >= most * _TIE]
    return min(near, key=lambda each: (_SIMPLEST_FIRST.index(each.placement), each.request_ms.mean))


def recommend(ratings: Sequence[Rating], load: float | None) -> Rating | None:
    """The best layout that has `HEADROOM` over the load. `load` is None if callers wait for their answers."""
    safe = [each for each in ratings if each.sustained_requests_per_second > HEADROOM * (load or 0)]
    return best(safe) if safe else None
