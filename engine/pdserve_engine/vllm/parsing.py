"""vLLM's detokenizer and parsers, in the shapes that the text pipeline takes."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.tokenizers.detokenizer_utils import convert_ids_list_to_tokens

from pdserve_engine.envelope import digest
from pdserve_engine.pipeline import Parsed, ToolCallPiece
from pdserve_engine.types import Prompt
from pdserve_engine.vllm.compat import front

_RANDOM_CALL_ID = "chatcmpl-tool-"


def _context(tokenizer: Any, token_ids: list[int]) -> list[int]:
    """An end of the prompt that is whole text. Decoding all of a long prompt would delay the first token."""
    for length in (16, 17, 18, 19, 64):
        text = tokenizer.decode(token_ids[-length:], skip_special_tokens=True)
        if text.strip() and "\ufffd" not in text:
            return token_ids[-length:]
    return token_ids


class VllmDetokenizer(front.Detokenizer):
    """vLLM's incremental detokenizer, for one choice."""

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
        super().__init__(tokenizer, request)
        self._tokenizer = tokenizer

    def spell(self, token_ids: Sequence[int], context: Sequence[int]) -> list[str]:
        ids = list(token_ids)
        return self.mend(convert_ids_list_to_tokens(self._tokenizer, ids), ids, list(context))


class VllmParser:
    """vLLM's reasoning and tool parsers, for one choice."""

    def __init__(self, inner: Any, request: Any, prompt_token_ids: list[int], call_id_seed: str) -> None:
        self._inner = inner
        self._request = request
        self._prompt_token_ids = prompt_token_ids
        self._call_id_seed = call_id_seed
        # OpenAI reports a plain stop when the caller named the tool.
        self.reports_tool_calls = isinstance(request.tool_choice, str | None)

    def feed(self, text: str, token_id: int, finished: bool) -> Parsed:
        message = self._inner.parse_delta(
            text, [token_id], self._request, prompt_token_ids=self._prompt_token_ids, finished=finished
        )
        if message is None:
            return Parsed()
        single = self._request.parallel_tool_calls is False
        calls = [self._piece(call) for call in message.tool_calls or () if not (single and call.index)]
        return Parsed(message.content or "", message.reasoning or "", calls)

    def _piece(self, call: Any) -> ToolCallPiece:
        call_id = call.id or ""
        if call_id.startswith(_RANDOM_CALL_ID):  # Any other form of id means something to the model.
            call_id = _RANDOM_CALL_ID + digest(f"{self._call_id_seed} {call.index}".encode())[:16]
        function = call.function
        name, arguments = (function.name or "", function.arguments or "") if function else ("", "")
        return ToolCallPiece(call.index, call_id, name, arguments)

    def reasoning_tokens(self, token_ids: Sequence[int]) -> int | None:
        if self._inner.reasoning_parser is None:
            return None
        return int(self._inner.count_reasoning_tokens(tuple(token_ids)))
