"""The checks on a request that need no model."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from pdserve_engine import limits
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_engine.limits import at_most
from pdserve_proto.v1 import inference_pb2 as pb

_LISTS = {
    **dict.fromkeys(("stop", "stop_sequences"), (limits.STOP_STRINGS, "the number of stop strings")),
    "stop_token_ids": (limits.STOP_TOKENS, "the number of stop tokens"),
    "messages": (limits.MESSAGE_PARTS, "the number of messages"),
    "input": (limits.MESSAGE_PARTS, "the number of items"),
    "prompt": (limits.PROMPT_JSON_VALUES, "the number of tokens"),
    "tokens": (limits.PROMPT_JSON_VALUES, "the number of tokens"),
    **{
        name: (limits.LISTED_TOKENS, f"the size of {name}") for name in ("logit_bias", "allowed_token_ids", "bad_words")
    },
}
_LENGTHS = {
    "stop": "a stop string's length",
    "stop_sequences": "the length of one of stop_sequences",
    "bad_words": "a bad word's length",
}


def media_parts(request: pb.GenerateRequest) -> Iterator[tuple[pb.Part, pb.Media]]:
    """Each part that has media, with that media."""
    for message in request.chat.messages:
        for part in message.parts:
            if (kind := part.WhichOneof("content")) not in ("text", None):
                yield part, getattr(part, str(kind))


def choice_count(request: pb.GenerateRequest) -> int:
    return request.sampling.n if request.sampling.HasField("n") else 1


def check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise ServeError(Kind.TOO_LARGE, f"the request is over the limit of {limits.BODY_BYTES:,} bytes")


def check(request: pb.GenerateRequest) -> None:
    """Checks a request's protobuf fields. The router does so, and workers do too for callers that skip the router."""
    kind = request.WhichOneof("prompt")
    if not (kind == "body" or request.chat.messages or request.token_ids.ids or request.text):
        raise invalid("the prompt is empty", "messages" if kind == "chat" else "prompt")
    at_most(len(request.request_id), limits.REQUEST_ID_LENGTH, "the request id's length", "request_id")
    if choice_count(request) < 1:
        raise invalid("n must be at least 1", "n")
    at_most(choice_count(request), limits.N, "n", "n")
    if kind == "body":
        _check_body(request)
    else:
        _check_options(request)
    if kind == "chat":
        _check_chat(request)


def check_fields(fields: Mapping[str, Any]) -> None:
    """A worker's checks on a request of any form, before its engine reads it. Wrong types are the engine's to name."""
    for name, value in fields.items():
        if isinstance(value, list | dict):
            limit, what = _LISTS.get(name) or (limits.LIST_ITEMS, f"the size of {name[:100]}")
            at_most(len(value), limit, what, name[:100])
    _check_inner_lists(fields)
    for name, what in _LENGTHS.items():
        given = fields.get(name)
        for text in given if isinstance(given, list) else [given]:
            if isinstance(text, str):
                if not text:
                    raise invalid(f"{name} has an empty string", name)
                at_most(len(text), limits.STOP_LENGTH, what, name)


def _check_inner_lists(fields: Mapping[str, Any]) -> None:
    """Checks nested lists, since the engine would hold the GIL while it described each wrong item in a long one."""
    for name in ("documents", "vllm_xargs"):
        given = fields.get(name)
        values = given.values() if isinstance(given, dict) else given if isinstance(given, list) else ()
        inner = sum(len(value) for value in values if isinstance(value, list | dict))
        at_most(inner, limits.LIST_ITEMS, f"the number of values in {name}", name)
    constraint = fields.get("structured_outputs")
    choices = constraint.get("choice") if isinstance(constraint, dict) else None
    if isinstance(choices, list) and not set(map(type, choices)) <= {str}:
        raise invalid("structured_outputs.choice must be a list of strings", "structured_outputs")


def _check_body(request: pb.GenerateRequest) -> None:
    beside = [field.name for field, _ in (*request.ListFields(), *request.sampling.ListFields())]
    routing = ("body", "request_id", "model", "priority", "prompt_cache_key", "whole", "sampling", "n")
    if unread := [name for name in beside if name not in routing]:
        raise invalid(f"{unread[0]} cannot be set beside a body; put it in the body", unread[0])


def _check_options(request: pb.GenerateRequest) -> None:
    """Refuses numbers that JSON cannot hold, and lists that would take long to convert."""
    for field, value in request.sampling.ListFields():
        if field.name in _LISTS:
            at_most(len(value), *_LISTS[field.name], field.name)
        numbers = value.values() if field.name == "logit_bias" else [value] if isinstance(value, float) else []
        if not all(map(math.isfinite, numbers)):
            raise invalid(f"{field.name} must be a finite number", field.name)
    at_most(len(request.token_ids.ids), *_LISTS["prompt"], "token_ids")


def _check_chat(request: pb.GenerateRequest) -> None:
    chat = request.chat
    parts = sum(len(message.parts) or 1 for message in chat.messages)
    at_most(parts, limits.MESSAGE_PARTS, "the number of message parts", "messages")
    for message in chat.messages:
        if not message.role or any(part.WhichOneof("content") is None for part in message.parts):
            raise invalid("each message needs a role, and each of its parts some content", "messages")
    media = [item for _, item in media_parts(request)]
    at_most(len(media), limits.MEDIA_COUNT, "the number of media items", "messages")
    if any(item.WhichOneof("source") is None and not item.uuid for item in media):
        raise invalid("a media part has neither a URL nor data, nor the uuid that it was sent with earlier", "messages")
    longest = max((len(item.uuid) for item in media), default=0)
    at_most(longest, limits.MEDIA_ID_LENGTH, "the length of a media part's uuid", "messages")
    if chat.tool_choice not in pb.ToolChoice.values():
        raise invalid("tool_choice has an unknown value", "tool_choice")
    if bool(chat.tool_name) != (chat.tool_choice == pb.TOOL_CHOICE_NAMED):
        raise invalid("tool_name goes with TOOL_CHOICE_NAMED, and only with it", "tool_choice")
