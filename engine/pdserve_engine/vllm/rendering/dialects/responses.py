"""`/v1/responses`, without a store."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

from vllm.entrypoints.openai.responses import protocol
from vllm.entrypoints.openai.responses.utils import should_continue_final_message
from vllm.parser.utils import count_history_tool_calls
from vllm.tool_parsers.utils import build_responses_tool_call_name_map

from pdserve_engine.errors import ServeError, invalid
from pdserve_engine.requests.bodies import Json, take_media, unknown_fields
from pdserve_engine.requests.outlines import CallForm, ResponseOutline
from pdserve_engine.types import Reading, Request
from pdserve_engine.vllm import denied
from pdserve_engine.vllm.compat import front, releases
from pdserve_engine.vllm.rendering.dialects import harmony
from pdserve_engine.vllm.rendering.dialects.content import items
from pdserve_engine.vllm.rendering.dialects.content.response_tools import Tools
from pdserve_engine.vllm.rendering.dialects.reader import Reader, Rendered, paced, unwrap, validate

_KNOWN = protocol.ResponsesRequest.model_fields
_NAMES = {"max_tokens": "max_output_tokens", "logprobs": "top_logprobs", "messages": "input"}
# Parsers are not sent these fields. They get a count of the earlier tool calls, and the constraint from the plan.
_NOT_FOR_PARSERS = {"input", "instructions", "previous_input_messages", "metadata", "structured_outputs", "text"}
_PARTS_KEYS = {"message": "content", "function_call_output": "output"}


def _validated(fields: Json) -> Any:
    """Messages and tools' outputs are checked without their parts, since the SDK's types lack some that we read."""
    if not isinstance(fields.get("input"), list):
        return validate(protocol.ResponsesRequest, fields)
    given = items.rewritten(fields["input"])
    keys = [_PARTS_KEYS.get(items.kind_of(item)) for item in given]
    bare = [item | {key: ""} if key else item for item, key in zip(given, keys, strict=True)]
    body = validate(protocol.ResponsesRequest, fields | {"input": bare})
    body.input = [ours if key else theirs for ours, theirs, key in zip(given, body.input, keys, strict=True)]
    return body


def _call_forms(tools: Any) -> dict[str, CallForm]:
    spaced = build_responses_tool_call_name_map(tools)
    return {
        **{name: CallForm("function_call", found.name, found.namespace) for name, found in spaced.items()},
        **{name: CallForm("tool_search_call", name) for name in front.tool_search_names(tools)},
    }


class ResponsesReader(Reader):
    async def read(self, request: Request) -> Reading:
        return await paced(request.fields, lambda: self._read(request))

    def _read(self, request: Request) -> Reading:
        fields = request.fields
        if "conversation" in fields:  # vLLM does not know this field, and would leave out the earlier turns.
            raise invalid(f"conversation is not supported: {denied.NO_STORE}", "conversation")
        if fields.get("previous_input_messages") and not self.serving.online.use_harmony:
            raise invalid("previous_input_messages is only for gpt-oss models", "previous_input_messages")
        own = Tools(fields)
        names = _NAMES | ({} if "structured_outputs" in fields else {"structured_outputs": "text"})
        try:
            body = _validated(fields)
            media = take_media(self.messages(body))
        except ServeError as error:
            if error.param != "messages":
                raise
            raise invalid(error.message, "input") from error
        if self.serving.online.use_harmony:
            harmony.check(media, should_continue_final_message(body.input), "input")
        return Reading(request, body, media, [*unknown_fields(fields, _KNOWN), *own.ignored], names, own)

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
            response=response.model_dump(mode="json", by_alias=True) | reading.extra.echo,
            calls=_call_forms(body.tools) | reading.extra.calls,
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
