"""A renderer that we hasten gives what an untouched one does."""

import pytest
from tokenizers import Tokenizer
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.exceptions import VLLMValidationError
from vllm.renderers import TokenizeParams, renderer_from_config

from pdserve_engine.token_memory import TokenMemory
from pdserve_engine.vllm.compat import tokenizing
from pdserve_engine.vllm.rendering.pieces import PieceTokenizer
from scripts import models

SENTENCE = "Zwölf Boxkämpfer, 十二人 and 🥊🥊 <|im_end|>\n\n  cafe\u0301\t"


@pytest.fixture(scope="module")
def renderers():
    config = AsyncEngineArgs(model=str(models.qwen3_vl()), max_model_len=1024).create_engine_config()
    ours, theirs = renderer_from_config(config), renderer_from_config(config)
    tokenizing.hasten(ours, PieceTokenizer(ours.get_tokenizer(), TokenMemory()))
    return ours, theirs


@pytest.mark.parametrize("prompt", [{"prompt": SENTENCE}, {"prompt": SENTENCE * 60}, {"prompt_token_ids": [7, 8, 9]}])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"return_token_offsets": True},
        {"truncate_prompt_tokens": 5, "needs_detokenization": True},
        {"truncate_prompt_tokens": 5, "truncation_side": "right", "return_token_offsets": True},
    ],
)
async def test_the_tokens_and_their_offsets_are_the_same(renderers, prompt, options):
    params = TokenizeParams(max_total_tokens=8192, **options)
    ours, theirs = [await renderer.tokenize_prompt_async(dict(prompt), params) for renderer in renderers]
    assert ours == theirs


@pytest.mark.parametrize("text", [SENTENCE, SENTENCE * 60], ids=["short", "long"])
async def test_offsets_are_worked_out_only_when_asked_for(renderers, text, monkeypatch):
    calls, fast = [], Tokenizer.encode_batch_fast
    monkeypatch.setattr(Tokenizer, "encode_batch_fast", lambda *given, **more: calls.append(1) or fast(*given, **more))
    ours, _ = renderers
    placed = await ours.tokenize_prompt_async({"prompt": text}, TokenizeParams(8192, return_token_offsets=True))
    assert placed["prompt_token_offsets"][-1][1] == len(text)
    assert not calls
    await ours.tokenize_prompt_async({"prompt": "New. " + text}, TokenizeParams(8192))
    assert calls


@pytest.mark.parametrize("wrong", [-1, 10**6, 2**70])
def test_one_wrong_id_in_a_long_prompt_is_refused_in_the_same_words(renderers, wrong):
    refusals = []
    for renderer in renderers:
        renderer.validate_token_ids([7] * 4000)
        with pytest.raises(VLLMValidationError) as refusal:
            renderer.validate_token_ids([*[7] * 2000, wrong, *[7] * 2000])
        refusals.append(str(refusal.value))
    assert refusals[0] == refusals[1]
