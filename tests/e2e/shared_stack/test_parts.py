"""Parts that plain vLLM drops or refuses, and prompts that overflow, through the router to real engines."""

import base64
import json
import re

import pytest

from pdserve.client import Client, ServeError, chat
from scripts.samples import part, picture, user
from tests.support import dialects, http
from tests.support.dialects import COUNT, MESSAGES, RESPONSES
from tests.support.engines.real import salt

CHAT = "/v1/chat/completions"
USER = {"role": "user", "content": "Tell me a story."}
NOTE = "The key is under the mat."
NOTE_URL = "data:text/plain;base64," + base64.b64encode(NOTE.encode()).decode()
DOCUMENT = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": NOTE}}
PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "read", "input": {}}]}


def whole(path, **body):
    limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
    return {"model": "tiny", "temperature": 0, limit: 6, "cache_salt": salt(), **body}


def answer(server, path, **body):
    """The prompt's length and the answer's text."""
    reply = dialects.ask(server, path, whole(path, **body))
    if path == CHAT:
        return reply["usage"]["prompt_tokens"], reply["choices"][0]["message"]["content"]
    length = sum(count for name, count in reply["usage"].items() if name.endswith("input_tokens"))
    return length, (reply["output"][0] if path == RESPONSES else reply)["content"][0]["text"]


def said(*parts, role="user"):
    return {"role": role, "content": list(parts)}


def result(content):
    return [USER, CALL, said({"type": "tool_result", "tool_use_id": "c1", "content": content})]


def image_block(data):
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()},
    }


PLAIN, LATER = {"messages": [{"role": "user", "content": NOTE}]}, [{"role": "assistant", "content": "One. Two."}, USER]
TWO_PARTS = said(*({"type": "output_text", "text": text} for text in ("One. ", "Two.")), role="assistant")
SEALED = {"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"}
SEEN = {"type": "document", "source": {"type": "content", "content": [image_block(picture(3))]}}
# Our request, and one that plain vLLM reads whole and that has to give the same answer.
SAME = {
    "file": (CHAT, {"messages": [said({"type": "file", "file": {"file_data": NOTE_URL}})]}, CHAT, PLAIN),
    "input_file": (RESPONSES, {"input": [said({"type": "input_file", "file_data": NOTE_URL})]}, CHAT, PLAIN),
    "document": (MESSAGES, {"messages": [said(DOCUMENT)]}, CHAT, PLAIN),
    "document_from_a_tool": (MESSAGES, {"messages": result([DOCUMENT])}, MESSAGES, {"messages": result(NOTE)}),
    "picture_in_a_document": (
        MESSAGES,
        {"messages": [said(SEEN)]},
        CHAT,
        {"messages": [said(part("image", picture(3)))]},
    ),
    "second_output_text": (
        RESPONSES,
        {"input": [USER, SEALED, TWO_PARTS | {"type": "message"}, USER]},
        CHAT,
        {"messages": [USER, *LATER]},
    ),
    "billing_line": (
        MESSAGES,
        {"system": [{"type": "text", "text": f"x-anthropic-billing-header: cch=1;\n{NOTE}"}], "messages": [USER]},
        MESSAGES,
        {"system": NOTE, "messages": [USER]},
    ),
    "continued": (
        MESSAGES,
        {"messages": [USER, LATER[0]]},
        CHAT,
        {"messages": [USER, LATER[0]], "continue_final_message": True, "add_generation_prompt": False},
    ),
}


@pytest.mark.parametrize(("path", "body", "their_path", "theirs"), SAME.values(), ids=SAME)
def test_the_answer_is_one_servers_to_the_plain_form(stack, path, body, their_path, theirs):
    assert answer(stack.router, path, **body) == answer(stack.single, their_path, **theirs)


def test_a_picture_after_a_typed_placeholder_gets_the_answer_of_one_in_its_own_place(stack):
    """Plain vLLM puts the picture in its own place if the template cuts the typed text where we do."""
    body = {"messages": [{"role": "user", "content": PLACEHOLDER}, *user("What?", part("image", picture(4)))]}
    tokens = dialects.ask(stack.router, "/tokenize", body | {"return_token_strs": True})["token_strs"]
    before = "".join(tokens[: tokens.index("<|vision_start|>")])
    assert before.count("<|im_start|>") == 2 and PLACEHOLDER in before
    assert answer(stack.router, CHAT, **body)[0] == len(tokens)
    with Client(stack.router.address) as client:
        typed = client.tokenize(chat(PLACEHOLDER, images=[picture(4)]))
    assert typed.count(49152) == 1


def test_codexs_tools_and_history_are_served(stack):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch"'}
    search = {"type": "web_search_call", "status": "completed", "action": {"type": "search", "query": "tides"}}
    call = '<tool_call>\n{"name": "apply_patch", "arguments": {"input": "*** Begin Patch"}}\n</tool_call>'
    body = {
        "input": [USER, SEALED, search, *LATER],
        "tools": [{"type": "custom", "name": "apply_patch", "format": grammar}, {"type": "web_search"}],
        "structured_outputs": {"choice": [call]},
        "logit_bias": {"49158": 100, "49159": 100},
        "max_output_tokens": 99,
    }
    (item,) = dialects.ask(stack.router, RESPONSES, whole(RESPONSES, **body))["output"]
    assert (item["type"], item["name"], item["input"]) == ("custom_tool_call", "apply_patch", "*** Begin Patch")


def test_a_server_tool_is_counted_as_ignored(stack):
    before = stack.router.metric("pdserve_ignored_fields_total")
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    assert answer(stack.router, MESSAGES, messages=[USER], tools=tools) == answer(stack.single, CHAT, messages=[USER])
    assert stack.router.metric("pdserve_ignored_fields_total") == before + 1


@pytest.mark.parametrize("path", [MESSAGES, COUNT])
def test_a_pdf_from_a_tool_is_refused_with_what_to_send(stack, path):
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0x"}}
    response = dialects.post(stack.router, path, whole(path, messages=result([pdf])))
    assert response.status_code == 400 and re.search("PDF .* send its text", response.json()["error"]["message"])


OVERFLOWS = {
    "characters": ("word " * 100_000, None),
    "tokens": ("word " * 5000, None),
    "words_and_a_picture": ("word " * 3800, picture(1, 640, 640)),
    "picture": ("Hi", picture(1, 2560, 2560)),
}
VLLMS_WORDS = "This model's maximum context length is 4096 tokens. However, your prompt contains"


@pytest.mark.parametrize(("text", "image"), OVERFLOWS.values(), ids=OVERFLOWS)
def test_every_overflow_has_the_words_that_agents_compact_on(stack, text, image):
    images = [image] if image else []
    parts = [part("image", each) for each in images]
    inputs = [{"type": "input_image", "image_url": each["image_url"]["url"]} for each in parts]
    bodies = {
        CHAT: {"messages": user(text, *parts)},
        RESPONSES: {"input": [said(*inputs, {"type": "input_text", "text": text})], "stream": True},
        MESSAGES: {"messages": user(text, *map(image_block, images))},
    }
    replies = {path: dialects.post(stack.router, path, whole(path, **body)) for path, body in bodies.items()}
    for reply in replies.values():
        assert reply.status_code == 400 and reply.json()["error"]["message"].startswith(VLLMS_WORDS), reply.text
    tokens, most = re.search(r"prompt is too long: (\d+) tokens > (\d+) maximum", replies[MESSAGES].text).groups()
    assert int(tokens) > int(most) == 4096

    headers = {"originator": "codex_cli_rs"}
    reply = http.CLIENT.post(stack.router.url + RESPONSES, json=whole(RESPONSES, **bodies[RESPONSES]), headers=headers)
    last = dialects.events(reply.text)[-1]
    assert (reply.status_code, last["type"]) == (200, "response.failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded"

    with Client(stack.router.address) as client, pytest.raises(ServeError, match=re.escape(VLLMS_WORDS)):
        client.complete(chat(text, images=images))


def test_a_prompt_that_just_fills_the_context_has_those_words_too(stack):
    response = http.post(stack.router, {"prompt": [5] * 4096, "max_tokens": 1})
    assert response.status_code == 400 and VLLMS_WORDS in json.loads(response.text)["error"]["message"]
