"""Serves a workload with one layout of workers, and sums up how it went."""

import functools
import random
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from pdserve.tools.bench import figures
from pdserve.tools.bench.results import Spread
from pdserve.tools.plan.clock import Clock
from pdserve.tools.plan.engine import Machine, Served
from pdserve.tools.plan.router import Router
from pdserve.tools.plan.worker import Worker
from pdserve.tools.plan.workload import Request, Workload
from pdserve_proto.v1 import inference_pb2 as pb

# Predictions this close are a tie, which goes to the layout that is simplest to run.
_TIE = 0.98
_SIMPLEST_FIRST = ("plain", "split", "auto")


class Layout(Struct, frozen=True):
    """How many workers have each role. Plain servers count as `decode`."""

    prefill: int
    decode: int
    placement: Literal["split", "auto", "plain"]

    def __str__(self) -> str:
        return f"{self.prefill}P+{self.decode}D {self.placement}" if self.prefill else f"{self.decode} plain"


class Limits(Struct, frozen=True):
    """What a request has to keep to, to count as goodput."""

    first_token_ms: float
    token_gap_ms: float

    def met_by(self, answer: Served) -> bool:
        first_token = answer.first_at - answer.sent
        return 1000 * first_token <= self.first_token_ms and 1000 * answer.longest_gap <= self.token_gap_ms


class Prediction(Layout, frozen=True):
    """One layout's figures."""

    requests_per_second: float
    good_requests_per_second: float
    first_token_ms: Spread
    longest_gap_ms: Spread
    request_ms: Spread
    cached_share: float
    placements: dict[str, int]


def serve(workload: Workload, layout: Layout, machine: Machine, gap: float, routers: int = 1) -> list[Served]:
    """In the order in which they were sent. Each goes to any router, as from a load balancer."""
    clock, rng, waiting = Clock(), random.Random(0), iter(workload.requests)
    answers: list[Served] = []

    def send(request: Request | None) -> None:
        if request:
            answers.append(Served(request, clock.now))
            rng.choice(fronts).submit(answers[-1])

    def on_end(_: Served) -> None:
        if workload.callers:
            send(next(waiting, None))

    workers = [Worker(f"prefill-{n}", pb.ROLE_PREFILL, clock, machine) for n in range(layout.prefill)]
    workers += [Worker(f"decode-{n}", pb.ROLE_DECODE, clock, machine) for n in range(layout.decode)]
    fronts = [Router(clock, workers, gap if layout.placement == "auto" else None, on_end, rng) for _ in range(routers)]
    for time, request in zip(workload.times or [0] * workload.callers, waiting, strict=False):
        clock.after(time, functools.partial(send, request))
    clock.run()
    return answers


def predict(workload: Workload, layout: Layout, machine: Machine, limits: Limits, routers: int = 1) -> Prediction:
    answers = serve(workload, layout, machine, limits.token_gap_ms / 1000, routers)
    if callers := workload.callers:
        # The first requests meet an empty fleet, and the last an emptying one. The rest give a rate by Little's law.
        answers = answers[callers:-callers]
        rate = callers / statistics.fmean(answer.last_at - answer.sent for answer in answers)
    else:
        rate = len(answers) / (max(answer.last_at for answer in answers) - answers[0].sent)
    first_token = figures.spread(answer.first_at - answer.sent for answer in answers)
    longest_gap = figures.spread(answer.longest_gap for answer in answers)
    request = figures.spread(answer.last_at - answer.sent for answer in answers)
    assert first_token and longest_gap and request
    return Prediction(
        layout.prefill,
        layout.decode,
        layout.placement,
        requests_per_second=rate,
        good_requests_per_second=rate * statistics.fmean(map(limits.met_by, answers)),
        first_token_ms=first_token,
        longest_gap_ms=longest_gap,
        request_ms=request,
        cached_share=sum(a.cached_tokens for a in answers) / sum(a.request.prompt_tokens for a in answers),
        placements=dict(Counter(answer.placement for answer in answers)),
    )


def recommend(predictions: Sequence[Prediction]) -> Prediction:
    """The most goodput, or where there is none the most throughput. Then the simplest, and then the fastest."""
    near = predictions
    for figure in ("good_requests_per_second", "requests_per_second"):
        best = max(getattr(each, figure) for each in near)
        near = [each for each in near if getattr(each, figure) >= best * _TIE]
    return min(near, key=lambda each: (_SIMPLEST_FIRST.index(each.placement), each.request_ms.mean))
