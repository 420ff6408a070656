"""Each family's processor gives the same item by item, from the memory, as for a whole prompt. No engine runs."""

import pytest
from vllm.multimodal.inputs import nested_tensors_equal

from pdserve_engine.vllm.compat.processor import Bypassed, ProcessorCall
from scripts import models
from scripts.samples import part, picture, tone, video
from tests.support.rendering.processors import render, renderer_for

PICTURES = [part("image", picture(1)), part("image", picture(2, 200, 340))]
WITH_VIDEO = [PICTURES[0], part("video", video(1)), part("video", video(2, 4))]
MEDIA = {
    "gemma3": PICTURES,
    "mistral3": PICTURES,
    "Qwen2-Audio-random": [part("audio", tone(440)), part("audio", tone(220, 2))],
    **dict.fromkeys(("Qwen3-VL-random", "qwen2_5_vl", "qwen3_5", "llava_onevision"), WITH_VIDEO),
    "glm4v": [*PICTURES, part("video", video(1))],
}


def bypassed(_):
    raise Bypassed


@pytest.mark.parametrize("name", MEDIA)
async def test_remembered_items_make_the_same_prompt(name, monkeypatch, caplog):
    renderer, parts = renderer_for(*models.built(name), monkeypatch), MEDIA[name]
    assert (await render(renderer, parts[-1:]))[1] == 1
    assert (await render(renderer, parts))[1] == len(parts) - 1
    remembered, processed = await render(renderer, parts)
    assert not processed and len(remembered.media.bare) == len(parts) and "could not be used" not in caplog.text

    monkeypatch.setattr(ProcessorCall, "hashes", bypassed)
    together, processed = await render(renderer, parts)
    assert processed == len(parts) and remembered.token_ids == together.token_ids
    assert remembered.media.placeholders == together.media.placeholders
    completed = await remembered.media.complete(0)
    for modality, items in together.media.items.items():
        for ours, theirs in zip(completed.items[modality], items, strict=True):
            assert nested_tensors_equal(*([each[key].data for key in theirs] for each in (ours, theirs)))
