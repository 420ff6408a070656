"""Serves a workload with one layout of workers, and sums up how it went."""

import asyncio
import contextlib
import random
import statistics
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct
from opentelemetry.trace import INVALID_SPAN

from pdserve.router.config import RouterConfig
from pdserve.router.router import Router
from pdserve.router.scheduling.token_estimate import PromptSummary
from pdserve.runtime import clock
from pdserve.tools.bench import figures
from pdserve.tools.bench.results import Spread
from pdserve.tools.plan import clock as virtual_clock
from pdserve.tools.plan.engine import Machine, Served
from pdserve.tools.plan.worker import Shared, SimulatedWorker
from pdserve.tools.plan.workload import PlannedRequest, Workload
from pdserve_engine.config import Role
from pdserve_engine.errors import Kind, ServeError
from pdserve_engine.process.tasks import Background, together
from pdserve_proto.v1 import inference_pb2 as pb

# The routers have joined their workers by this time, when the first request is sent.
_JOIN_SECONDS = 0.1


class FleetLayout(Struct, frozen=True):
    """How many workers have each role. Plain servers count as `decode`."""

    prefill: int
    decode: int
    placement: Literal["split", "auto", "plain"]
    encoders: int = 0

    def __str__(self) -> str:
        encoders = f"{self.encoders}E+" * bool(self.encoders)
        return f"{encoders}{self.prefill}P+{self.decode}D {self.placement}" if self.prefill else f"{self.decode} plain"


class GoodputLimits(Struct, frozen=True):
    """What a request has to keep to, to count as goodput."""

    first_token_ms: float
    token_gap_ms: float

    def met_by(self, answer: Served) -> bool:
        first_token = answer.first_at - answer.sent
        return 1000 * first_token <= self.first_token_ms and 1000 * answer.longest_gap <= self.token_gap_ms


class Prediction(FleetLayout, frozen=True, kw_only=True):
    """One layout's figures."""

    requests_per_second: float
    good_requests_per_second: float
    first_token_ms: Spread
    longest_gap_ms: Spread
    request_ms: Spread
    cached_share: float
    placements: dict[str, int]


def serve(
    workload: Workload,
    layout: FleetLayout,
    machine: Machine,
    gap: float,
    routers: int = 1,
    is_enough: Callable[[Served], bool] = lambda _: False,
) -> list[Served]:
    """Returns the answers in the requests' order. Each request goes to any router, as from a load balancer.

    `is_enough` is given each answer that ends, and may end the run. The open answers are then left as they are.
    """
    random.seed(0)
    return virtual_clock.run(_serve(workload, layout, machine, gap, routers, is_enough))


class _Enough(Exception):
    pass


async def _serve(
    workload: Workload,
    layout: FleetLayout,
    machine: Machine,
    gap: float,
    routers: int,
    is_enough: Callable[[Served], bool],
) -> list[Served]:
    answers: list[Served] = []
    roles: list[Role] = ["prefill"] * layout.prefill
    roles += ["decode"] * layout.decode
    shared = Shared(machine, layout.encoders)
    workers = {f"127.0.0.1:{n}": SimulatedWorker(role, machine, answers, shared) for n, role in enumerate(roles, 1)}
    config = RouterConfig(
        prefill=[*workers][: layout.prefill],
        decode=[*workers][layout.prefill :],
        decode_fallback=not layout.prefill,
        placement="auto" if layout.placement == "auto" else "split",
        token_gap_ms=1000 * gap,
        max_queued=sys.maxsize,
        warm_up=False,
    )
    open_channel: Callable[..., Any] = lambda address, *_: workers[address].channel()  # noqa: E731
    fronts = [Router(config, open_channel) for _ in range(routers)]

    async def ask(request: PlannedRequest) -> None:
        answers.append(answer := Served(request, clock.now()))
        await _ask(random.choice(fronts), len(answers) - 1, answer)
        if is_enough(answer):
            raise _Enough

    async def ask_in_turn() -> None:
        for request in waiting:
            await ask(request)

    async with contextlib.AsyncExitStack() as stack:
        tasks = await stack.enter_async_context(Background())
        for each in workers.values():
            tasks.spawn(each.worker.room.run())
        for front in fronts:
            front.pool.start()
            stack.push_async_callback(front.pool.close)
        await asyncio.sleep(_JOIN_SECONDS)
        waiting = iter(workload.requests)
        try:
            await together([ask_in_turn() for _ in range(workload.callers)])
            async with asyncio.TaskGroup() as arrivals:
                for time, request in zip(workload.times, waiting, strict=False):
                    await asyncio.sleep(_JOIN_SECONDS + time - clock.now())
                    arrivals.create_task(ask(request))
        except* _Enough:
            pass
    return answers


async def _ask(router: Router, number: int, answer: Served) -> None:
    """Sends one request, and again if it times out in the queue. Its times count from the first sending."""
    planned = answer.request
    request = pb.GenerateRequest(request_id=str(number), text="?", prompt_cache_key=planned.key.hex())
    summary = PromptSummary(planned.prompt_tokens, 0, planned.media, keyed=bool(planned.key), hashes=planned.hashes)
    while not answer.placement:
        try:
            async with router.generate([request], {}, True, INVALID_SPAN, summaries=[summary]) as reply:
                while await reply.take():
                    answer.first_at = min(answer.first_at, clock.now())
            (state,) = reply.answers
            answer.last_at, answer.placement = clock.now(), state.legs[0].placement
            answer.cached_tokens = state.usage.cached_tokens
        except ServeError as error:
            if error.kind is not Kind.OVERLOADED:
                raise


def predict(
    workload: Workload, layout: FleetLayout, machine: Machine, limits: GoodputLimits, routers: int = 1
) -> Prediction:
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
        layout.encoders,
        requests_per_second=rate,
        good_requests_per_second=rate * statistics.fmean(map(limits.met_by, answers)),
        first_token_ms=first_token,
        longest_gap_ms=longest_gap,
        request_ms=request,
        cached_share=sum(a.cached_tokens for a in answers) / sum(a.request.prompt_tokens for a in answers),
        placements=dict(Counter(answer.placement for answer in answers)),
    )
