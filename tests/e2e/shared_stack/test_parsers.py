"""Answers that a streaming parser misreads, on real engines."""

import json

from tests.support import dialects
from tests.support.rendering import misread


@misread.rows("hermes")
def test_an_answer_arrives_as_the_whole_text_reads(stack, text, calls):
    misread.check_on_real_engines(stack, text, calls)


@dialects.streamed_or_not
def test_a_message_with_no_tools_keeps_what_looks_like_a_call(stack, stream):
    value = {"words": "A call starts with <tool_call> and ends later."}
    body = {
        "model": "tiny",
        "messages": [{"role": "user", "content": "Hi"}],
        "output_config": {"format": {"type": "json_schema", "schema": {"const": value}}},
        "temperature": 0,
        "max_tokens": 99,
        "stream": stream,
    }
    reply = dialects.ask(stack.router, dialects.MESSAGES, body)
    texts = (
        [event["delta"].get("text", "") for event in reply if "delta" in event]
        if stream
        else [reply["content"][0]["text"]]
    )
    assert json.loads("".join(texts)) == value
