"""What the router counts as media and as text, in the kinds of part that only some dialects have."""

import json

import pytest

from pdserve.fronts.http.dialects.body import Body, peek_conversation

LONG = "word " * 2000
IMAGE = {"type": "image", "source": {"type": "base64", "data": LONG}}


def size(*parts):
    body = {"messages": [{"role": "user", "content": list(parts)}]}
    return peek_conversation(Body(bytearray(json.dumps(body).encode()), None), "messages").summary


def document(**source):
    return {"type": "document", "source": source}


TEXTS = {
    "document": lambda text: document(type="text", data=text),
    "from_a_tool": lambda text: {"type": "tool_result", "content": [document(type="text", data=text)]},
    "search_result": lambda text: {"type": "search_result", "source": "a page", "content": [{"text": text}]},
    "file": lambda text: {"type": "file", "file": {"file_data": text}},
    "input_file": lambda text: {"type": "input_file", "file_data": text},
}


@pytest.mark.parametrize("part", TEXTS.values(), ids=TEXTS)
def test_a_document_is_text_that_tells_prompts_apart(part):
    found = size(part(LONG))
    assert not found.media_items and found.text_bytes > len(LONG)
    assert found.hashes != size(part(LONG.upper())).hashes


@pytest.mark.parametrize(
    "part",
    [
        document(type="content", content=[IMAGE]),
        {"type": "input_audio", "audio_url": LONG},
        {"type": "input_audio", "input_audio": {"data": LONG}},
        {"type": "computer_call_output", "output": {"type": "computer_screenshot", "image_url": LONG}},
    ],
    ids=["in_a_document", "audio_url", "input_audio", "screenshot"],
)
def test_media_is_counted_wherever_it_stands(part):
    found = size(part, part)
    assert found.media_items == 2 and found.text_bytes < len(LONG)


def test_audio_in_a_response_may_be_named_by_its_id():
    assert size({"type": "input_audio", "audio_url": "", "uuid": "a"}).ids == size({"audio_url": "", "uuid": "a"}).ids
