"""Each family's processor gives the same item by item, from the memory, as for a whole prompt. No engine runs."""

import copy
from types import SimpleNamespace

import pytest
from vllm.multimodal.inputs import nested_tensors_equal
from vllm.renderers import renderer_from_config

from pdserve.worker.fetch import _inline
from pdserve_engine import device
from pdserve_engine.config import EngineConfig
from pdserve_engine.memory import MediaMemory
from pdserve_engine.types import Request
from pdserve_engine.vllm import environment, settings
from pdserve_engine.vllm.compat.processor import Bypassed, Call
from pdserve_engine.vllm.rendering import Renderer
from scripts import models
from scripts.samples import part, picture, tone, user, video

PICTURES = [part("image", picture(1)), part("image", picture(2, 200, 340))]
WITH_VIDEO = [PICTURES[0], part("video", video(1)), part("video", video(2, 4))]
MEDIA = {
    "gemma3": PICTURES,
    "mistral3": PICTURES,
    "Qwen2-Audio-random": [part("audio", tone(440)), part("audio", tone(220, 2))],
    **dict.fromkeys(("Qwen3-VL-random", "qwen2_5_vl", "qwen3_5", "llava_onevision"), WITH_VIDEO),
    "glm4v": [*PICTURES, part("video", video(1))],
}


def renderer_for(model):
    flags = ["--max-model-len=8192", "--enforce-eager"]
    found = settings.resolve(EngineConfig(role="prefill", model=str(model), kv_port=1, flags=flags), device.detect())
    config = found.resolved
    llm = SimpleNamespace(vllm_config=config, model_config=config.model_config, renderer=renderer_from_config(config))
    return Renderer(llm, found.args, MediaMemory(1 << 30))


async def render(renderer, parts):
    """The prompt, and how many of its items were processed."""
    reading, processed = await renderer.read(Request("chat", {"messages": user("Hi", *copy.deepcopy(parts))})), []
    files = [_inline(item.modality, item.source) for item in reading.media]
    return await renderer.render(reading, files, lambda: processed.append(1)), len(processed)


def bypassed(_):
    raise Bypassed


@pytest.mark.parametrize("name", MEDIA)
async def test_remembered_items_make_the_same_prompt(name, monkeypatch, caplog):
    for variable, value in {**environment.for_device(device.detect()), "VLLM_MEDIA_CONNECTOR": "pdserve"}.items():
        monkeypatch.setenv(variable, value)
    renderer, parts = renderer_for(*models.built(name)), MEDIA[name]
    assert (await render(renderer, parts[-1:]))[1] == 1
    assert (await render(renderer, parts))[1] == len(parts) - 1
    remembered, processed = await render(renderer, parts)
    assert not processed and len(remembered.media.bare) == len(parts) and "could not be used" not in caplog.text

    monkeypatch.setattr(Call, "hashes", bypassed)
    together, processed = await render(renderer, parts)
    assert processed == len(parts) and remembered.token_ids == together.token_ids
    assert remembered.media.placeholders == together.media.placeholders
    completed = await remembered.media.complete(0)
    for modality, items in together.media.items.items():
        for ours, theirs in zip(completed.items[modality], items, strict=True):
            assert nested_tensors_equal(*([each[key].data for key in theirs] for each in (ours, theirs)))
