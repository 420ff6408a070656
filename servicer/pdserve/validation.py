"""The checks on a request that need no model. The router makes them, and so do workers for direct callers."""

import math
from collections.abc import Iterator
from typing import Any

import msgspec

from pdserve_engine import limits
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_engine.limits import at_most
from pdserve_proto.v1 import inference_pb2 as pb


def parse_json(text: str | bytes, what: str) -> dict[str, Any]:
    """Reads a JSON object of bounded depth."""
    too_deep = invalid(f"{what} is nested deeper than the limit of {limits.JSON_DEPTH} levels")
    try:
        value = msgspec.json.decode(text)
    except RecursionError:
        raise too_deep from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise invalid(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise invalid(f"{what} must be a JSON object")
    level: list[Any] = [value]
    for _ in range(limits.JSON_DEPTH):
        children = (child for node in level for child in (node.values() if type(node) is dict else node))
        if not (level := [child for child in children if type(child) in (dict, list)]):
            return value
    raise too_deep


def media_parts(request: pb.GenerateRequest) -> Iterator[pb.Media]:
    for message in request.chat.messages:
        for part in message.parts:
            if (kind := part.WhichOneof("content")) not in ("text", None):
                yield getattr(part, str(kind))


def has_media(request: pb.GenerateRequest) -> bool:
    return next(media_parts(request), None) is not None


def choice_count(request: pb.GenerateRequest) -> int:
    return request.sampling.n if request.sampling.HasField("n") else 1


def check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise ServeError(Kind.TOO_LARGE, f"the request is over the limit of {limits.BODY_BYTES:,} bytes")


def check(request: pb.GenerateRequest) -> None:
    kind = request.WhichOneof("prompt")
    if kind is None or not (request.chat.messages or request.token_ids.ids or request.text):
        raise invalid("the prompt is empty", "messages" if kind == "chat" else "prompt")
    at_most(len(request.request_id), limits.REQUEST_ID_LENGTH, "the request id's length", "request_id")
    _check_sampling(request)
    if kind == "chat":
        _check_chat(request)


def _check_sampling(request: pb.GenerateRequest) -> None:
    sampling = request.sampling
    if choice_count(request) < 1:
        raise invalid("n must be at least 1", "n")
    at_most(choice_count(request), limits.N, "n", "n")
    fewest = 0 if request.output.echo and not request.HasField("chat") else 1
    if sampling.HasField("max_tokens") and sampling.max_tokens < fewest:
        raise invalid(f"max_tokens must be at least {fewest}", "max_tokens")
    at_most(len(sampling.stop), limits.STOP_STRINGS, "the number of stop strings", "stop")
    for stop in sampling.stop:
        if not stop:
            raise invalid("a stop string is empty", "stop")
        at_most(len(stop), limits.STOP_LENGTH, "a stop string's length", "stop")
    for name in ("logit_bias", "allowed_token_ids", "bad_words"):
        at_most(len(getattr(sampling, name)), limits.LISTED_TOKENS, f"the size of {name}", name)
    at_most(len(sampling.stop_token_ids), limits.STOP_TOKENS, "the number of stop tokens", "stop_token_ids")
    at_most(max(map(len, sampling.bad_words), default=0), limits.STOP_LENGTH, "a bad word's length", "bad_words")
    for field, value in sampling.ListFields():
        numbers = value.values() if field.name == "logit_bias" else [value] if isinstance(value, float) else []
        if not all(map(math.isfinite, numbers)):
            raise invalid(f"{field.name} must be a finite number", field.name)
    for name in ("logprobs", "prompt_logprobs"):
        if getattr(request.output, name) < 0:
            raise invalid(f"{name} must not be negative", name)


def _check_chat(request: pb.GenerateRequest) -> None:
    chat = request.chat
    parts = sum(len(message.parts) or 1 for message in chat.messages)
    at_most(parts, limits.MESSAGE_PARTS, "the number of message parts", "messages")
    for message in chat.messages:
        if not message.role or any(part.WhichOneof("content") is None for part in message.parts):
            raise invalid("each message needs a role, and each of its parts some content", "messages")
    media = list(media_parts(request))
    at_most(len(media), limits.MEDIA_COUNT, "the number of media items", "messages")
    if any(item.WhichOneof("source") is None for item in media):
        raise invalid("a media part has neither a URL nor data", "messages")
    if chat.tool_choice not in pb.ToolChoice.values():
        raise invalid("tool_choice has an unknown value", "tool_choice")
    if bool(chat.tool_name) != (chat.tool_choice == pb.TOOL_CHOICE_NAMED):
        raise invalid("tool_name goes with TOOL_CHOICE_NAMED, and only with it", "tool_choice")
