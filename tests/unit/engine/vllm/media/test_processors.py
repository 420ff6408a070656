"""How vLLM's real processors are run: on which threads, and only on recordings that the model hears whole."""

import asyncio
import json
import threading
import time

import pytest
import transformers as hf
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from vllm.transformers_utils.processors.kimi_k25_vision_fused import KimiK25FusedVisionProcessor

from pdserve_engine.errors import ServeError
from pdserve_engine.vllm.compat.processor import ProcessorCall
from scripts import models
from scripts.models import parts
from scripts.samples import part, picture, tone, video
from tests.support.rendering.processors import render, renderer_for


def kimi(folder):
    """The files that vLLM needs to render for Kimi K2.5, which are all but the weights."""
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(WordLevel({"?": 0}, "?")), eos_token="<|im_end|>")
    tokenizer.add_tokens(["<|media_pad|>"], special_tokens=True)
    tokenizer.chat_template = parts.template(image="<|media_pad|>")
    tokenizer.save_pretrained(folder)
    hf.Kimi_K25Config(
        architectures=["KimiK25ForConditionalGeneration"],
        text_config={"num_hidden_layers": 1, "vocab_size": len(tokenizer), "max_position_embeddings": 8192},
        image_token_id=tokenizer.convert_tokens_to_ids("<|media_pad|>"),
        use_unified_vision_chunk=True,
    ).save_pretrained(folder)
    sizes = {"patch_size": 14, "merge_kernel_size": 2, "temporal_merge_kernel_size": 4}
    bounds = {"in_patch_limit": 4096, "patch_limit_on_one_side": 512}
    unset = dict.fromkeys(["fixed_output_tokens", "in_patch_limit_each_frame", "in_patch_limit_video"])
    settings = {**sizes, **bounds, **unset, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": settings}))
    return folder


async def test_kimis_processor_never_runs_on_two_threads(tmp_path, monkeypatch):
    real, inside, overlaps = KimiK25FusedVisionProcessor.preprocess, threading.Lock(), []

    def preprocess(*arguments, **options):
        overlaps.append(inside.locked())
        with inside:  # Without this, an overlap would abort the tests' own process.
            time.sleep(0.05)
            return real(*arguments, **options)

    monkeypatch.setattr(KimiK25FusedVisionProcessor, "preprocess", preprocess)
    renderer = renderer_for(kimi(tmp_path), monkeypatch)
    requests = [[part("image", picture(2 * n + each, 280, 280)) for each in range(2)] for n in range(2)]
    for prompt, processed in await asyncio.gather(*(render(renderer, each) for each in requests)):
        assert processed == 2 and [each.length for each in prompt.media.placeholders["vision_chunk"]] == [100, 100]
    assert overlaps == [False] * 4


async def test_an_ordinary_processor_takes_items_side_by_side(monkeypatch):
    renderer, real, both = (
        renderer_for(models.qwen3_vl(), monkeypatch),
        ProcessorCall.process,
        threading.Barrier(2, timeout=60),
    )

    def process(call, decoded):
        both.wait()
        return real(call, decoded)

    monkeypatch.setattr(ProcessorCall, "process", process)
    await render(renderer, [part("image", picture(1)), part("video", video(1, 1))])
    assert not both.broken


async def test_a_recording_is_heard_whole_or_refused(monkeypatch):
    renderer = renderer_for(models.qwen2_audio(), monkeypatch)

    async def tokens(seconds):
        prompt, _ = await render(renderer, [part("audio", tone(440)), part("audio", tone(440, seconds, 8000))])
        return prompt.media.placeholders["audio"][1].length

    assert await tokens(10) == 250
    for seconds in (40, 30.5):
        with pytest.raises(ServeError, match=f"recording 2 lasts {seconds:.1f} s, .* only the first 30 s"):
            await tokens(seconds)
    assert await tokens(30) == 750
