"""Turns an OpenAI request body into the contract's requests."""

import codecs
import re
from typing import Any, TypeVar

import msgspec

from pdserve.openai import schema
from pdserve.validation import parse_json
from pdserve_engine import limits
from pdserve_engine.errors import ServeError, invalid
from pdserve_proto.v1 import inference_pb2 as pb

B = TypeVar("B", bound=schema.Body)

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default, and vLLM's.
_MARKS = ((codecs.BOM_UTF8, "utf-8-sig"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))
_CHARSETS = re.compile(r"utf-?(16|32)(-?[lb]e)?|iso-8859-\d+|latin-?1|windows-125\d", re.IGNORECASE)


def _as_text(data: bytes, charset: str | None) -> str | bytes:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None and charset and _CHARSETS.fullmatch(charset):
        # Some clients name their platform's charset and send UTF-8 all the same.
        is_utf8 = b"\0" not in data[:4] and data.decode(errors="ignore").encode() == data
        encoding = None if is_utf8 else charset
    try:
        return data.decode(encoding) if encoding else data
    except (UnicodeError, LookupError):
        raise invalid(f"the body is not valid {encoding}") from None


def read_body(data: bytes, charset: str | None, kind: type[B]) -> B:
    fields = {}
    for name, value in parse_json(_as_text(data, charset), "the body").items():
        if name in kind.__struct_fields__ and value is not None:
            fields[name] = value
        elif value is not None and name not in schema.BOOKKEEPING and value != schema.NEUTRAL.get(name):
            raise invalid(f"the field {name[:100]!r} is not supported", name[:100])
    try:
        body = msgspec.convert(fields, kind, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        raise _mismatch(error) from None
    if body.stream_options and not body.stream:
        raise invalid("stream_options needs stream to be true", "stream_options")
    if body.stream and body.prompt_logprobs is not None:
        raise invalid("prompt_logprobs is not available when stream is true", "prompt_logprobs")
    return body


def _mismatch(error: msgspec.ValidationError) -> ServeError:
    message = str(error).replace("`$.", "`")
    named = re.search(r" (?:at|in) `(\w+)[^`]*`$|required field `(\w+)`$", message)
    return invalid(message[:500], (named[1] or named[2]) if named else "")


def _json(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _same_names(body: schema.Body, message: Any, leave_out: str) -> dict[str, Any]:
    return {name: getattr(body, name) for name in message.DESCRIPTOR.fields_by_name if name != leave_out}


def _shared(body: schema.Body, request_id: str, logprobs: int | None) -> pb.GenerateRequest:
    sampling = _same_names(body, pb.SamplingOptions, "stop")
    if body.max_completion_tokens is not None:
        sampling["max_tokens"] = body.max_completion_tokens
    stop = body.stop if isinstance(body.stop, list) else [body.stop] if body.stop else None
    return pb.GenerateRequest(
        request_id=request_id,
        model=body.model,
        sampling=pb.SamplingOptions(**sampling, stop=stop),
        output=pb.OutputOptions(**_same_names(body, pb.OutputOptions, "logprobs"), logprobs=logprobs),
        constraint=_constraint(body),
        cache_salt=body.cache_salt,
        prompt_cache_key=body.prompt_cache_key,
        add_special_tokens=body.add_special_tokens,
    )


def _constraint(body: schema.Body) -> pb.Constraint | None:
    given = msgspec.structs.asdict(body.structured_outputs) if body.structured_outputs else {}
    kinds = [(name, value) for name, value in given.items() if value is not None]
    wanted = body.response_format
    if wanted and wanted.type == "json_object":
        kinds.append(("json_object", True))
    elif wanted and wanted.type == "json_schema":
        if not wanted.json_schema or wanted.json_schema.schema is None:
            raise invalid("a response_format of type json_schema needs json_schema.schema", "response_format")
        kinds.append(("json", wanted.json_schema.schema))
    if len(kinds) > 1 or (given and not kinds):
        raise invalid("give exactly one constraint in response_format or structured_outputs", "structured_outputs")
    if not kinds:
        return None
    name, value = kinds[0]
    if name == "json":
        return pb.Constraint(json_schema=_json(value))
    return pb.Constraint(**{name: pb.Strings(values=value) if name == "choice" else value})  # type: ignore[arg-type]


def from_completion(body: schema.CompletionBody, request_id: str) -> list[pb.GenerateRequest]:
    shared = _shared(body, request_id, body.logprobs)
    if not shared.sampling.HasField("max_tokens"):
        shared.sampling.max_tokens = _COMPLETION_MAX_TOKENS
    given = body.prompt
    prompts = given if given and isinstance(given, list) and isinstance(given[0], str | list) else [given]
    limits.at_most(len(prompts), limits.PROMPTS, "the number of prompts", "prompt")
    limits.at_most(len(prompts) * shared.ByteSize(), limits.BODY_BYTES, "prompts times the options' bytes")
    try:
        checked = msgspec.convert(prompts, list[str | list[schema.TokenId]])
    except msgspec.ValidationError:
        raise invalid("prompt must be text, token ids, or a list of either", "prompt") from None
    requests = []
    for prompt in checked:
        request = (
            pb.GenerateRequest(text=prompt)
            if isinstance(prompt, str)
            else pb.GenerateRequest(token_ids={"ids": prompt})
        )
        request.MergeFrom(shared)
        requests.append(request)
    return requests


def from_chat(body: schema.ChatBody, request_id: str) -> list[pb.GenerateRequest]:
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs needs logprobs to be true", "top_logprobs")
    request = _shared(body, request_id, body.top_logprobs if body.logprobs else None)
    chat = request.chat
    chat.MergeFrom(
        pb.Chat(
            parallel_tool_calls=body.parallel_tool_calls,
            template_kwargs_json=_json(body.chat_template_kwargs) if body.chat_template_kwargs else None,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            reasoning_effort=body.reasoning_effort,
            include_reasoning=body.include_reasoning,
        )
    )
    limits.at_most(len(body.messages), limits.MESSAGE_PARTS, "the number of messages", "messages")
    for message in body.messages:
        _add_message(chat, message)
    for tool in body.tools or ():
        function = tool.function
        parameters = None if function.parameters is None else _json(function.parameters)
        chat.tools.add(
            name=function.name, description=function.description, parameters_json=parameters, strict=function.strict
        )
    if isinstance(body.tool_choice, schema.Tool):
        chat.tool_choice, chat.tool_name = pb.TOOL_CHOICE_NAMED, body.tool_choice.function.name
    elif body.tool_choice:
        chat.tool_choice = getattr(pb, f"TOOL_CHOICE_{body.tool_choice.upper()}")
    return [request]


def _add_message(chat: pb.Chat, message: schema.Message) -> None:
    if message.function_call is not None:
        raise invalid("a message's function_call is not supported; use tool_calls", "messages")
    reasoning = message.reasoning_content if message.reasoning is None else message.reasoning
    added = chat.messages.add(
        role=message.role, name=message.name, tool_call_id=message.tool_call_id, reasoning=reasoning
    )
    for call in message.tool_calls or ():
        added.tool_calls.add(id=call.id, name=call.function.name, arguments=_json(call.function.arguments or ""))
    parts = [message.content] if isinstance(message.content, str) else message.content or []
    limits.at_most(len(parts), limits.MESSAGE_PARTS, "the number of message parts", "messages")
    for part in parts:
        _fill_part(added.parts.add(), schema.Part("text", part) if isinstance(part, str) else part)


def _fill_part(target: pb.Part, part: schema.Part) -> None:
    """Fills it in place, since each copy of inline media costs milliseconds."""
    if part.type == "type" or part.type not in part.__struct_fields__:
        raise invalid(f"message parts of type {part.type[:100]!r} are not supported", "messages")
    value = getattr(part, part.type)
    if value is None:
        raise invalid(f"a part of type {part.type} needs the field {part.type}", "messages")
    if part.type in ("text", "refusal"):
        target.text = value
    elif part.type == "input_audio":
        target.audio.url = f"data:audio;base64,{value.data}"
    else:
        getattr(target, part.type.removesuffix("_url")).url = value if isinstance(value, str) else value.url
