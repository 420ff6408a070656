"""Answers that vLLM's streaming parsers misread: the parser, what the model writes, and the calls that it means."""

import json

import pytest

from pdserve.client import Client, pb
from pdserve_proto.v1.router_pb2 import ProbeRequest
from tests.support import dialects, http

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "name": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("weather", "greet")]
OSLO = {"city": "Oslo"}
MISREAD = [
    ("llama3_json", '{"city": "Oslo"}', []),
    ("llama3_json", '{"name": "Ann", "age": 30}', []),
    ("llama3_json", '{"name": "greet", "age": 30}', []),
    ("llama3_json", 'Sure. {"name": "weather", "parameters": {"city": "Oslo"}}', [("weather", OSLO)]),
    ("llama3_json", '{"name": "weather", "parameters": {}}', [("weather", {})]),
    (
        "llama3_json",
        '{"name": "greet", "parameters": {}}; {"name": "weather", "parameters": {"city": "Oslo"}}',
        [("greet", {}), ("weather", OSLO)],
    ),
    ("pythonic", "[1, 2, 3]", []),
    ("pythonic", "[The docs](docs.md) say so.", []),
    ("pythonic", '[weather(city="Oslo")]', [("weather", OSLO)]),
    ("hermes", '<tool_call>{"arguments": {"name": "Ann"}, "name": "greet"}</tool_call>', [("greet", {"name": "Ann"})]),
    ("hermes", '<tool_call>{"arguments": {"city": "Oslo"}, "name": "weather"}</tool_call>', [("weather", OSLO)]),
    (
        "hermes",
        '<tool_call>{"arguments": {"name": "weather"}, "name": "greet"}</tool_call>',
        [("greet", {"name": "weather"})],
    ),
    ("hermes", "A call starts with <tool_call> and ends later.", []),
    ("hermes", "It ends in <", []),
]


def rows(parser):
    return pytest.mark.parametrize(("text", "calls"), [row[1:] for row in MISREAD if row[0] == parser])


def check_on_real_engines(stack, text, calls):
    """Forces the text with a grammar, and asks in every way that can carry one."""
    forced = {"structured_outputs": {"choice": [text]}, "temperature": 0, "model": "tiny"}
    expected = ("" if calls else text, calls)
    chat = {**forced, "messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS, "max_tokens": 200}
    stack.same_reply(chat)
    (streamed,) = http.ask(stack.router, http.streamed(chat))["choices"]
    assert [(call["name"], json.loads(call["arguments"])) for call in streamed["calls"].values()] == calls
    assert calls or streamed["text"] == text

    functions = [{"type": "function", "strict": False, **tool["function"]} for tool in TOOLS]
    body = {**forced, "input": "Hi", "tools": functions, "max_output_tokens": 200}
    output = dialects.ask(stack.router, dialects.RESPONSES, body)["output"]
    words = "".join(item["content"][0]["text"] for item in output if item["type"] == "message")
    assert (words, [(item["name"], item["arguments"]) for item in output if "call_id" in item]) == expected

    request = pb.GenerateRequest(
        chat={
            "messages": [{"role": "user", "parts": [{"text": "Hi"}]}],
            "tools": [{"name": tool["function"]["name"], "parameters_json": json.dumps(SCHEMA)} for tool in TOOLS],
        },
        constraint={"choice": {"values": [text]}},
        sampling={"temperature": 0, "max_tokens": 200},
    )
    with Client(stack.router.address) as client:
        prefill, decode = (member.info.worker_id for member in client.workers())
        probe = ProbeRequest(request=request, prefill_worker_id=prefill, decode_worker_id=decode, resume_after_tokens=2)
        for answer in (client.complete(request), resumed := client.probe(probe)):
            found = [(call.name, json.loads(call.arguments)) for call in answer.choices[0].tool_calls]
            assert (answer.text, found) == expected
    assert len(resumed.summary.legs) == 4
