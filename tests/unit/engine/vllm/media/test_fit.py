"""Media that cannot fit the context, on vLLM's real processors with no engine."""

import asyncio
import functools

import pytest
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.multimodal.media import AudioMediaIO, ImageMediaIO, VideoMediaIO
from vllm.renderers import renderer_from_config

from pdserve_engine.errors import ServeError
from pdserve_engine.types import LoadedMedia
from pdserve_engine.vllm.media.fit import Fit, MediaTokens
from scripts import models, samples
from tests.support.rendering.processors import request_media


@functools.cache
def renderer(model, **settings):
    arguments = AsyncEngineArgs(model=str(model()), max_model_len=1024, mm_processor_kwargs=settings or None)
    return renderer_from_config(arguments.create_engine_config())


async def load(tokens, modality, *files):
    """Returns how many of the files were decoded, and the refusal if there is one."""
    reader = {"image": ImageMediaIO(), "video": VideoMediaIO(ImageMediaIO()), "audio": AudioMediaIO()}[modality]
    decoded = []
    load = reader.load_bytes
    reader.load_bytes = lambda data: decoded.append(data) or load(data)
    media = request_media([LoadedMedia(modality, data, "") for data in files], Fit(tokens))
    results = await asyncio.gather(*(media.load(index, reader) for index in range(len(files))), return_exceptions=True)
    refusals = [result for result in results if isinstance(result, Exception)]
    assert all(isinstance(refusal, ServeError) for refusal in refusals), refusals
    # Plain sound is decoded without vLLM's reader.
    return max(len(decoded), len(results) - len(refusals)), refusals[0].message if refusals else ""


@pytest.mark.parametrize(
    ("modality", "fits", "does_not"),
    [
        ("image", samples.picture(1, 992, 1024), samples.picture(1, 4000, 3000)),
        ("video", samples.video(1, 40, 224, 224), samples.video(1, 40, 320, 320)),
    ],
    ids=["picture", "video"],
)
async def test_an_item_that_cannot_fit_is_refused_undecoded(modality, fits, does_not):
    tokens = MediaTokens(renderer(models.qwen3_vl), 1024)
    assert await load(tokens, modality, fits) == (1, "")
    decoded, refusal = await load(tokens, modality, does_not)
    assert not decoded and refusal.startswith("This model's maximum context length is 1024 tokens")


async def test_items_add_up():
    decoded, refusal = await load(
        MediaTokens(renderer(models.qwen3_vl), 1024), "image", *[samples.picture(1, 640, 640)] * 9
    )
    assert decoded == 2 and "at least 1126 input tokens" in refusal


async def test_a_formula_that_misses_a_setting_refuses_nothing(monkeypatch):
    tokens = MediaTokens(renderer(models.qwen3_vl, max_pixels=512 * 512), 1024)
    monkeypatch.setattr(tokens, "estimate", lambda _, extent: extent.width * extent.height // 1024)
    assert await load(tokens, "image", *[samples.picture(1, 4000, 3000)] * 3) == (3, "")


async def test_sound_counts_for_as_much_as_the_model_hears():
    tokens, minute = MediaTokens(renderer(models.qwen2_audio), 1024), samples.tone(440, 60)
    assert await load(tokens, "audio", minute) == (1, "")  # It hears 30 s.
    decoded, refusal = await load(tokens, "audio", minute, minute, minute)
    assert decoded == 1 and "leaves no room" in refusal
