"""Converts between the contract's messages and the engine's values."""

import asyncio
from collections.abc import Sequence
from typing import Any, cast

from google.protobuf.message import Message

from pdserve.validation import parse_json
from pdserve_engine.text import Delta, Logprobs, Pipeline
from pdserve_engine.types import Media, Modality, Output, Prompt, Request
from pdserve_proto.v1 import inference_pb2 as pb

_FINISH = {"stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH, "tool_calls": pb.FINISH_REASON_TOOL_CALLS}
_TOOL_CHOICE = {pb.TOOL_CHOICE_NONE: "none", pb.TOOL_CHOICE_AUTO: "auto", pb.TOOL_CHOICE_REQUIRED: "required"}
_CHAT_OPTIONS = (
    "parallel_tool_calls",
    "add_generation_prompt",
    "continue_final_message",
    "reasoning_effort",
    "include_reasoning",
)


def _set_fields(message: Message, names: Sequence[str] | None = None) -> dict[str, Any]:
    """The contract's field names are the engine's option names."""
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
        return Request(request.text or list(request.token_ids.ids), None, options)
    media: list[Media] = []
    return Request(None, _chat(request.chat, media), options, media)


def _constraint(constraint: pb.Constraint) -> dict[str, Any]:
    kind = constraint.WhichOneof("kind")
    if kind == "json_schema":
        return {"json": parse_json(constraint.json_schema, "the JSON schema")}
    if kind == "choice":
        return {"choice": list(constraint.choice.values)}
    return _set_fields(constraint)


def _chat(chat: pb.Chat, media: list[Media]) -> dict[str, Any]:
    fields = _set_fields(chat, _CHAT_OPTIONS)
    fields["messages"] = [_message(message, media) for message in chat.messages]
    if chat.continue_final_message:
        fields.setdefault("add_generation_prompt", False)
    if chat.template_kwargs_json:
        fields["chat_template_kwargs"] = parse_json(chat.template_kwargs_json, "chat_template_kwargs")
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
        fields["parameters"] = parse_json(tool.parameters_json, "a tool's parameters")
    return fields


def _message(message: pb.Message, media: list[Media]) -> dict[str, Any]:
    fields = _set_fields(message, ("role", "name", "tool_call_id", "reasoning"))
    parts: list[dict[str, Any]] = []
    for part in message.parts:
        kind = part.WhichOneof("content")
        if kind == "text":
            parts.append({"type": "text", "text": part.text})
        else:
            item = getattr(part, str(kind))
            parts.append({"media": len(media)})
            media.append(Media(cast(Modality, kind), item.url if item.HasField("url") else item.data))
    fields["content"] = parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts or None
    if message.tool_calls:
        fields["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
    return fields


def _logprobs(entry: Logprobs, alternatives: int) -> pb.TokenLogprobs:
    row = [
        pb.Logprob(token_id=candidate.token_id, text=text, logprob=candidate.logprob, rank=candidate.rank)
        for candidate, text in zip(entry.row, entry.texts, strict=True)
    ]
    # The chosen token loses a tie: if it were among the likeliest, the row would be one shorter.
    ranked = sorted((each for each in (*row[1:], row[0]) if each.rank), key=lambda each: each.rank)
    return pb.TokenLogprobs(chosen=row[0], top=ranked[:alternatives])


async def prompt_info(prompt: Prompt, first: Output, pipeline: Pipeline) -> pb.PromptInfo:
    info = pb.PromptInfo(token_ids=prompt.token_ids, cached_tokens=first.cached_tokens, echo=prompt.echo)
    if (alternatives := prompt.plan.prompt_logprobs) is not None:
        for entry in pipeline.prompt_logprobs(prompt.token_ids, first.prompt_rows):
            info.logprobs.append(_logprobs(entry, alternatives))
            if len(info.logprobs) % 64 == 0:  # A long prompt takes seconds, and heartbeats must go on.
                await asyncio.sleep(0)
    return info


def fill_delta(target: pb.ChoiceDelta, index: int, delta: Delta, prompt: Prompt, pipeline: Pipeline) -> None:
    """Runs for every token, so it writes in place and touches only what is set."""
    target.token_ids.extend(delta.token_ids)
    target.text = delta.text
    if index:
        target.index = index
    if delta.reasoning:
        target.reasoning = delta.reasoning
    for call in delta.tool_calls:
        target.tool_calls.add(index=call.index, id=call.id, name=call.name, arguments=call.arguments)
    for entry in delta.logprobs:
        target.logprobs.append(_logprobs(entry, prompt.plan.logprobs or 0))
    if delta.finish:
        target.finish_reason = _FINISH[delta.finish]
        if isinstance(delta.stop_reason, str):
            target.stop_string = delta.stop_reason
        elif delta.stop_reason is not None:
            target.stop_token_id = delta.stop_reason
        target.usage.prompt_tokens = len(prompt.token_ids)
        target.usage.completion_tokens = len(pipeline.token_ids)
        if (reasoning_tokens := pipeline.reasoning_tokens()) is not None:
            target.usage.reasoning_tokens = reasoning_tokens
