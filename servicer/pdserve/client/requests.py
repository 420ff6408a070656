"""Builds a request from keywords. A keyword that is a field of the contract is found there, and is not listed here."""

import contextlib
import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from pdserve.client import messages as convert
from pdserve.client.messages import Fields, Sources
from pdserve_proto.v1 import inference_pb2 as pb

Writer = Callable[[Any], Fields]
"""Gives the fields of a `GenerateRequest` that an option's value stands for."""

CONSTRAINTS = ("json_schema", "json_object", "regex", "choices", "grammar", "structural_tag")
_TURN_KEYWORDS = ("images", "videos", "audio", "system", "messages", "tool_results")


def _listed(value: Any) -> Any:
    """Refuses one item in place of a list, since a string or a dict would be taken apart."""
    if isinstance(value, str | Mapping):
        raise TypeError(f"give a list, not a {type(value).__name__}")
    return value


def _tool_choice(value: Any) -> Fields:
    if value in ("none", "auto", "required"):
        return {"tool_choice": f"TOOL_CHOICE_{value.upper()}"}
    name = value if isinstance(value, str) else convert.function(value, "the choice")["name"]
    return {"tool_choice": pb.TOOL_CHOICE_NAMED, "tool_name": name}


def _logit_bias(value: Any) -> Fields:
    """OpenAI's form has its token ids as strings."""
    biases = {int(token) if isinstance(token, str) else token: bias for token, bias in dict(value).items()}
    return {"sampling": {"logit_bias": biases}}


def _same_name(within: str | None, name: str) -> Writer:
    return lambda value: {within: {name: value}} if within else {name: value}


def _strings(name: str) -> Writer:
    return lambda value: {"sampling": {name: [value] if isinstance(value, str) else value}}


_SAME_NAMES: Mapping[str | None, Iterable[str]] = {
    None: ("model", "priority", "request_id", "cache_salt", "prompt_cache_key", "add_special_tokens", "whole"),
    "sampling": pb.SamplingOptions.DESCRIPTOR.fields_by_name,
    "output": pb.OutputOptions.DESCRIPTOR.fields_by_name,
    "chat": set(pb.Chat.DESCRIPTOR.fields_by_name) - {"messages", "tool_name", "template_kwargs_json"},
    "constraint": ("regex", "grammar"),
}
OPTIONS: Mapping[str, Writer] = {
    **{name: _same_name(within, name) for within, names in _SAME_NAMES.items() for name in names},
    "stop": _strings("stop"),
    "bad_words": _strings("bad_words"),
    "logit_bias": _logit_bias,
    "tools": lambda value: {"chat": {"tools": [convert.tool(each) for each in _listed(value)]}},
    "tool_choice": lambda value: {"chat": _tool_choice(value)},
    "chat_template_kwargs": lambda value: {"chat": {"template_kwargs_json": convert.json_text(value)}},
    "json_schema": lambda value: {"constraint": {"json_schema": convert.json_text(value)}},
    "json_object": lambda value: {} if value is False else {"constraint": {"json_object": value}},
    "choices": lambda value: {"constraint": {"choice": {"values": _listed(value)}}},
    "structural_tag": lambda value: {"constraint": {"structural_tag": convert.json_text(value)}},
}


@contextlib.contextmanager
def _naming(option: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{option}: {error}") from None


def _given(options: Fields) -> dict[str, Any]:
    """The options that have a value. A wrong name is refused even if it has none."""
    for name in options:
        if name in _TURN_KEYWORDS:
            raise TypeError(f"{name!r} belongs to one turn, not to the whole conversation")
        if name not in OPTIONS:
            close = difflib.get_close_matches(name, [*OPTIONS, *_TURN_KEYWORDS], n=1, cutoff=0.7)
            raise TypeError(f"a request has no option {name!r}" + "".join(f"; did you mean {x!r}?" for x in close))
    return {name: value for name, value in options.items() if value is not None}


def with_options(options: Fields) -> pb.GenerateRequest:
    """A request that lacks only its prompt."""
    request, options = pb.GenerateRequest(), _given(options)
    if len(formats := [name for name in CONSTRAINTS if options.get(name, False) is not False]) > 1:
        raise ValueError(f"an answer can have one format, so give only one of {' and '.join(formats)}")
    for name, value in options.items():
        with _naming(name):
            request.MergeFrom(pb.GenerateRequest(**OPTIONS[name](value)))
    return request


def checked(request: pb.GenerateRequest, what: str = "the request") -> pb.GenerateRequest:
    if not isinstance(request, pb.GenerateRequest):
        raise TypeError(f"{what} is a {type(request).__name__}: make it with `chat`")
    return request


def history(system: str | None, messages: Iterable[pb.Message | Fields] | None) -> list[pb.Message]:
    with _naming("system"):
        first = [] if system is None else [pb.Message(role="system", parts=[pb.Part(text=system)])]
    with _naming("messages"):
        return first + [convert.message(each) for each in _listed(() if messages is None else messages)]


def chat(
    text: str | None = None,
    *,
    images: Sources | None = (),
    videos: Sources | None = (),
    audio: Sources | None = (),
    system: str | None = None,
    messages: Iterable[pb.Message | Fields] | None = (),
    tool_results: Fields | None = None,
    **options: Any,
) -> pb.GenerateRequest:
    """A chat request: `system`, the earlier `messages`, their `tool_results`, and the user's media and `text`.

    Other keywords are the request's options, such as `model`, `max_tokens`, `tools` and `json_schema`. The gRPC guide
    lists them. Any keyword that is None counts as not given.
    """
    request, turns = with_options(options), history(system, messages)
    if tool_results is not None:
        with _naming("tool_results"):
            turns += convert.tool_results(tool_results, turns)
    parts = []
    for name, sources in {"images": images, "videos": videos, "audio": audio}.items():
        with _naming(name):
            parts += convert.media_parts(name.removesuffix("s"), () if sources is None else sources)
    with _naming("text"):
        parts += [] if text is None else [pb.Part(text=text)]
    if not (parts or turns):
        raise TypeError("a chat needs text, media or messages")
    request.chat.messages.extend(turns + [pb.Message(role="user", parts=parts)] * bool(parts))
    return request
