"""The media identity, on vLLM's own types."""

import copy

import pytest
import torch
from vllm.multimodal.inputs import MultiModalBatchedField, MultiModalFieldElem, MultiModalKwargsItem, PlaceholderRange

from pdserve_engine.vllm.media import identity

TOKENS = list(range(20))


def element(data, on_cpu=True):
    return MultiModalFieldElem(data, MultiModalBatchedField(keep_on_cpu=on_cpu))


def media(*items, place=None):
    places = [place or PlaceholderRange(2 + 5 * number, 4) for number in range(len(items))]
    pixels = {"pixel_values": element(torch.ones(64, 1000), on_cpu=False)}
    found = [None if item is None else MultiModalKwargsItem(pixels | item) for item in items]
    hashes = [f"hash {number}" for number in range(len(items))]
    return identity.EngineMedia({"image": found}, {"image": hashes}, {"image": places, "video": []})


def carried(source, metadata=frozenset(), tokens=TOKENS):
    return identity.restore(identity.build(source, tokens, lambda _: metadata), tokens, needs_grids=False)


def test_it_keeps_grids_metadata_hashes_and_masks_and_no_pixels():
    place = PlaceholderRange(2, 4, torch.tensor([True, False, True, True]))
    source = media({"grid": element(torch.tensor([1, 4, 6])), "sizes": element(torch.tensor(7), False)}, place=place)
    restored = carried(source, {"sizes"})
    assert {key: e.data.tolist() for key, e in restored.items["image"][0].items()} == {"grid": [1, 4, 6], "sizes": 7}
    assert restored.items["image"][0]["grid"].field.keep_on_cpu
    assert (restored.hashes, restored.placeholders) == ({"image": ["hash 0"]}, {"image": [place]})


def test_grids_of_mixed_dtypes_keep_their_own():
    dtypes = [torch.int64, torch.int32, torch.bfloat16]
    restored = carried(media(*({"grid": element(torch.tensor([1, 2], dtype=dtype))} for dtype in dtypes)))
    assert [item["grid"].data.dtype for item in restored.items["image"]] == dtypes


@pytest.mark.parametrize("data", [3, 0.5, [0.25, 0.75], [[1], [2, 3]], None])
def test_an_element_that_is_no_tensor_is_carried(data):
    assert carried(media({"timestamps": element(data)})).items["image"][0]["timestamps"].data == data


@pytest.mark.parametrize(
    ("source", "tokens", "error"),
    [
        (media({}), [], ValueError),
        (media({}), None, ValueError),
        (media({}, place=PlaceholderRange(18, 4)), TOKENS, ValueError),
        (media({}, place=PlaceholderRange(2, 4, torch.ones(3, dtype=torch.bool))), TOKENS, ValueError),
        (media({"huge": element(torch.ones(3 << 20))}), TOKENS, ValueError),
        (media({"odd": element(object())}), TOKENS, TypeError),
        (media({"odd": element("text")}), TOKENS, RecursionError),
        (media(None), TOKENS, AttributeError),
    ],
)
def test_what_cannot_be_carried_raises_so_that_the_identity_is_dropped(source, tokens, error):
    with pytest.raises(error):
        identity.build(source, tokens, lambda _: set())


def test_an_identity_must_fit_the_prompt_and_the_model():
    data = identity.build(media({}), TOKENS, lambda _: set())
    with pytest.raises(ValueError, match="outside the prompt"):
        identity.restore(data, TOKENS[:5], needs_grids=False)
    with pytest.raises(ValueError, match="no grid"):
        identity.restore(data, TOKENS, needs_grids=True)


def test_building_leaves_the_prompt_as_it_was():
    source, tokens = media({"grid": element(torch.tensor([1, 4, 6]))}), list(TOKENS)
    before = copy.deepcopy(source)
    carried(source, tokens=tokens).items["image"][0]["grid"].data.zero_()
    assert (source, tokens) == (before, TOKENS)
