"""vLLM's detokenizer, in the shape that the text pipeline takes."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.tokenizers.detokenizer_utils import convert_ids_list_to_tokens
from vllm.v1.engine.detokenizer import IncrementalDetokenizer
from vllm.v1.engine.logprobs import LogprobsProcessor

from pdserve_engine.types import Prompt


def _context(tokenizer: Any, token_ids: list[int]) -> list[int]:
    """An end of the prompt that is whole text. Decoding all of a long prompt would delay the first token."""
    for length in (16, 17, 18, 19, 64):
        text = tokenizer.decode(token_ids[-length:], skip_special_tokens=True)
        if text.strip() and "\ufffd" not in text:
            return token_ids[-length:]
    return token_ids


class VllmDetokenizer:
    def __init__(self, tokenizer: Any, prompt: Prompt) -> None:
        options = prompt.plan.sampling
        request = SimpleNamespace(
            request_id="",
            prompt_token_ids=_context(tokenizer, prompt.token_ids),
            prompt_embeds=None,
            sampling_params=SamplingParams(
                skip_special_tokens=options.get("skip_special_tokens", True),
                spaces_between_special_tokens=options.get("spaces_between_special_tokens", True),
            ),
        )
        self._tokenizer = tokenizer
        self._inner = IncrementalDetokenizer.from_new_request(tokenizer, request)
        self._speller = LogprobsProcessor(tokenizer, None, None, None, None, None)

    def step(self, token_id: int) -> str:
        self._inner.token_ids.append(token_id)
        text: str = self._inner.decode_next(token_id)
        return text

    def spell(self, token_ids: Sequence[int], context: Sequence[int]) -> list[str]:
        ids = list(token_ids)
        texts: list[str] = convert_ids_list_to_tokens(self._tokenizer, ids)
        # vLLM replaces the text of each token that is only part of a character.
        texts = self._speller._verify_tokens(texts, ids, list(context))
        return texts
