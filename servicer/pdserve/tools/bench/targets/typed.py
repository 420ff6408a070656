"""Writes an OpenAI body as the typed request that asks for the same."""

import binascii
from typing import Any

from google.protobuf import json_format

from pdserve.client.messages import json_text, message, tool
from pdserve.runtime.text import line
from pdserve.tools.bench.targets.target import Body
from pdserve_engine.errors import SetupError
from pdserve_proto.v1 import inference_pb2 as pb

_COMPLETION_MAX_TOKENS = 16
_NO_EFFECT = ("stream", "stream_options", "return_token_ids", "user", "metadata", "store", "service_tier")


def _take(fields: Body, kind: Any) -> Body:
    return {name: fields.pop(name) for name in kind.DESCRIPTOR.fields_by_name if name in fields}


def _chat(fields: Body) -> Body:
    chat = _take(fields, pb.Chat)
    chat |= {"messages": [], "tools": []}  # `to_request` adds them.
    if "chat_template_kwargs" in fields:
        chat["template_kwargs_json"] = json_text(fields.pop("chat_template_kwargs"))
    if isinstance(choice := chat.get("tool_choice"), dict):
        chat["tool_name"], choice = choice["function"]["name"], "named"
    return chat | {"tool_choice": f"TOOL_CHOICE_{(choice or 'unspecified').upper()}"}


def _constraint(fields: Body) -> Body | None:
    given, wanted = dict(fields.pop("structured_outputs", {})), fields.pop("response_format", {"type": "text"})
    if wanted["type"] == "json_schema":
        given["json"] = wanted["json_schema"]["schema"]
    elif wanted["type"] != "text":
        given[wanted["type"]] = True if wanted["type"] == "json_object" else json_text(wanted)
    if "json" in given:
        given["json_schema"] = json_text(given.pop("json"))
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
        if request.HasField("chat"):
            request.chat.messages.extend(map(message, body["messages"]))
            request.chat.tools.extend(map(tool, body.get("tools") or ()))
        for part in (part for each in request.chat.messages for part in each.parts):
            for media in (part.image, part.video, part.audio):
                head, _, content = media.url.partition(";base64,")
                if head.startswith("data:") and content:
                    media.data = binascii.a2b_base64(content)
    except (json_format.ParseError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise SetupError(f"a request cannot be sent over gRPC: {line(str(error))[:300]}") from None
    return request
