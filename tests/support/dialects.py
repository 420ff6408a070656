"""Reads replies of the Responses and Messages routes into a form in which two servers' can be compared."""

import json
import re

import pytest

from tests.support import http

RESPONSES, MESSAGES, COUNT = "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"

streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
_RANDOM = ("id", "item_id", "call_id", "signature")
_PIECES = ("text", "thinking", "partial_json")


def post(server, path, body):
    return http.CLIENT.post(server.url + path, json=body)


def ask(server, path, body):
    response = post(server, path, body)
    assert response.status_code == 200, response.text
    if body.get("stream"):
        return read(response.text)
    reply = response.json()
    for item in reply.get("output", ()):
        if item["type"] == "function_call":  # In a whole reply, vLLM writes the arguments anew.
            item["arguments"] = json.loads(item["arguments"])
    return _anonymous(reply, {})


def events(text):
    names, found = re.findall(r"^event: (.*)$", text, re.MULTILINE), http.events(text)
    assert names == [event["type"] for event in found]
    return found


def read(text):
    """A stream's events. Where it is cut into deltas depends on timing, so each run of them is joined."""
    joined = []
    for number, event in enumerate(events(text)):
        if event["type"].startswith("response.") or "sequence_number" in event:
            assert event.pop("sequence_number") == number
        if not (joined and _extend(joined[-1], event)):
            joined.append(event)
    return _anonymous(joined, {})


def _extend(last, event):
    if not event["type"].endswith((".delta", "block_delta")) or last["type"] != event["type"]:
        return False
    if isinstance(event["delta"], str):
        assert _without(last, "delta", "logprobs") == _without(event, "delta", "logprobs")
        last.update({key: last[key] + event[key] for key in ("delta", "logprobs") if key in event})
        return True
    if event["delta"]["type"] != last["delta"]["type"]:
        return False
    assert _without(last, "delta") == _without(event, "delta")
    (key,) = event["delta"].keys() & _PIECES
    last["delta"][key] += event["delta"][key]
    return True


def _without(event, *keys):
    return {key: value for key, value in event.items() if key not in keys}


def _anonymous(value, seen, key=""):
    """Numbers each random id by its first use, and keeps its prefix."""
    if isinstance(value, dict):
        return {key: _anonymous(value[key], seen, key) for key in sorted(value)}
    if isinstance(value, list):
        return [_anonymous(each, seen) for each in value]
    if key in _RANDOM and isinstance(value, str):
        return seen.setdefault(value, re.sub("[0-9a-f]{16,}$", f"#{len(seen)}", value))
    if key == "created_at":
        return isinstance(value, int)
    return value
