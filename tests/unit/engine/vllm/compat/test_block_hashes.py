"""Remembered block hashes are those that vLLM's own hasher gives."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256, sha256_cbor
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.request import Request

from pdserve_engine.vllm.compat.core import block_hashes

BLOCK, SPAN = 2, 4


@pytest.fixture(autouse=True)
def short_spans(monkeypatch):
    monkeypatch.setattr(block_hashes, "_SPAN_BLOCKS", SPAN)
    init_none_hash(sha256)


def request(hasher, parts, salt=None, adapter=None):
    """Each part is a token and how often it stands. A part with a name is a picture."""
    token_ids, pictures = [], []
    for token, count, name in parts:
        if name:
            place = PlaceholderRange(len(token_ids), count)
            pictures.append(MultiModalFeatureSpec(None, "image", f"{name} of {count}", place))
        token_ids += [token] * count
    lora = LoRARequest(adapter, 1, adapter) if adapter else None
    options = {"mm_features": pictures, "cache_salt": salt, "lora_request": lora}
    return Request("r", token_ids, SamplingParams(), None, block_hasher=hasher, **options)


parts = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 12), st.sampled_from([None, "a", "b"])), max_size=5)
turns = st.tuples(st.integers(0, 12), parts, st.sampled_from([None, None, "salt"]), st.sampled_from([None, None, "x"]))


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(turns, min_size=2, max_size=8), st.sampled_from([sha256, sha256_cbor]))
def test_turns_with_pictures_salts_and_adapters_get_vllms_hashes(turns, function):
    hashers = block_hashes.remembering_hasher(BLOCK, function), get_request_block_hasher(BLOCK, function)
    history = []
    for kept, more, salt, adapter in turns:
        history = history[:kept] + more
        ours, theirs = (request(hasher, history, salt, adapter) for hasher in hashers)
        assert ours.block_hashes == theirs.block_hashes
        for each in (ours, theirs):
            each.append_output_token_ids([5] * 9)
        assert ours.block_hashes == theirs.block_hashes


def test_only_the_blocks_after_the_known_spans_are_hashed():
    calls = []
    hasher = block_hashes.remembering_hasher(BLOCK, lambda value: calls.append(value) or sha256(value))
    history = [(1, 10 * SPAN * BLOCK, None)]
    request(hasher, history)
    calls.clear()
    assert len(request(hasher, [*history, (2, 3 * BLOCK, None)]).block_hashes) == 10 * SPAN + 3
    assert len(calls) == 3
