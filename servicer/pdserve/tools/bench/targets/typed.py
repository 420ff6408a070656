"""Writes an OpenAI body as the typed request that asks for the same."""

import binascii
import json
from typing import Any

from google.protobuf import json_format

from pdserve.runtime.text import line
from pdserve.tools.bench.targets.target import Body
from pdserve_engine.errors import SetupError
from pdserve_proto.v1 import inference_pb2 as pb

_COMPLETION_MAX_TOKENS = 16
_NO_EFFECT = ("stream", "stream_options", "return_token_ids", "user", "metadata", "store", "service_tier")


def _take(fields: Body, message: Any) -> Body:
    return {name: fields.pop(name) for name in message.DESCRIPTOR.fields_by_name if name in fields}


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _part(part: Any) -> Body:
    if isinstance(part, str) or part["type"] == "text":
        return {"text": part if isinstance(part, str) else part["text"]}
    given = part[part["type"]]
    if part["type"] == "input_audio":
        return {"audio": {"url": f"data:audio;base64,{given['data']}"}}
    return {part["type"].removesuffix("_url"): {"url": given if isinstance(given, str) else given["url"]}}


def _message(message: Body) -> Body:
    content, fields = message.get("content") or [], _take(dict(message), pb.Message)
    fields["parts"] = [_part(part) for part in ([content] if isinstance(content, str) else content)]
    fields["tool_calls"] = [{"id": call.get("id"), **call["function"]} for call in message.get("tool_calls") or ()]
    return fields


def _tool(function: Body) -> Body:
    parameters = function.get("parameters")
    return _take(dict(function), pb.Tool) | {"parameters_json": None if parameters is None else _json(parameters)}


def _chat(fields: Body) -> Body:
    chat = _take(fields, pb.Chat)
    chat["messages"] = [_message(message) for message in chat["messages"]]
    chat["tools"] = [_tool(tool["function"]) for tool in chat.get("tools", ())]
    if "chat_template_kwargs" in fields:
        chat["template_kwargs_json"] = _json(fields.pop("chat_template_kwargs"))
    if isinstance(choice := chat.get("tool_choice"), dict):
        chat["tool_name"], choice = choice["function"]["name"], "named"
    return chat | {"tool_choice": f"TOOL_CHOICE_{(choice or 'unspecified').upper()}"}


def _constraint(fields: Body) -> Body | None:
    given, wanted = dict(fields.pop("structured_outputs", {})), fields.pop("response_format", {"type": "text"})
    if wanted["type"] == "json_schema":
        given["json"] = wanted["json_schema"]["schema"]
    elif wanted["type"] != "text":
        given[wanted["type"]] = True if wanted["type"] == "json_object" else _json(wanted)
    if "json" in given:
        given["json_schema"] = _json(given.pop("json"))
    if "choice" in given:
        given["choice"] = {"values": given["choice"]}
    return given or None


def _typed(body: Body) -> Body:
    """Rearranges a body as the JSON of a `GenerateRequest`. Other fields keep their names, and may be refused."""
    fields = {name: value for name, value in body.items() if value is not None and name not in _NO_EFFECT}
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    if "messages" in fields:
        alternatives = fields.pop("top_logprobs", 0)
        fields |= {"logprobs": alternatives if fields.get("logprobs") else None, "chat": _chat(fields)}
    else:
        prompt = fields.pop("prompt")
        fields |= {"text": prompt} if isinstance(prompt, str) else {"token_ids": {"ids": prompt}}
        fields.setdefault("max_tokens", _COMPLETION_MAX_TOKENS)
    sampling, output = _take(fields, pb.SamplingOptions), _take(fields, pb.OutputOptions)
    constraint = _constraint(fields)
    return {**fields, "sampling": sampling, "output": output, "constraint": constraint}


def to_request(body: Body) -> pb.GenerateRequest:
    """Converts an OpenAI body to a `GenerateRequest`, with the media of data URLs as bytes."""
    try:
        request = json_format.ParseDict(_typed(body), pb.GenerateRequest())
        for part in (part for message in request.chat.messages for part in message.parts):
            for media in (part.image, part.video, part.audio):
                head, _, content = media.url.partition(";base64,")
                if head.startswith("data:") and content:
                    media.data = binascii.a2b_base64(content)
    except (json_format.ParseError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise SetupError(f"a request cannot be sent over gRPC: {line(str(error))[:300]}") from None
    return request
