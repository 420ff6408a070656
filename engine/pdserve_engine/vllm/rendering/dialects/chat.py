"""`/v1/chat/completions`, and typed chat requests."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from vllm.entrypoints.openai.chat_completion import protocol
from vllm.parser.utils import count_history_tool_calls

from pdserve_engine.errors import invalid
from pdserve_engine.requests.bodies import Json, objects, take_media, text_part, unknown_fields
from pdserve_engine.types import Inspected, Reading, Request
from pdserve_engine.vllm.compat import front
from pdserve_engine.vllm.rendering.dialects import harmony
from pdserve_engine.vllm.rendering.dialects.content import parts
from pdserve_engine.vllm.rendering.dialects.content.parts import refused
from pdserve_engine.vllm.rendering.dialects.reader import AnyLength, Reader, Rendered, paced, unwrap, validate

# Parsers are not sent these fields. They get a count of the earlier tool calls, and the constraint from the plan.
_NOT_FOR_PARSERS = {"messages", "structured_outputs", "response_format", "documents", "chat_template"}
_VLLMS_PARTS = (None, "image_url", "input_image", "video_url", "audio_url", "input_audio", "thinking", "tool_reference")
# vLLM would leave these fields of a message out of the prompt.
_INSTEAD = {"audio": "pdserve keeps no earlier audio; send its transcript", "function_call": "send tool_calls"}
_ONLY_FUNCTIONS = "chat has only tools of type function; send others to /v1/responses"


class _AnyLength(AnyLength, protocol.ChatCompletionRequest):  # type: ignore[misc]
    pass


def _normalize(fields: dict[str, Any]) -> None:
    """Fills in or drops the fields for which vLLM would refuse a request whose meaning is clear."""
    if fields.get("tools") == []:
        del fields["tools"]
    if fields.get("continue_final_message"):
        fields.setdefault("add_generation_prompt", False)
    for wanted in objects([fields.get("response_format")]):
        for schema in objects([wanted.get("json_schema")]):
            schema.setdefault("name", "")
    for message in objects(fields.get("messages")):
        for name in [name for name, value in message.items() if value is None and name != "content"]:
            del message[name]
        for call in objects(message.get("tool_calls")):
            call |= {"id": call.get("id") or "", "type": call.get("type") or "function"}
            for function in objects([call.get("function")]):
                if not isinstance(arguments := function.get("arguments") or "", str):
                    arguments = msgspec.json.encode(arguments).decode()
                function["arguments"] = arguments


def _part(part: Json) -> str | list[Any]:
    match kind := part.get("type"):
        case "text" if "text" in part and part["text"] is None:
            return []
        case "text" | "input_text" | "output_text":
            return [part | text_part(parts.string(part, "text"))]
        case "refusal":
            return [text_part(parts.string(part, "refusal"))]
        case "file":
            return parts.openai_file(kind, part["file"] if isinstance(part.get("file"), dict) else {})
    if kind not in _VLLMS_PARTS:
        raise refused(kind, "a part must be text, image_url, video_url, audio_url, input_audio or file")
    return [part]


def _rewrite(message: Any) -> None:
    """Makes text of what vLLM would drop or not know, or refuses it."""
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        raise invalid("messages: each needs a role", "messages")
    for name in filter(message.get, _INSTEAD):
        raise refused(name, _INSTEAD[name])
    if message.get("tool_calls") and message["role"] != "assistant":
        raise refused("tool_calls", "only an assistant's message can have them")
    for call in objects(message.get("tool_calls")):
        if call["type"] != "function":
            raise refused(call["type"], _ONLY_FUNCTIONS)
    if isinstance(content := message.get("content"), list):
        content = message["content"] = parts.rewritten(content, _part)
    if refusal := message.pop("refusal", None):
        extended = [*content, text_part(refusal)] if isinstance(content, list) else None
        message["content"] = extended or parts.lines(content, refusal)


def read_messages(request: Request, kind: Any) -> Reading:
    """Reads a request as `kind`, which is any of vLLM's request classes that has chat's `messages`."""
    fields = request.fields
    if not (isinstance(messages := fields.get("messages"), list) and messages):
        raise invalid("messages must be a list of at least one message", "messages")
    _normalize(fields)
    media = take_media(messages)
    for message in messages:
        _rewrite(message)
    if fields.get("functions"):  # vLLM does not know this field, and would answer without the functions.
        raise refused("functions", "send tools", "functions")
    for tool in objects(fields.get("tools")):
        if tool.get("type", "function") != "function":
            raise refused(tool["type"], _ONLY_FUNCTIONS, "tools")
    body = validate(kind, fields)
    names = {"top_logprobs": "logprobs"} if request.typed else {"logprobs": "top_logprobs"}
    if "max_completion_tokens" in fields:
        names["max_tokens"] = "max_completion_tokens"
    if "response_format" in fields and "structured_outputs" not in fields:
        names["structured_outputs"] = "response_format"
    known = {*kind.model_fields, "cache_salt"}  # The salt scopes media ids, even where vLLM has no such field.
    return Reading(request, body, media, unknown_fields(fields, known), names)


def _continued_text(role: str, conversation: Sequence[Any]) -> str:
    """What `echo` means in chat: the last message, if the answer has its role."""
    last = conversation[-1] if conversation else None
    if not isinstance(last, dict) or last["role"] != role:
        return ""
    content = last.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)


class ChatReader(Reader):
    async def read(self, request: Request) -> Reading:
        return await paced(request.fields, lambda: read_messages(request, protocol.ChatCompletionRequest))

    async def render(self, reading: Reading) -> Rendered:
        body, serving = reading.body, self.serving
        conversation, prompt = await self._prompt(reading, body)
        role = serving.args.response_role if body.add_generation_prompt else body.messages[-1]["role"]
        echo = _continued_text(role, conversation) if body.echo else ""
        if body.stream or reading.request.typed:
            body.echo = False  # Echo would compute the prompt's logprobs, which such a reply does not have.
        hidden = bool(serving.online.parser) and not body.include_reasoning  # Tokens would spell out the reasoning.
        places = prompt.get("mm_placeholders") or {}
        shape = serving.reply_shape(
            body,
            role=role,
            logprobs=bool(body.logprobs),
            token_ids=bool(body.return_token_ids) and not hidden,
            prompt_text=prompt.get("prompt") if body.return_prompt_text else None,
            media_tokens={kind: sum(each.length for each in found) for kind, found in places.items() if found} or None,
        )
        # Reading `max_tokens` as an attribute warns that it is deprecated.
        asked = vars(body)["max_tokens"] if body.max_completion_tokens is None else body.max_completion_tokens
        return Rendered(prompt, asked, shape, echo, hide_logprobs=hidden)

    async def inspect(self, reading: Reading) -> Inspected:
        body = _AnyLength.model_construct(reading.body.model_fields_set, **dict(reading.body))
        _, prompt = await self._prompt(reading, body)
        return Inspected(prompt["prompt_token_ids"])

    async def _prompt(self, reading: Reading, body: Any) -> tuple[Any, Any]:
        if self.serving.online.use_harmony:
            harmony.check(reading.media, body.continue_final_message, "messages")
            body.messages = harmony.as_text(body.messages)
        conversation, (prompt,) = unwrap(await self.serving.online.render_chat(body))
        return conversation, prompt

    def parser_inputs(self, body: Any) -> dict[str, Any]:
        names = (body.model_fields_set & type(body).model_fields.keys()) - _NOT_FOR_PARSERS
        return {
            "fields": body.model_dump(mode="json", include=names),
            "earlier_calls": count_history_tool_calls(body),
            "grammar_from_parser": front.grammar_is_parsers(body),
        }

    def parser_request(self, inputs: Mapping[str, Any]) -> Any:
        call = {"id": "", "type": "function", "function": {"name": "", "arguments": "{}"}}
        messages = [{"role": "assistant", "tool_calls": [call] * inputs["earlier_calls"]}]
        request = protocol.ChatCompletionRequest.model_construct(**inputs["fields"], messages=messages)
        if request.tools:
            request.tools = [protocol.ChatCompletionToolsParam.model_validate(tool) for tool in request.tools]
        if isinstance(request.tool_choice, dict):
            request.tool_choice = protocol.ChatCompletionNamedToolChoiceParam.model_validate(request.tool_choice)
        front.set_grammar_is_parsers(request, inputs["grammar_from_parser"])
        return request
