"""Scheduling at a scale that no test machine has, in the simulator of `pdserve plan`."""

import dataclasses
import functools
import random
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

from pdserve.contract import affinity
from pdserve.contract.speeds import Speeds
from pdserve.tools.bench.workloads import trace
from pdserve.tools.bench.workloads.trace import BLOCK_TOKENS, Entry
from pdserve.tools.plan.clock import Clock
from pdserve.tools.plan.engine import Machine, Served
from pdserve.tools.plan.router import Router
from pdserve.tools.plan.simulate import Layout, Limits, predict
from pdserve.tools.plan.worker import Worker
from pdserve.tools.plan.workload import Request, Workload
from pdserve_proto.v1 import inference_pb2 as pb
from scripts.compare.serving import Figures

WORKERS, ROUTERS = 256, 4

_PREFILLS, _LOAD, _KV_TOKENS = 8, 0.8, 2_000_000
_LIMITS = Limits(2000, 250)


def _by_opening(request: Request, entry: Entry) -> Request:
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
        first_token = predict(requests, Layout(_PREFILLS, _PREFILLS, "split"), machine, _LIMITS, routers).first_token_ms
        found |= {f"trace_{name}_mean_ms": first_token.mean, f"trace_{name}_p99_ms": first_token.p99}
    return found


class _Timed(Router):
    """Notes what each decision takes, from looking up the caches to charging the workers."""

    seconds: list[float]

    def _admit_one(self) -> bool:
        started = time.perf_counter()
        if admitted := super()._admit_one():
            self.seconds.append(time.perf_counter() - started)
        return admitted


def _conversations(count: int) -> Sequence[Request]:
    """Four turns each, behind one system prompt."""
    turns = [(chat, turn) for turn in range(4) for chat in range(1, count // 4 + 1)]
    blocks = ([0, *range(chat << 8, (chat << 8) + 8 + turn)] for chat, turn in turns)
    return [Request.of(Entry(0, BLOCK_TOKENS * len(each), 200, each)) for each in blocks]


def choosing() -> Figures:
    """With about half of the prefill workers busy."""
    workload, found = Workload.at_rate(_conversations(4000), 400), Figures()
    for name, gap in (("split", None), ("auto", 0.25)):
        clock, machine = Clock(), Machine(Speeds())
        workers = [Worker(str(n), (pb.ROLE_PREFILL, pb.ROLE_DECODE)[n % 2], clock, machine) for n in range(WORKERS)]
        router = _Timed(clock, workers, gap, lambda _: None, random.Random(0))
        router.seconds = []
        for at, request in zip(workload.times, workload.requests, strict=True):
            clock.after(at, functools.partial(router.submit, Served(request, at)))
        clock.run()
        found[f"choosing_{name}_ms"] = 1000 * statistics.fmean(router.seconds)
    return found
