"""The router alone, over the scripted engine: its CPU per token and its memory per stream, as streams grow."""

import asyncio
from pathlib import Path

import psutil

from pdserve.tools.bench.targets.target import BenchRecord
from pdserve.tools.bench.workloads.synthetic import Synthetic
from scripts.compare import commands, processes
from scripts.compare.serving import Figures
from scripts.compare.stack import Failed, Stack, running

FEW, MANY = 100, 1000

# Steps are slow enough that the router, the worker and the generator fit on two cores at 1,000 streams.
_STEP_MS = 100
_TOKENS = 60
_PROMPT = Synthetic(input_tokens=32)


async def measure(logs: Path, start_seconds: float) -> Figures:
    found: Figures = {}
    for streams in (FEW, MANY):
        # A new router each time, since memory that an earlier load freed would hide this one's.
        async with running(commands.scripted(_STEP_MS, streams), logs, start_seconds) as stack:
            found |= {f"scale_{streams}_{name}": value for name, value in (await _steady(stack, streams)).items()}
    return found


async def _steady(stack: Stack, streams: int) -> Figures:
    """Measures the router's CPU and memory from when every stream runs until the first is about to end."""
    stack.summed_up(await stack.sender.at_concurrency(stack.payloads(_PROMPT, 3, 4), 4), 3)
    router = psutil.Process(stack.children["router"].process.pid)
    idle_bytes = router.memory_info().rss
    records = [BenchRecord() for _ in range(streams)]

    def chunks() -> list[int]:
        return [_TOKENS if record.ended else len(record.chunks) for record in records]

    async with asyncio.TaskGroup() as group:
        for pair in zip(stack.payloads(_PROMPT, _TOKENS, streams), records, strict=True):
            group.create_task(stack.sender.one(*pair))
        while min(chunks()) < 3:
            await asyncio.sleep(0.05)
        meter, before = processes.Meter(stack.children.values()), sum(chunks())
        while max(chunks()) < _TOKENS - 3:
            await asyncio.sleep(0.05)
        used, cores, counted = meter.seconds(), meter.cores(), sum(chunks()) - before
        busy_bytes = router.memory_info().rss
    level = stack.summed_up(records, _TOKENS)
    if counted < 5 * streams:
        raise Failed(f"{streams} streams were hardly ever open together: this machine is too busy")
    tokens_per_chunk = level.output_tokens / sum(len(record.chunks) for record in records)
    micros = 1e6 / (counted * tokens_per_chunk)
    return {
        "cpu_us_per_token": used["router"] * micros,
        "kb_per_stream": (busy_bytes - idle_bytes) / streams / 1000,
        "busy_cores": cores,
        # Above 1, the router was behind and merged deltas, which flatters its CPU per token.
        "tokens_per_chunk": tokens_per_chunk,
        **{f"cpu_us_per_token:{name}": seconds * micros for name, seconds in used.items()},
    }
