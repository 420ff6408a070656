import argparse
import asyncio
import contextlib
import itertools
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import aiohttp
import psutil

from pdserve.cli import options
from pdserve.contract.errors import RULES
from pdserve.transport import net
from scripts.chaos import workload
from scripts.chaos.faults import Faults
from scripts.chaos.ids import Ids
from scripts.chaos.sick_worker import KILLS
from scripts.chaos.stack import KEYS, Stack
from scripts.processes import Fleet, Process, wait_until

_CASES = 160
_FLAT = 1.1
_SHARE_WITH_IDS = 0.25
# Each engine's load: the requests of a run, the steady callers, and the requests of a burst, far more than fit.
_SIZES = {"vllm": (3000, 16, 80), "scripted": (300_000, 128, 400)}
_PLACEMENTS = {"both": ("auto", "split"), "auto": ("auto", "auto"), "split": ("split", "split")}
_BETWEEN_BURSTS_SECONDS = (10, 30)
_HELD_ON_WORKERS = ("pdserve_worker_kv_blocks_used", "pdserve_worker_requests", "pdserve_worker_reserved")
_HELD_ON_ENCODERS = ("pdserve_worker_requests",)
_HELD_ON_ROUTERS = ("pdserve_open_requests", "pdserve_queued_requests", "pdserve_body_bytes")


def _megabytes(process: Process) -> float:
    with contextlib.suppress(psutil.Error):
        return sum(member.memory_info().rss for member in process.family()) / 1e6
    return 0


def _memory_is_flat(samples: Mapping[str, Sequence[float]]) -> bool:
    """Checks that memory does not grow. The run's first quarter is left out, since caches and allocators fill then."""
    flat = True
    for name, values in samples.items():
        quarter = len(values) // 4
        early, late = statistics.median(values[quarter : 2 * quarter + 1]), statistics.median(values[3 * quarter :])
        verdict = "" if late <= _FLAT * early else f". It grew by over {_FLAT - 1:.0%}, which fails the run"
        print(f"memory of {name}: {early:.0f} MB in the second quarter, {late:.0f} MB in the last{verdict}")
        flat &= not verdict
    return flat


def _left_held(stack: Stack) -> dict[str, int]:
    def held() -> dict[str, int]:
        gauges = (
            (stack.workers, _HELD_ON_WORKERS),
            (stack.routers, _HELD_ON_ROUTERS),
            (stack.encoders, _HELD_ON_ENCODERS),
        )
        totals: Counter[str] = Counter()
        for group, names in gauges:
            totals.update({name: int(sum(each.metric(name) for each in group)) for name in names})
        return dict(+totals)

    # Well inside the lease, which would otherwise hide a leak.
    with contextlib.suppress(TimeoutError):
        wait_until(lambda: not held(), 2, "everything to be freed")
    return held()


def _aids_were_used(stack: Stack) -> bool:
    """Whether the run has tried the encoders and the tiers. It asks a prefill worker that has never restarted."""
    prefill, outcomes = stack.roles["prefill"][-1], ("encoded", "failed", "busy")
    items = {each: int(prefill.metric("pdserve_encoded_media_total", outcome=each)) for each in outcomes}
    tiers = ("ram", "disk") * stack.real
    hits = {each: int(prefill.metric("pdserve_kv_tier_hit_tokens_total", tier=each)) for each in tiers}
    print(f"one prefill worker's items for encoders: {items}, and its tokens from tiers: {hits}")
    return bool(items["encoded"]) and all(hits.values())


def _session(key: str) -> aiohttp.ClientSession:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(600)
    return aiohttp.ClientSession(connector=connector, timeout=timeout, read_bufsize=1 << 20, headers={"x-api-key": key})


async def _run(stack: Stack, args: argparse.Namespace, exits: contextlib.AsyncExitStack) -> bool:
    session, loud_session = [await exits.enter_async_context(_session(key)) for key in KEYS]
    rng, (requests, callers, burst) = random.Random(args.seed), _SIZES[args.engine]
    requests = args.requests or requests
    reference = stack.start_reference()
    cases = await workload.make_cases(session, reference[-1].url, rng, _CASES, stack.real)
    # A scripted answer about media differs by tenant.
    loud_cases = await workload.make_cases(loud_session, reference[-1].url, rng, _CASES // 4, stack.real)
    for process in reference:
        process.child.kill()
    stack.start()
    for relay in stack.relays.values():
        await exits.enter_async_context(relay)
    for process in (*stack.workers, *stack.encoders, *stack.routers):
        await asyncio.to_thread(process.wait_ready)

    outcomes: Counter[str] = Counter()
    lasting = {"a router": stack.routers[0]} | {
        f"the last {role} worker": each[-1] for role, each in stack.roles.items()
    }
    memory: dict[str, list[float]] = {name: [] for name in lasting}
    stop, started, numbers = asyncio.Event(), time.monotonic(), iter(range(requests))
    faults, ids = Faults(stack, rng, stop), Ids(cases, callers, rng)

    async def call(more: Iterable[int], loud: bool = False) -> None:
        for _ in more:
            url = rng.choice(stack.routers).url
            if loud:
                outcome = await workload.send(loud_session, url, rng.choice(loud_cases), rng, priority=-1)
            elif ids.idle and rng.random() < _SHARE_WITH_IDS:
                outcome = await ids.send(session, url)
            else:
                outcome = await workload.send(session, url, rng.choice(cases), rng)
            outcomes[outcome] += 1
            if not stop.is_set() and outcomes.total() % max(1, requests // 150) == 0:
                for name, process in lasting.items():
                    memory[name].append(_megabytes(process))
            if outcomes.total() % max(1, requests // 15) == 0:
                print(f"{time.monotonic() - started:4.0f} s  {dict(outcomes)}", flush=True)

    async def bursts() -> None:
        while not stop.is_set():
            faults.counts["burst of the loud key"] += 1
            await asyncio.gather(*(call(itertools.islice(numbers, 1), loud=True) for _ in range(burst)))
            await asyncio.sleep(rng.uniform(*_BETWEEN_BURSTS_SECONDS))

    async def send_killers() -> bool:
        return all([await faults.send_killer(session, role) for role in KILLS])

    async with asyncio.TaskGroup() as group:
        for work in (bursts(), faults.on_routers(), *itertools.starmap(faults.on_workers, stack.roles.items())):
            group.create_task(work)
        await asyncio.gather(*(call(numbers) for _ in range(callers)))
        stop.set()
    used = _aids_were_used(stack)
    # A request that kills workers spares none, so it comes after the memory has been measured.
    killers = asyncio.create_task(send_killers())
    await asyncio.gather(*(call(iter(killers.done, True)) for _ in range(callers)))
    # A last round with no faults: what a lost decode worker had accepted is the lease's to free, and nothing else.
    await asyncio.sleep(stack.lease_seconds)
    await asyncio.gather(*(call(range(6)) for _ in range(callers)))
    leaked = _left_held(stack)

    lost = sum(count for outcome, count in outcomes.items() if outcome.startswith("lost"))
    resumes = {
        kind.label: int(sum(router.metric("pdserve_resumes_total", cause=kind.label) for router in stack.routers))
        for kind in RULES
    }
    print(f"\n{outcomes.total()} requests in {time.monotonic() - started:.0f} s: {dict(outcomes)}")
    print(f"faults: {dict(sorted(faults.counts.items()))}")
    print(f"media ids: {dict(sorted(ids.counts.items()))}")
    print(f"resumes: { {cause: count for cause, count in resumes.items() if count} }")
    for name, router in zip(stack.placements, stack.routers, strict=True):
        placed = {
            each: router.metric("pdserve_placements_total", placement=each) for each in ("split", "decode", "prefill")
        }
        print(f"placements under {name}: { {each: int(count) for each, count in placed.items()} }")
    flat = _memory_is_flat(memory)
    print(f"{outcomes['wrong']} wrong, {outcomes['tie']} near-ties, {lost} lost, {leaked or 0} leaked")
    return flat and used and killers.result() and ids.were_tried() and not (outcomes["wrong"] or lost or leaked)


async def main() -> bool:
    parser = argparse.ArgumentParser(prog="make chaos ARGS=")
    parser.add_argument("--engine", choices=list(_SIZES), default="vllm")
    parser.add_argument("--requests", type=options.count, help="Default: 3,000 on vllm, 300,000 on scripted.")
    parser.add_argument("--placement", choices=list(_PLACEMENTS), default="both", help="both: one router of each.")
    parser.add_argument("--seed", type=int, default=0)
    args, logs = parser.parse_args(), Path("out", "chaos", time.strftime("%Y%m%d-%H%M%S"))
    print(f"Starting one engine for the expected answers, then seven workers and two routers. Logs: {logs}", flush=True)
    net.raise_limit()
    with Fleet(logs) as fleet:
        async with contextlib.AsyncExitStack() as exits:
            return await _run(Stack(fleet, args.engine == "vllm", _PLACEMENTS[args.placement]), args, exits)


if __name__ == "__main__":
    sys.exit(0 if asyncio.run(main()) else 1)
