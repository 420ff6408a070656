"""Writes a chat's messages, media and tools, given in plain Python and in OpenAI's forms, as protobuf messages."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pdserve_proto.v1 import inference_pb2 as pb

Source = str | bytes | Path
"""A URL, a file's bytes, or a file to read."""

Sources = Source | Iterable[Source]
Fields = Mapping[str, Any]


def json_text(value: Any) -> str:
    """A value as JSON. A string is taken to be JSON already, and a pydantic model stands for its schema."""
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)


def _fields(given: Any, what: str, *names: str) -> dict[str, Any]:
    """The fields that have a value. The first of `names` is required, and the others are allowed."""
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict, not {type(given).__name__}")
    fields = {name: value for name, value in given.items() if value is not None and value != []}
    if unknown := [name for name in fields if name not in names]:
        raise ValueError(f"{what} has no field {unknown[0]!r}; it has {', '.join(names)}")
    if names[0] not in fields:
        raise ValueError(f"{what} needs the field {names[0]!r}")
    return fields


def function(given: Any, what: str, *more: str) -> dict[str, Any]:
    """A function's fields, which stand under "function" in chat completions and beside the type in Responses."""
    if isinstance(given, Mapping):
        given = dict(given)
        if (kind := given.pop("type", "function")) != "function":
            raise ValueError(f"{what} must have the type 'function', not {kind!r}")
        given |= given.pop("function", {})
    return _fields(given, what, "name", *more)


def tool(given: pb.Tool | Fields) -> pb.Tool:
    if isinstance(given, pb.Tool):
        return given
    fields = function(given, "a tool", "description", "parameters", "strict")
    return pb.Tool(parameters_json=json_text(fields.pop("parameters", "")), **fields)


def _call(given: Fields) -> pb.ToolCall:
    fields = function(given, "a tool call", "id", "arguments", "index")
    return pb.ToolCall(arguments=json_text(fields.pop("arguments", {})), **fields)


def _media(source: Source) -> pb.Media:
    if isinstance(source, str):
        if ":" not in source:
            raise ValueError(f"a string has to be a URL; for a file, give Path({source[:100]!r})")
        return pb.Media(url=source)
    return pb.Media(data=source.read_bytes() if isinstance(source, Path) else source)


def media_parts(kind: str, sources: Sources) -> list[pb.Part]:
    """`kind` is "image", "video" or "audio"."""
    each = [sources] if isinstance(sources, str | bytes | Path) else sources
    return [pb.Part(**dict[str, Any]({kind: _media(source)})) for source in each]


def _part(given: str | Fields) -> pb.Part:
    if isinstance(given, str):
        return pb.Part(text=given)
    kind = given.get("type") if isinstance(given, Mapping) else None
    if kind not in ("text", "image_url", "video_url", "audio_url", "input_audio"):
        raise ValueError(f"a part's type must be text, image_url, video_url, audio_url or input_audio, not {kind!r}")
    if kind == "text":
        return pb.Part(text=_fields(given, "a text part", "text", "type")["text"])
    fields = _fields(given, "a media part", kind, "type", "uuid")
    source = fields[kind]
    if kind == "input_audio":
        source = f"data:audio;base64,{_fields(source, kind, 'data', 'format')['data']}"
    elif isinstance(source, Mapping):
        source = _fields(source, kind, "url", "detail")["url"]  # As over HTTP, `detail` is only a hint.
    name = kind.removeprefix("input_").removesuffix("_url")
    (part,) = media_parts(name, [source])
    getattr(part, name).uuid = fields.get("uuid", "")
    return part


def message(given: pb.Message | Fields) -> pb.Message:
    if isinstance(given, pb.Message):
        return given
    fields = _fields(given, "a message", "role", "content", "name", "tool_calls", "tool_call_id", "reasoning")
    content, calls = fields.pop("content", ()), fields.pop("tool_calls", ())
    parts = [content] if isinstance(content, str | Mapping) else content
    return pb.Message(parts=map(_part, parts), tool_calls=map(_call, calls), **fields)


def tool_results(results: Fields, earlier: Sequence[pb.Message]) -> list[pb.Message]:
    """A message for each call of the last message, in the calls' order, since many templates show no ids."""
    if not isinstance(results, Mapping):
        raise TypeError("give a dict from each call's id to its result")
    ids = [call.id for call in earlier[-1].tool_calls] if earlier else []
    if set(results) != set(ids):
        raise ValueError(f"there are results for {list(results)}, but the last message has the calls {ids}")
    return [pb.Message(role="tool", tool_call_id=each, parts=[pb.Part(text=json_text(results[each]))]) for each in ids]
