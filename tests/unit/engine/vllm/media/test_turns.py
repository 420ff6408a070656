"""What a worker holds of its requests at once, on a real processor."""

import asyncio
import contextlib
import itertools
import threading

import pytest

from pdserve_engine import limits, progress
from pdserve_engine.budget import CLAIMANT, Claimant
from pdserve_engine.errors import ServeError
from pdserve_engine.memory import MediaMemory
from pdserve_engine.vllm.compat.processor import Bypassed, ProcessorCall
from pdserve_engine.vllm.media import processing
from scripts import models
from scripts.samples import part, picture, video
from tests.support.cluster import until
from tests.support.rendering.processors import render, renderer_for

SEEDS = itertools.count()
SIDE = 256
PHOTO = SIDE * SIDE


@pytest.fixture(scope="module")
def renderer():
    """Two photos fit its budget, and nine the budget of processed pixels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processing, "_PROCESSED_AT_ONCE", 16)  # As on a host with many cores.
        yield renderer_for(models.qwen3_vl(), patch, MediaMemory(0, 3 * PHOTO))


@pytest.fixture
def memory(renderer):
    yield renderer.memory
    assert renderer.memory.decoded.held() == renderer.memory.processed.held() == 0


@pytest.fixture
def gate(monkeypatch):
    """Holds every item but a small picture in the processor, until it is set."""
    gate, real = threading.Event(), ProcessorCall.process
    gate.reached, gate.computing = [], False

    def process(call, decoded):
        if any(kind == "video" or item.width >= SIDE for (kind, _), item in decoded.items()):
            gate.reached.append(1)
            while not gate.wait(0 if gate.computing else 0.1):
                pass
        return real(call, decoded)

    monkeypatch.setattr(ProcessorCall, "process", process)
    yield gate
    gate.set()


def photos(count, side=SIDE):
    return [part("image", picture(next(SEEDS), side, side)) for _ in range(count)]


def start(renderer, tenant, parts, prefilled=None, call=None):
    async def serve():
        progress.CURRENT.set(call)
        async with contextlib.AsyncExitStack() as holding:
            CLAIMANT.set(Claimant(tenant, holding))
            _, processed = await render(renderer, parts)
            if prefilled:
                await prefilled.wait()
        return processed

    return asyncio.create_task(serve())


async def test_photos_wait_their_turn_and_another_tenants_small_picture_passes(renderer, memory, gate):
    loud = [start(renderer, "loud", photos(4)) for _ in range(2)]
    await until(lambda: memory.decoded.wanted() == 6 * PHOTO and len(gate.reached) == 2)
    assert await start(renderer, "quiet", photos(1, 128)) == 1
    assert len(gate.reached) == 2 and memory.decoded.held() == 2 * PHOTO
    gate.set()
    assert await asyncio.gather(*loud) == [4, 4]


async def test_a_video_larger_than_the_budget_runs_beside_small_pictures_only(renderer, memory, gate):
    long = start(renderer, "", [part("video", video(1, 20))])
    await until(lambda: gate.reached)
    photo = start(renderer, "", photos(1))
    await until(memory.decoded.wanted)
    assert await start(renderer, "", photos(1, 128)) == 1
    assert len(gate.reached) == 1 and memory.decoded.held() == 20 * 128 * 96
    gate.set()
    assert await asyncio.gather(long, photo) == [1, 1]


async def test_a_call_that_waits_advances_only_while_the_work_ahead_of_it_does(renderer, memory, gate):
    calls = [progress.Progress(), progress.Progress()]
    first = start(renderer, "", [part("video", video(2, 20))], call=calls[0])
    await until(lambda: gate.reached)
    second = start(renderer, "", photos(1), call=calls[1])
    await until(memory.decoded.wanted)
    hung = [call.reading() for call in calls]
    await start(renderer, "", photos(1, 128))
    assert [call.reading() for call in calls] == hung
    gate.computing = True
    await until(lambda: calls[0].reading() != hung[0] and calls[1].reading() != hung[1])
    gate.set()
    await asyncio.gather(first, second)


async def test_a_cancelled_request_ends_at_once_and_its_pixels_count_until_its_threads_do(renderer, memory, gate):
    request = start(renderer, "", photos(4))
    await until(lambda: len(gate.reached) == 2)
    request.cancel()
    await asyncio.wait([request])
    assert (memory.decoded.held(), memory.decoded.wanted()) == (2 * PHOTO, 0)
    gate.set()
    await until(lambda: not memory.decoded.held() and not memory.processed.held())
    assert len(gate.reached) == 2


async def test_tensors_that_wait_for_the_engine_keep_new_ones_from_being_made(renderer, memory):
    prefilled = asyncio.Event()
    requests = [start(renderer, "", photos(4), prefilled) for _ in range(3)]
    await until(lambda: memory.processed.wanted() == 4 * PHOTO)
    assert memory.processed.held() == 8 * PHOTO
    prefilled.set()
    assert await asyncio.gather(*requests) == [4, 4, 4]


async def test_items_that_are_processed_together_take_their_room_together(renderer, memory, monkeypatch):
    real, held = ProcessorCall.process_together, []

    def bypass(_):
        raise Bypassed

    monkeypatch.setattr(ProcessorCall, "hashes", bypass)
    monkeypatch.setattr(ProcessorCall, "process_together", lambda *x: held.append(memory.decoded.held()) or real(*x))
    assert await asyncio.gather(*(start(renderer, "", photos(4)) for _ in range(2))) == [4, 4]
    assert held == [4 * PHOTO] * 2


async def test_a_prompt_with_too_many_logprobs_is_refused(renderer, monkeypatch):
    length = len((await render(renderer, []))[0].token_ids)
    monkeypatch.setattr(limits, "PROMPT_LOGPROBS", 3 * length)
    assert await render(renderer, [], prompt_logprobs=2)
    with pytest.raises(ServeError, match=f"the number of the prompt's logprobs is {4 * length};"):
        await render(renderer, [], prompt_logprobs=3)


async def test_processing_stops_once_the_items_overfill_the_context(renderer, memory, gate, monkeypatch):
    monkeypatch.setattr(renderer._media_tokens, "estimate", lambda *_: 0)  # As for a model with no formula.
    gate.set()
    with pytest.raises(ServeError, match="contains at least 9216 input tokens"):
        await render(renderer, photos(12, 1024))
    assert len(gate.reached) == 9
