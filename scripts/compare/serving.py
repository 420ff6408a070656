"""The measures that every stack takes through its OpenAI front. Each returns one round's figures."""

import asyncio
import itertools
import time
from collections.abc import Collection, Sequence

from pdserve.tools.bench import figures
from pdserve.tools.bench.results import Spread
from pdserve.tools.bench.targets.target import BenchRecord
from pdserve.tools.bench.workloads.synthetic import Synthetic
from scripts.compare import footage, processes
from scripts.compare.stack import Failed, Stack

Figures = dict[str, float]

_PICTURE = Synthetic(input_tokens=16, images=1, image_size=(1920, 1080))
_TEXT = Synthetic(input_tokens=2000)
_SHORT = Synthetic(input_tokens=32)
_PICTURES, _TEXTS = 4, 10
_STREAMS, _STREAM_TOKENS = 64, 256
_RUNNING_STREAMS, _RUNNING_TOKENS, _ARRIVING_PICTURES = 8, 4000, 4
_VIDEOS, _TEXTS_APART_SECONDS = 2, 0.1
PAUSE_SECONDS = 0.05


def timed(spread: Spread | None) -> Spread:
    if spread is None:
        raise Failed("no chunk carried any output, so there is nothing to time")
    return spread


async def warm_up(stack: Stack, measures: Collection[str]) -> None:
    with_pictures = any(name in measures for name in ("picture", "conversation", "interference", "overload"))
    loads = [(_SHORT, 8, 8), (_TEXT, 2, 1), *([(_PICTURE, 2, 1)] if with_pictures else [])]
    for workload, count, concurrency in loads:
        stack.summed_up(await stack.sender.at_concurrency(stack.payloads(workload, 8, count), concurrency), 8)
    if "beside-videos" in measures:
        await one_by_one(stack, "video", [stack.question_about(footage.video())])


async def one_by_one(stack: Stack, name: str, payloads: Sequence[bytes]) -> Figures:
    """Times requests in turn. Answers have two tokens, so the last chunk has the second even if chunks are merged."""
    records = []
    for payload in payloads:
        await asyncio.sleep(PAUSE_SECONDS)  # The engines free the last request's KV after it has ended.
        records += await stack.sender.at_concurrency([payload], 1)
    level = stack.summed_up(records, 2)
    return {
        f"{name}_first_token_ms": timed(level.first_token_ms).p50,
        f"{name}_second_token_ms": timed(level.second_token_ms).p50,
        f"{name}_prompt_tokens": level.prompt_tokens / len(payloads),
    }


async def picture(stack: Stack) -> Figures:
    return await one_by_one(stack, "picture", stack.payloads(_PICTURE, 2, _PICTURES))


async def text(stack: Stack) -> Figures:
    return await one_by_one(stack, "text", stack.payloads(_TEXT, 2, _TEXTS))


async def streams(stack: Stack) -> Figures:
    payloads = stack.payloads(_SHORT, _STREAM_TOKENS, _STREAMS)
    meter = processes.Meter(stack.children.values())
    records = await stack.sender.at_concurrency(payloads, _STREAMS)
    used = meter.seconds()
    level = stack.summed_up(records, _STREAM_TOKENS)
    if sum(name.endswith(processes.ENGINE) for name in used) != len(stack.recipe.engines):
        raise Failed(f"cannot tell {stack.name}'s engine cores from its other processes by their titles")
    micros = 1e6 / level.output_tokens
    return {
        "streams_cpu_us_per_token": processes.outside_engines(used) * micros,
        "streams_tokens_per_second": level.output_tokens_per_second,
        "streams_tokens_per_chunk": level.output_tokens / max(1, sum(len(record.chunks) for record in records)),
        **{f"streams_cpu_us_per_token:{name}": seconds * micros for name, seconds in used.items()},
    }


async def interference(stack: Stack) -> Figures:
    """Times the gaps in long streams while picture requests come one after another."""
    pictures = stack.payloads(_PICTURE, 2, _ARRIVING_PICTURES)
    running = [BenchRecord() for _ in range(_RUNNING_STREAMS)]
    payloads = stack.payloads(_SHORT, _RUNNING_TOKENS, len(running))
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(stack.sender.one(*pair)) for pair in zip(payloads, running, strict=True)]
        while not all(len(record.chunks) > 8 or record.ended for record in running):
            await asyncio.sleep(0.02)
        began = time.perf_counter()
        arrived = await stack.sender.at_concurrency(pictures, 1)
        ended = time.perf_counter()
        # A gap that is still open belongs to the pictures too.
        while not all(record.ended or record.chunks[-1] > ended for record in running):
            await asyncio.sleep(0.02)
        for task in tasks:
            task.cancel()
    stack.require_success(running)
    level = stack.summed_up(arrived, 2)
    pairs = (pair for record in running for pair in itertools.pairwise(record.chunks))
    gaps = timed(figures.spread(after - before for before, after in pairs if after > began and before < ended))
    return {
        "interference_p50_ms": gaps.p50,
        "interference_p99_ms": gaps.p99,
        "interference_max_ms": gaps.max,
        "interference_picture_first_token_ms": timed(level.first_token_ms).p50,
    }


async def beside_videos(stack: Stack) -> Figures:
    """Times short texts while new videos are being processed.

    The texts keep to a schedule. Sent one after another, few of them would fall in a stall, however long it was.
    """
    videos = [stack.question_about(footage.video()) for _ in range(_VIDEOS)]
    texts: list[BenchRecord] = []
    async with asyncio.TaskGroup() as group:
        arriving = group.create_task(stack.sender.at_concurrency(videos, len(videos)))
        while not arriving.done():
            group.create_task(stack.sender.converse(stack.payloads(_SHORT, 2, 1)[0], texts))
            await asyncio.wait([arriving], timeout=_TEXTS_APART_SECONDS)
    waits = timed(stack.summed_up(texts, 2).first_token_ms)
    return {
        "beside_videos_first_token_ms": waits.p50,
        "beside_videos_p90_ms": waits.p90,
        "beside_videos_texts": len(texts),
        "beside_videos_video_first_token_ms": timed(stack.summed_up(arriving.result(), 2).first_token_ms).p50,
    }
