"""`/v1/responses`, without a store."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

from vllm.entrypoints.openai.responses import protocol
from vllm.entrypoints.openai.responses.utils import custom_tool_names
from vllm.parser.utils import count_history_tool_calls
from vllm.tool_parsers.utils import build_responses_tool_call_name_map

from pdserve_engine.bodies import take_media, unknown_fields
from pdserve_engine.errors import ServeError, invalid
from pdserve_engine.outlines import CallForm, ResponseOutline
from pdserve_engine.types import Reading, Request
from pdserve_engine.vllm import denied
from pdserve_engine.vllm.compat import front, releases
from pdserve_engine.vllm.dialects.reader import Reader, Rendered, paced, unwrap, validate

_KNOWN = protocol.ResponsesRequest.model_fields
_NAMES = {"max_tokens": "max_output_tokens", "logprobs": "top_logprobs", "messages": "input"}
# Parsers count the earlier tool calls, and get the constraint from the plan.
_NOT_FOR_PARSERS = {"input", "instructions", "previous_input_messages", "metadata", "structured_outputs", "text"}


def _prepared(item: Any) -> Any:
    """Pydantic makes objects of some items. vLLM takes a dict in their place."""
    kind = getattr(item, "type", None)
    if kind in ("function_call_output", "custom_tool_call_output"):  # These may have pictures to take out.
        return item.model_dump(exclude_none=True)
    if kind == "message" and not (item.content and item.content[0].type == "output_text"):
        # vLLM would fail on an earlier answer that is empty or a refusal.
        return {"role": "assistant", "content": item.content[0].refusal if item.content else "", "status": item.status}
    return item


def _call_forms(tools: Any) -> dict[str, CallForm]:
    spaced = build_responses_tool_call_name_map(tools)
    return {
        **{name: CallForm("function_call", found.name, found.namespace) for name, found in spaced.items()},
        **{name: CallForm("custom_tool_call", name) for name in custom_tool_names(tools)},
        **{name: CallForm("tool_search_call", name) for name in front.tool_search_names(tools)},
    }


class ResponsesReader(Reader):
    """Reads and renders a Responses body."""

    async def read(self, request: Request) -> Reading:
        return await paced(request.fields, lambda: self._read(request))

    def _read(self, request: Request) -> Reading:
        fields = request.fields
        if "conversation" in fields:  # vLLM does not know it, and would answer without the earlier turns.
            raise invalid(f"conversation is not supported: {denied.NO_STORE}", "conversation")
        if fields.get("previous_input_messages") and not self.serving.online.use_harmony:
            raise invalid("previous_input_messages is only for gpt-oss models", "previous_input_messages")
        body = validate(protocol.ResponsesRequest, fields)
        if not isinstance(body.input, str):
            body.input = list(map(_prepared, body.input))
        names = _NAMES | ({} if "structured_outputs" in fields else {"structured_outputs": "text"})
        try:
            media = take_media(self.messages(body))
        except ServeError as error:
            raise invalid(error.message, "input") from error
        return Reading(request, body, media, unknown_fields(fields, _KNOWN), names)

    def messages(self, body: Any) -> Iterable[Any]:
        return () if isinstance(body.input, str) else list(body.input)

    async def render(self, reading: Reading) -> Rendered:
        body, online = reading.body, self.serving.online
        result = unwrap(await online.render_responses(body))
        hidden = bool(online.parser) and not body.include_reasoning  # Tokens would spell out the reasoning.
        return Rendered(result.engine_input, body.max_output_tokens, hide_logprobs=hidden)

    def reply(self, reading: Reading, rendered: Rendered, params: Any) -> ResponseOutline:
        body = reading.body
        response = protocol.ResponsesResponse.from_request(
            body, params, model_name="", created_time=int(time.time()), output=[], status="in_progress"
        )
        return ResponseOutline(
            response=response.model_dump(mode="json", by_alias=True),
            calls=_call_forms(body.tools),
            marks_cuts=releases.installed().marks_cut_responses,
            always_has_message=not self.serving.online.parser,
            tokens_as_ids=self.serving.args.return_tokens_as_token_ids,
        )

    def parser_inputs(self, body: Any) -> dict[str, Any]:
        names = (body.model_fields_set & _KNOWN.keys()) - _NOT_FOR_PARSERS
        return {
            "fields": body.model_dump(mode="json", include=names, by_alias=True, exclude_unset=True),
            "earlier_calls": count_history_tool_calls(body),
            "grammar_from_parser": front.grammar_is_parsers(body),
        }

    def parser_request(self, inputs: Mapping[str, Any]) -> Any:
        request = protocol.ResponsesRequest.model_validate({**inputs["fields"], "input": ""})
        request.input = [{"type": "function_call"}] * inputs["earlier_calls"]
        front.set_grammar_is_parsers(request, inputs["grammar_from_parser"])
        return request

    def reasoning_ended(self, body: Any, parser: Any, token_ids: list[int]) -> bool | None:
        return front.grammar_is_parsers(body) or None
