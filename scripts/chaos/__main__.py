import argparse
import asyncio
import contextlib
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import aiohttp
import psutil

from pdserve.errors import RULES
from scripts import models
from scripts.chaos import workload
from scripts.chaos.faults import Faults
from scripts.processes import SMALL_ENGINE, Fleet, Process, wait_until

_LEASE_SECONDS = 15
_CASES, _CALLERS = 160, 16
_FLAT = 1.1
# Both caches are far too small for the load, so blocks are recycled and decode preempts.
_ROLE_FLAGS = {
    "prefill": ("--num-gpu-blocks-override=160", "--mm-processor-cache-gb=0.05"),
    "decode": ("--num-gpu-blocks-override=34",),
}


def _megabytes(process: Process) -> float:
    with contextlib.suppress(psutil.Error):
        return sum(member.memory_info().rss for member in process.family()) / 1e6
    return 0


def _memory_is_flat(samples: Mapping[str, Sequence[float]]) -> bool:
    """The first quarter is left out: caches and allocators fill in it."""
    flat = True
    for name, values in samples.items():
        quarter = len(values) // 4
        early, late = statistics.median(values[quarter : 2 * quarter + 1]), statistics.median(values[3 * quarter :])
        print(f"memory of {name}: {early:.0f} MB in the second quarter, {late:.0f} MB in the last")
        flat &= late <= _FLAT * early
    return flat


def _blocks_left(workers: Sequence[Process]) -> int:
    def held() -> int:
        return int(sum(worker.metric("pdserve_worker_kv_blocks_used") for worker in workers))

    # Well inside the lease, which would otherwise hide a leak.
    with contextlib.suppress(TimeoutError):
        wait_until(lambda: not held(), 2, "blocks to be freed")
    return held()


async def _run(fleet: Fleet, args: argparse.Namespace, session: aiohttp.ClientSession) -> bool:
    rng, model = random.Random(args.seed), models.qwen3_vl()
    single = fleet.single_server(model, *SMALL_ENGINE)
    common = (*SMALL_ENGINE, f"--kv-lease={_LEASE_SECONDS}", "--grace=1")
    roles = {role: [fleet.worker(role, model, *common, *own) for _ in range(2)] for role, own in _ROLE_FLAGS.items()}
    router = fleet.router(roles["prefill"], roles["decode"], "--worker-timeout=4")
    workers = [*roles["prefill"], *roles["decode"]]
    for process in (single, *workers, router):
        process.wait_ready()
    cases = await workload.make_cases(session, single.url, rng, _CASES)
    single.child.kill()

    outcomes: Counter[str] = Counter()
    lasting = {"the router": router, "a prefill worker": workers[1], "a decode worker": workers[3]}
    memory: dict[str, list[float]] = {name: [] for name in lasting}
    faults, stop, started = Faults(router, _LEASE_SECONDS, rng), asyncio.Event(), time.monotonic()

    async def call(more: Sequence[int]) -> None:
        for _ in more:
            outcomes[await workload.send(session, router.url, rng.choice(cases), rng)] += 1
            if outcomes.total() % 20 == 0:
                for name, process in lasting.items():
                    memory[name].append(_megabytes(process))
            if outcomes.total() % 200 == 0:
                print(f"{time.monotonic() - started:4.0f} s  {dict(outcomes)}", flush=True)

    async with asyncio.TaskGroup() as group:
        for role, pair in roles.items():
            group.create_task(faults.run(role, pair, stop))
        await asyncio.gather(*(call(range(first, args.requests, _CALLERS)) for first in range(_CALLERS)))
        stop.set()
    # A last burst with no faults: what a lost decode worker had accepted is the lease's to free, and nothing else.
    await asyncio.sleep(_LEASE_SECONDS)
    await asyncio.gather(*(call(range(6)) for _ in range(_CALLERS)))
    leaked = _blocks_left(workers)

    lost = sum(count for outcome, count in outcomes.items() if outcome.startswith("lost"))
    resumes = {kind.label: int(router.metric("pdserve_resumes_total", cause=kind.label)) for kind in RULES}
    print(f"\n{outcomes.total()} requests in {time.monotonic() - started:.0f} s: {dict(outcomes)}")
    print(f"faults: {dict(sorted(faults.counts.items()))}")
    print(f"resumes: { {cause: count for cause, count in resumes.items() if count} }")
    flat = _memory_is_flat(memory)
    print(f"{outcomes['wrong']} wrong, {outcomes['tie']} near-ties, {lost} lost, {leaked} leaked blocks")
    return flat and not (outcomes["wrong"] or lost or leaked)


async def main() -> bool:
    parser = argparse.ArgumentParser(prog="make chaos ARGS=")
    parser.add_argument("--requests", type=int, default=2400)
    parser.add_argument("--seed", type=int, default=0)
    args, logs = parser.parse_args(), Path("out", "chaos", time.strftime("%Y%m%d-%H%M%S"))
    print(f"Starting five engines. Logs: {logs}", flush=True)
    with Fleet(logs) as fleet:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(300), read_bufsize=1 << 20) as session:
            return await _run(fleet, args, session)


if __name__ == "__main__":
    sys.exit(0 if asyncio.run(main()) else 1)
