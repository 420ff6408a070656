"""Scheduling at a scale that no test machine has, in the simulator of `pdserve plan`."""

import dataclasses
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pdserve.contract import affinity
from pdserve.contract.speeds import Speeds
from pdserve.router.scheduling.admission import Admission
from pdserve.tools.bench.workloads import trace
from pdserve.tools.bench.workloads.trace import BLOCK_TOKENS, Entry
from pdserve.tools.plan.engine import Machine
from pdserve.tools.plan.simulate import FleetLayout, GoodputLimits, predict, serve
from pdserve.tools.plan.workload import PlannedRequest, Workload
from scripts.compare.serving import Figures

WORKERS, ROUTERS = 256, 4

_PREFILLS, _LOAD, _KV_TOKENS = 8, 0.8, 2_000_000
_LIMITS = GoodputLimits(2000, 250)


def _by_opening(request: PlannedRequest, entry: Entry) -> PlannedRequest:
    """The baseline: a hash of the prompt's first 1,024 tokens picks the worker, as a `prompt_cache_key` does."""
    return dataclasses.replace(request, key=affinity.key_of([repr(entry.hash_ids[: 1024 // BLOCK_TOKENS]).encode()]))


def on_trace(path: Path) -> Figures:
    entries = trace.read(path)
    workload = Workload.replaying(entries, 1)
    hashed = Workload(list(map(_by_opening, workload.requests, entries)), workload.times)
    token_seconds = _LOAD * _PREFILLS * workload.times[-1] / sum(entry.input_length for entry in entries)
    machine = Machine(Speeds(prompt_token_seconds=token_seconds), _KV_TOKENS)
    found: Figures = {}
    for name, requests, routers in (("hashed", hashed, 1), ("cost", workload, 1), ("routers", workload, ROUTERS)):
        first_token = predict(
            requests, FleetLayout(_PREFILLS, _PREFILLS, "split"), machine, _LIMITS, routers
        ).first_token_ms
        found |= {f"trace_{name}_mean_ms": first_token.mean, f"trace_{name}_p99_ms": first_token.p99}
    return found


def _conversations(count: int) -> Sequence[PlannedRequest]:
    """Four turns each, behind one system prompt."""
    turns = [(chat, turn) for turn in range(4) for chat in range(1, count // 4 + 1)]
    blocks = ([0, *range(chat << 8, (chat << 8) + 8 + turn)] for chat, turn in turns)
    return [PlannedRequest.of(Entry(0, BLOCK_TOKENS * len(each), 200, each)) for each in blocks]


def choosing() -> Figures:
    """What a decision takes, from the filter to the assignment, with about half of the prefill workers busy."""
    workload, found, place = Workload.at_rate(_conversations(4000), 400), Figures(), Admission._place
    seconds: list[float] = []

    def timed(*arguments: Any) -> Any:
        started, placed = time.perf_counter(), place(*arguments)
        seconds.append(time.perf_counter() - started)
        return placed

    Admission._place = timed  # type: ignore[method-assign, assignment]
    try:
        for name in ("split", "auto"):
            seconds.clear()
            serve(workload, FleetLayout(WORKERS // 2, WORKERS // 2, name), Machine(Speeds()), 0.25)
            found[f"choosing_{name}_ms"] = 1000 * statistics.fmean(seconds)
    finally:
        Admission._place = place  # type: ignore[method-assign]
    return found
