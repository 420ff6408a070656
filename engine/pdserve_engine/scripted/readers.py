"""How the scripted engine reads a request. It stands in for vLLM's request classes, and knows far fewer fields."""

import secrets
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from pdserve_engine.errors import invalid
from pdserve_engine.requests.bodies import objects, take_media, unknown_fields
from pdserve_engine.requests.outlines import CallForm, MessageOutline, ReplyShape, ResponseOutline
from pdserve_engine.types import Reading, Request

CONTEXT = 65536

_Count = Annotated[int, Meta(ge=0, lt=2**31)]


class _Message(Struct):
    role: str
    content: str | list[str | dict[str, Any]] | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


_FLAGS = (
    "stream",
    "echo",
    "ignore_eos",
    "include_stop_str_in_output",
    "return_token_ids",
    "return_tokens_as_token_ids",
)
_COUNTS = ("n", "max_tokens", "max_completion_tokens", "min_tokens", "top_logprobs", "prompt_logprobs")
_READ: dict[str, Any] = {
    **dict.fromkeys(_FLAGS, bool),
    **dict.fromkeys(_COUNTS, _Count),
    "prompt": str | list[_Count],
    "tokens": list[_Count],
    "messages": Annotated[list[_Message], Meta(min_length=1)],
    "logprobs": _Count | bool,
    "seed": Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)],
    "temperature": Annotated[float, Meta(ge=0)],
    "stop": str | list[str],
    "stop_token_ids": list[_Count],
    "stream_options": _StreamOptions,
    "cache_salt": str,
}
# The scripted engine accepts these fields and does nothing with them.
_UNREAD = (
    *("model", "user", "priority", "request_id", "top_p", "top_k", "min_p", "logit_bias", "allowed_token_ids"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "bad_words", "tools", "tool_choice"),
    *("response_format", "structured_outputs", "chat_template_kwargs", "mm_processor_kwargs", "media_io_kwargs"),
)


class Script(Struct, frozen=True):
    prompt: str | list[int]
    options: Mapping[str, Any]
    """The request's options, under the names that a completion request has for them."""
    reply: Callable[[list[int]], Any]
    """Gives what the router needs for the reply, from the prompt's tokens."""


def _options(fields: Mapping[str, Any], needed: str) -> dict[str, Any]:
    if not fields.get(needed) and needed != "tokens":
        raise invalid(f"the {needed} field is missing or empty", needed)
    options = {}
    for name in filter(_READ.__contains__, fields):
        try:
            options[name] = msgspec.convert(fields[name], _READ[name], strict=False)
        except msgspec.ValidationError as error:
            raise invalid(f"{name}: {error}", name) from None
    if fields.get("stream_options") and not options.get("stream"):
        raise invalid("stream_options needs stream to be true", "stream_options")
    return options


def _text(message: _Message) -> str:
    parts = message.content if isinstance(message.content, list) else [message.content or ""]
    return "".join(part if isinstance(part, str) else str(part.get("text", "")) for part in parts)


def _shape(options: Mapping[str, Any]) -> Callable[[list[int]], ReplyShape]:
    usage, token_ids = options.get("stream_options", _StreamOptions()), options.get("return_token_ids", False)
    return lambda _: ReplyShape(
        echo=options.get("echo", False),
        logprobs="logprobs" in options,
        tokens_as_ids=options.get("return_tokens_as_token_ids", False),
        token_ids=token_ids,
        prompt_token_ids=token_ids,
        final_usage=bool(usage.include_usage),
        running_usage=bool(usage.include_usage and usage.continuous_usage_stats),
        prompt_details=True,
    )


def _reading(request: Request, script: Script) -> Reading:
    messages = request.fields["messages"] if "messages" in script.options else ()
    return Reading(request, script, take_media(messages), unknown_fields(request.fields, (*_READ, *_UNREAD)))


def chat(request: Request) -> Reading:
    options: dict[str, Any] = _options(request.fields, "messages") | {"echo": False}
    if options.pop("logprobs", False):
        options["logprobs"] = options.get("top_logprobs", 0)
    elif options.get("top_logprobs"):
        raise invalid("top_logprobs needs logprobs to be true", "top_logprobs")
    names = {"max_tokens": "max_completion_tokens"} if "max_completion_tokens" in options else {}
    options |= {ours: options[theirs] for ours, theirs in names.items()}
    script = Script("\n".join(map(_text, options["messages"])), options, _shape(options))
    return msgspec.structs.replace(_reading(request, script), names=names)


def completions(request: Request) -> Reading:
    options: dict[str, Any] = ({} if request.typed else {"max_tokens": 16}) | _options(request.fields, "prompt")
    if "logprobs" in options:
        options["logprobs"] = int(options["logprobs"])
    return _reading(request, Script(options["prompt"], options, _shape(options)))


def _replying(reading: Reading, reply: Callable[[list[int]], Any]) -> Reading:
    return msgspec.structs.replace(reading, body=msgspec.structs.replace(reading.body, reply=reply))


def tokenize(request: Request) -> Reading:
    reading = (chat if "messages" in request.fields else completions)(request)
    return _replying(reading, lambda ids: {"count": len(ids), "max_model_len": CONTEXT, "tokens": ids})


def detokenize(request: Request) -> Reading:
    tokens = _options(request.fields, "tokens").get("tokens", [])
    text = bytes(token for token in tokens if token < 256).decode(errors="replace")
    return _reading(request, Script(tokens, {}, lambda _: {"prompt": text}))


def chat_render(request: Request) -> Reading:
    return _replying(chat(request), lambda ids: {"token_ids": ids})


def _as_chat(request: Request, names: Mapping[str, str], system: str, **more: Any) -> Reading:
    """Reads another dialect as chat. `names` maps some of chat's fields to that dialect's names for them."""
    given = request.fields
    fields = {name: value for name, value in given.items() if name not in (*names.values(), system, "include")}
    fields |= {ours: given[theirs] for ours, theirs in names.items() if theirs in given}
    if isinstance(turns := fields.get("messages"), str):
        fields["messages"] = turns = [{"role": "user", "content": turns}]
    if system in given and isinstance(turns, list):
        fields["messages"] = [{"role": "system", "content": given[system]}, *turns]
    return msgspec.structs.replace(chat(Request(request.dialect, fields | more)), request=request, names=names)


def responses(request: Request) -> Reading:
    names = {"messages": "input", "max_tokens": "max_output_tokens"}
    reading = _as_chat(request, names, "instructions", logprobs="include" in request.fields)
    tools = [tool for tool in objects(request.fields.get("tools")) if tool.get("type") == "custom"]
    calls = {str(tool.get("name")): CallForm("custom_tool_call", str(tool.get("name"))) for tool in tools}
    response = {"id": "resp_" + secrets.token_hex(8), "object": "response", "status": "in_progress", "output": []}
    return _replying(reading, lambda _: ResponseOutline(response, calls))


def messages(request: Request) -> Reading:
    for turn in objects(request.fields.get("messages")):
        for block in objects(turn.get("content")):
            for source in objects([block.pop("source", None)]):
                url = source.get("url", f"data:;base64,{source.get('data')}")
                block |= {"text": source.get("data", "")} if block.get("type") == "document" else {"image_url": url}
                block.pop("type", None)
    return _replying(_as_chat(request, {"stop": "stop_sequences"}, "system"), lambda _: MessageOutline())


def count_tokens(request: Request) -> Reading:
    return _replying(messages(request), lambda ids: {"input_tokens": len(ids)})


READERS: dict[str, Callable[[Request], Reading]] = {
    "chat": chat,
    "completions": completions,
    "responses": responses,
    "messages": messages,
    "count_tokens": count_tokens,
    "tokenize": tokenize,
    "detokenize": detokenize,
    "chat_render": chat_render,
}
