"""Writes a typed request as the fields that an HTTP caller would have sent, so that one reader takes both."""

from collections.abc import Sequence
from typing import Any

from google.protobuf.message import Message

from pdserve.contract import json_text
from pdserve_engine.types import Request
from pdserve_proto.v1 import inference_pb2 as pb

_TOOL_CHOICE = {pb.TOOL_CHOICE_NONE: "none", pb.TOOL_CHOICE_AUTO: "auto", pb.TOOL_CHOICE_REQUIRED: "required"}
_CHAT_OPTIONS = (
    "parallel_tool_calls",
    "add_generation_prompt",
    "continue_final_message",
    "reasoning_effort",
    "include_reasoning",
)


def _set_fields(message: Message, names: Sequence[str] | None = None) -> dict[str, Any]:
    """A message's fields that are set. Their names in the contract are the engine's names for those options."""
    return {field.name: value for field, value in message.ListFields() if names is None or field.name in names}


def to_request(request: pb.GenerateRequest) -> Request:
    options = _set_fields(request.sampling) | _set_fields(request.output)
    for name, value in options.items():
        if name == "logit_bias":
            options[name] = {str(token_id): bias for token_id, bias in value.items()}
        elif not isinstance(value, int | float):
            options[name] = list(value)
    options |= _set_fields(request, ("cache_salt", "add_special_tokens"))
    if constraint := _constraint(request.constraint):
        options["structured_outputs"] = constraint
    if not request.HasField("chat"):
        return Request("completions", {**options, "prompt": request.text or list(request.token_ids.ids)}, typed=True)
    if "logprobs" in options:
        options |= {"logprobs": True, "top_logprobs": options["logprobs"]}
    return Request("chat", options | _chat(request.chat), typed=True)


def _constraint(constraint: pb.Constraint) -> dict[str, Any]:
    kind = constraint.WhichOneof("kind")
    if kind == "json_schema":
        return {"json": json_text.parse(constraint.json_schema.encode(), "the JSON schema")}
    if kind == "choice":
        return {"choice": list(constraint.choice.values)}
    return _set_fields(constraint)


def _chat(chat: pb.Chat) -> dict[str, Any]:
    fields = _set_fields(chat, _CHAT_OPTIONS)
    fields["messages"] = [_message(message) for message in chat.messages]
    if chat.template_kwargs_json:
        fields["chat_template_kwargs"] = json_text.parse(chat.template_kwargs_json.encode(), "chat_template_kwargs")
    if chat.tools:
        fields["tools"] = [{"type": "function", "function": _function(tool)} for tool in chat.tools]
    if chat.tool_choice == pb.TOOL_CHOICE_NAMED:
        fields["tool_choice"] = {"type": "function", "function": {"name": chat.tool_name}}
    elif chat.tool_choice:
        fields["tool_choice"] = _TOOL_CHOICE[chat.tool_choice]
    return fields


def _function(tool: pb.Tool) -> dict[str, Any]:
    fields = _set_fields(tool, ("name", "description", "strict"))
    if tool.parameters_json:
        fields["parameters"] = json_text.parse(tool.parameters_json.encode(), "a tool's parameters")
    return fields


def _message(message: pb.Message) -> dict[str, Any]:
    fields = _set_fields(message, ("role", "name", "tool_call_id", "reasoning"))
    parts: list[dict[str, Any]] = []
    for part in message.parts:
        kind = part.WhichOneof("content")
        if kind == "text":
            parts.append({"type": "text", "text": part.text})
        else:
            item = getattr(part, str(kind))
            source = getattr(item, form) if (form := item.WhichOneof("source")) else None
            parts.append({"type": f"{kind}_url", f"{kind}_url": source, "uuid": item.uuid})
    fields["content"] = parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts or None
    if message.tool_calls:
        fields["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
    return fields
