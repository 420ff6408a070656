"""vLLM's detokenizer and parsers, in the shapes that the text pipeline takes."""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.sampling_params import SamplingParams
from vllm.tokenizers.detokenizer_utils import convert_ids_list_to_tokens
from vllm.v1.engine.detokenizer import IncrementalDetokenizer
from vllm.v1.engine.logprobs import LogprobsProcessor

from pdserve_engine.sealed import digest
from pdserve_engine.text import Parsed, ToolCallPiece
from pdserve_engine.types import Prompt
from pdserve_engine.vllm import sampling

_RANDOM_CALL_ID = "chatcmpl-tool-"


def _context(tokenizer: Any, token_ids: list[int]) -> list[int]:
    """An end of the prompt that is whole text. Decoding all of a long prompt would delay the first token."""
    for length in (16, 17, 18, 19, 64):
        text = tokenizer.decode(token_ids[-length:], skip_special_tokens=True)
        if text.strip() and "\ufffd" not in text:
            return token_ids[-length:]
    return token_ids


class VllmDetokenizer:
    def __init__(self, tokenizer: Any, prompt: Prompt) -> None:
        options = prompt.plan.engine["sampling"]
        request = SimpleNamespace(
            request_id="",
            prompt_token_ids=_context(tokenizer, prompt.token_ids),
            prompt_embeds=None,
            sampling_params=SamplingParams(
                skip_special_tokens=options["skip_special_tokens"],
                spaces_between_special_tokens=options["spaces_between_special_tokens"],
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
        texts: list[str] = self._speller._verify_tokens(
            convert_ids_list_to_tokens(self._tokenizer, ids), ids, list(context)
        )
        return texts


def parser_inputs(chat: Mapping[str, Any], body: Any) -> dict[str, Any]:
    """The request as far as parsers read it. Of the messages, they only count earlier tool calls."""
    calls = sum(len(message.get("tool_calls", ())) for message in chat["messages"])
    return {
        "request": {key: value for key, value in chat.items() if key != "messages"},
        "earlier_calls": calls,
        "grammar_from_parser": body._grammar_from_parser,
    }


def _parser_request(prompt: Prompt) -> Any:
    engine = prompt.plan.engine
    inputs = engine["parser"]
    request = ChatCompletionRequest.model_validate({**inputs["request"], "messages": []})
    call = {"id": "", "type": "function", "function": {"name": "", "arguments": "{}"}}
    request.messages = [{"role": "assistant", "tool_calls": [call] * inputs["earlier_calls"]}]
    request.structured_outputs = sampling.constraint(prompt.plan)
    request.skip_special_tokens = engine["sampling"]["skip_special_tokens"]
    request._grammar_from_parser = inputs["grammar_from_parser"]
    return request


class VllmParser:
    def __init__(self, prompt: Prompt, index: int, make: Callable[[Any, Mapping[str, Any]], Any]) -> None:
        self._request = request = _parser_request(prompt)
        self._inner = make(request.tools, prompt.plan.engine["template_kwargs"])
        self._prompt_token_ids = prompt.token_ids
        self._call_id_seed = f"{prompt.plan.engine['call_id_seed']} {index}"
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
