"""The measures that every stack takes through its OpenAI front. Each returns one round's figures."""

import asyncio
from collections.abc import Collection, Sequence

from pdserve.tools.bench.results import Level, Spread
from pdserve.tools.bench.targets.target import BenchRecord
from pdserve.tools.bench.workloads.synthetic import Synthetic
from scripts.compare import footage, processes
from scripts.compare.stack import Failed, Stack
from scripts.paced import pace

Figures = dict[str, float]

_PICTURE = Synthetic(input_tokens=16, images=1, image_size=(1920, 1080))
_TEXT = Synthetic(input_tokens=2000)
_SHORT = Synthetic(input_tokens=32)
_TEXTS = 10
STREAMS, STREAM_TOKENS = 256, 256
_VIDEOS, _TEXTS_APART_SECONDS = 2, 0.1
PAUSE_SECONDS = 0.05


def timed(spread: Spread | None) -> Spread:
    if spread is None:
        raise Failed("no chunk carried any output, so there is nothing to time")
    return spread


async def warm_up(stack: Stack, measures: Collection[str]) -> None:
    with_pictures = any(name in measures for name in ("picture", "photo", "pages", "prepared", "overload"))
    loads = [(_SHORT, 8, 8), (_TEXT, 2, 1), *([(_PICTURE, 2, 1)] if with_pictures else [])]
    for workload, count, concurrency in loads:
        stack.summed_up(await stack.sender.at_concurrency(stack.payloads(workload, 8, count), concurrency), 8)
    if any(name in measures for name in ("video", "prepared", "beside-videos")):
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


async def text(stack: Stack) -> Figures:
    return await one_by_one(stack, "text", stack.payloads(_TEXT, 2, _TEXTS))


def engine_times(name: str, cached: int, new: int) -> Figures:
    """The emulated GPU's own time until a prompt's first token, and its second."""
    first = pace.step_seconds([(cached, new)])
    second = first + pace.step_seconds([(cached + new, 1)])
    return {f"{name}_first_token_ms": 1000 * first, f"{name}_second_token_ms": 1000 * second}


def engine_text() -> Figures:
    return engine_times("text", 0, _TEXT.input_tokens) | {"text_link_ms": 1000 * pace.link_seconds(_TEXT.input_tokens)}


def engine_streams() -> Figures:
    per_token = pace.step_seconds([(_SHORT.input_tokens + STREAM_TOKENS // 2, 1)] * STREAMS) / STREAMS
    return {"streams_cpu_us_per_token": 1e6 * per_token, "streams_tokens_per_second": 1 / per_token}


async def stream_load(stack: Stack) -> tuple[dict[str, float], Level, float]:
    """Runs many streams at once. Returns each process's CPU seconds, the streams' figures, and tokens per chunk."""
    payloads = stack.payloads(_SHORT, STREAM_TOKENS, STREAMS)
    meter = processes.Meter(stack.children.values())
    records = await stack.sender.at_concurrency(payloads, STREAMS)
    used = meter.seconds()
    level = stack.summed_up(records, STREAM_TOKENS)
    return used, level, level.output_tokens / max(1, sum(len(record.chunks) for record in records))


async def streams(stack: Stack, name: str = "streams") -> Figures:
    used, level, per_chunk = await stream_load(stack)
    if sum(each.endswith(processes.ENGINE) for each in used) != len(stack.recipe.engines):
        raise Failed(f"cannot tell {stack.name}'s engine cores from its other processes by their titles")
    micros = 1e6 / level.output_tokens
    return {
        f"{name}_cpu_us_per_token": processes.outside_engines(used) * micros,
        f"{name}_tokens_per_second": level.output_tokens_per_second,
        f"{name}_tokens_per_chunk": per_chunk,
        **{f"{name}_cpu_us_per_token:{each}": seconds * micros for each, seconds in used.items()},
    }


async def grpc_streams(stack: Stack) -> Figures:
    """The same streams through our gRPC front. The other stacks have no figures."""
    if not (stack.recipe.router and stack.recipe.router.grpc_port):
        return {}
    async with stack.over_grpc() as typed:
        return await streams(typed, "grpc_streams")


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
