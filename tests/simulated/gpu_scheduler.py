"""The guard and the connector under CUDA's scheduler: asynchronous, chunked, and with 16-token blocks."""

import contextlib
import dataclasses
import time
from concurrent.futures import Future
from unittest.mock import MagicMock

import pytest
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange

from pdserve_engine.types import Job, Plan, Prompt
from pdserve_engine.vllm.compat.core import chunks, clocks, continuing, guard
from pdserve_engine.vllm.compat.core.connector import NixlConnector
from tests.simulated.engine import TOKEN, Engine, resolve
from tests.simulated.prefill import BLOCK, handoff, holders_clock  # noqa: F401


def engine(role, blocks, **options):
    return Engine(resolve(role, f"--block-size={BLOCK}", f"--num-gpu-blocks-override={blocks}", **options))


def with_identity(decode, number, length, max_tokens, media_end):
    """A prompt with a picture that only prefill has seen, and then prefill's token."""
    fields = {"modality": "image", "identifier": str(number), "mm_position": PlaceholderRange(4, media_end - 4)}
    if "is_metadata_only" in {field.name for field in dataclasses.fields(MultiModalFeatureSpec)}:
        fields["is_metadata_only"] = True
    media = [MultiModalFeatureSpec(data=MultiModalKwargsItem({}), **fields)]
    transfer, bare = handoff(length), {guard.BARE: [4]}
    decode.add(str(number), [1000 + number] * length + [TOKEN], max_tokens, transfer, media, priority=number, **bare)


@contextlib.contextmanager
def later(monkeypatch, seconds):
    real = time.perf_counter
    with monkeypatch.context() as patch:
        patch.setattr(time, "perf_counter", lambda: real() + seconds)
        yield


def endings(found):
    return [(seen.finish, seen.reason) for seen in found.outputs.values()]


def test_an_identity_is_never_encoded_and_just_prefills_blocks_are_loaded():
    decode = engine("decode", 200)
    for length in (63, 64, 65):
        with_identity(decode, length, length, 8, media_end=length)
    decode.run()
    assert endings(decode) == [("length", None)] * 3
    assert [len(blocks[0]) for blocks in decode.loads.values()] == [4, 4, 5]
    assert not decode.encoded and not decode.usage


def test_a_prompt_that_ends_inside_its_media_asks_for_the_media():
    decode = engine("decode", 200)
    with_identity(decode, 0, 64, 8, media_end=65)
    decode.run()
    assert endings(decode) == [("error", 64)]
    assert not decode.encoded and not decode.usage


def test_a_preempted_identity_fails_alone_and_preempted_text_is_recomputed():
    decode = engine("decode", 70)
    for number in range(4):
        with_identity(decode, number, 200, 400, media_end=180)
    decode.run()
    assert endings(decode)[0] == ("length", None)
    assert set(endings(decode)) == {("length", None), ("error", "PREEMPTED")}
    assert not decode.encoded and not decode.usage

    decode.outputs.clear()
    for number in range(4):
        decode.add(f"text {number}", [2000 + number] * 201, 400, handoff(200), priority=number)
    decode.run()
    assert [seen.tokens for seen in decode.outputs.values()] == [400] * 4


def test_an_expired_load_fails_and_is_not_cached_and_an_expired_wait_is_a_preemption(monkeypatch):
    decode = engine("decode", 70)
    decode.link_is_up = False
    decode.add("loading", [1] * 801, 8, handoff(800))
    decode.add("queued", [2] * 801, 8, handoff(800), priority=1)
    decode.step(5)
    assert decode.loading == {"loading"} and endings(decode) == [(None, None)] * 2

    with later(monkeypatch, 61):
        decode.run()
    assert endings(decode) == [("error", "KV_LOAD_FAILED"), ("error", "PREEMPTED")]
    decode.link_is_up = True
    decode.step(5)
    assert not decode.usage

    decode.add("again", [1] * 801, 8, handoff(800))
    decode.run()
    assert len(decode.loads["again"][0]) == 800 // BLOCK


@pytest.mark.parametrize("late", [False, True], ids=["in time", "expired"])
def test_an_engine_with_one_rank_schedules_a_request_as_soon_as_its_kv_has_arrived(monkeypatch, late):
    rank = MagicMock(NixlConnector, **{"take_loaded.return_value": set()})
    monkeypatch.setattr(guard, "has_kv_transfer_group", lambda: True)
    monkeypatch.setattr(guard, "get_kv_transfer_group", lambda: rank)
    decode = engine("decode", 70)
    decode.link_is_up = False  # So no step brings the news.
    decode.add("stream", [1] * 10, 50, None)
    decode.add("loading", [2] * 101, 8, handoff(100))
    decode.step(5)
    with later(monkeypatch, 61 * late):
        rank.take_loaded.return_value = {"loading"}
        decode.step()
        rank.take_loaded.return_value = set()
        decode.step()
    seen = decode.outputs["loading"]
    assert (seen.tokens, seen.reason) == ((0, "KV_LOAD_FAILED") if late else (1, None))
    decode.run()
    assert not decode.usage
    decode.add("again", [2] * 101, 8, handoff(100))
    decode.step(2)
    assert len(decode.loads["again"][0]) == (7 if late else 1), "only KV that came in time is cached"


@pytest.mark.parametrize(("streams", "prompts", "steps"), [(1, 1, 8), (1, 2, 16), (1, 3, 16), (0, 2, 1)])
def test_prompts_share_a_chunk_while_others_stream(streams, prompts, steps):
    decode = engine("decode", 200)
    for number in range(streams):
        decode.add(f"stream {number}", [1] * 10, 100, None)
        decode.step(3)
    for number in range(prompts):
        decode.add(str(number), [2 + number] * 1000, 1, None, **{chunks.CHUNK_TOKENS: 128})
    decode.step(steps)
    assert not decode.outputs["0"].finish
    decode.step()
    assert [bool(decode.outputs[str(number)].finish) for number in range(prompts)] == [True, True, False][:prompts]
    decode.run()


def test_a_handoff_does_not_wait_for_a_prompt_in_chunks():
    decode = engine("decode", 200)
    decode.add("stream", [1] * 10, 100, None)
    decode.step(3)
    decode.add("prompt", [2] * 1000, 1, None, **{chunks.CHUNK_TOKENS: 64})
    decode.add("handed over", [3] * 101, 2, handoff(100), priority=1)
    decode.step_until(lambda: decode.outputs["handed over"].finish)
    assert not decode.outputs["prompt"].finish


def test_a_handoff_that_has_expired_by_its_holders_clock_is_never_loaded():
    decode = engine("decode", 70)
    decode.add("late", [1] * 101, 8, handoff(100, age=61))
    decode.add("in time", [2] * 101, 8, handoff(100, age=30))
    decode.run()
    assert endings(decode) == [("error", "HANDOFF_REFUSED"), ("length", None)]
    assert list(decode.loads) == ["in time"] and not decode.usage


def test_a_holder_whose_clock_cannot_be_read_fails_the_load(monkeypatch):
    monkeypatch.setattr(clocks, "read", MagicMock(side_effect=clocks.zmq.Again))
    decode = engine("decode", 70)
    decode.add("unheard", [1] * 101, 8, handoff(100))
    decode.run()
    assert endings(decode) == [("error", "KV_LOAD_FAILED")] and not decode.loads


def test_a_continued_answer_is_output_and_counts_towards_its_length():
    decode = engine("decode", 70)
    decode.add("continued", [1] * 100, 50, handoff(140), **{continuing.ANSWERED: [2] * 40})
    decode.run()
    assert decode.outputs["continued"].tokens == 10 and len(decode.loads["continued"][0]) == -(-140 // BLOCK)


@pytest.mark.parametrize("cached", [False, True], ids=["a load", "nothing to load"])
def test_kv_is_loaded_while_a_grammar_compiles_and_nothing_runs_without_it(monkeypatch, cached):
    decode, compiled = engine("decode", 70), Future()
    if cached:
        decode.add("earlier", [1] * 65, 1, handoff(64))
        decode.run()
    decode.add("slow", [1] * 65, 8, handoff(64), grammar=compiled)
    decode.add("other", [2] * 65, 8, handoff(64), priority=1)
    decode.step_until(lambda: decode.outputs["other"].finish)
    assert ("slow" in decode.loads) != cached
    with later(monkeypatch, 0 if cached else 61):
        decode.step(5)
        assert not decode.outputs["slow"].tokens and not decode.outputs["slow"].finish
        compiled.set_exception(ValueError("no such grammar"))
        decode.run()
    assert decode.outputs["slow"].reason == "INVALID_REQUEST" and not decode.usage


@pytest.mark.parametrize("samples", [True, False], ids=["prefill samples", "decode samples"])
def test_with_a_sliding_window_every_block_that_decode_reads_was_held_by_prefill(samples):
    prefill, decode = (engine(role, 2000, model="gemma3") for role in ("prefill", "decode"))
    cache = prefill.kv_cache
    (window,) = cache.windows
    for length in range(window, window + 2 * BLOCK + 2):
        name, token_ids = str(length), [length] * length
        given = cache.prefill_length(Job(Prompt(Plan(n=1, max_tokens=2), token_ids)), samples)
        prefill.add(name, token_ids[:given], 1, {"do_remote_decode": True})
        prefill.run()
        transfer, token_ids = prefill.outputs[name].transfer, token_ids + [TOKEN] * samples
        decode.add(name, token_ids, 2, {**transfer})
        decode.run()

        first_read = (len(token_ids) - window) // BLOCK
        needed = -(-transfer["remote_num_tokens"] // BLOCK) - first_read
        held, loaded = (
            min(groups, key=lambda blocks: sum(map(bool, blocks)))
            for groups in (transfer["remote_block_ids"], decode.loads[name])
        )
        assert len(loaded) == needed and all(held[-needed:]), length
