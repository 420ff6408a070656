"""Reads OpenAI replies into one shape, streamed or not, so that two can be compared."""

import contextlib
import http.server
import json
import threading
from collections import Counter

import httpx
import pytest

CLIENT = httpx.Client(timeout=400, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


def route(body):
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def post(server, body, **options):
    return CLIENT.post(server.url + route(body), json=body, **options)


def events(text):
    lines = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


def gather(chunks):
    """Joins a stream's chunks. A whole reply is a stream of one."""
    choices, usage = {}, None
    for chunk in chunks:
        if chunk == "[DONE]":
            continue
        assert "error" not in chunk, chunk
        if counts := chunk.get("usage"):  # Only a whole reply has the nulls.
            usage = {name: value for name, value in counts.items() if value is not None}
        for piece in chunk["choices"]:
            blank = {"text": "", "reasoning": "", "calls": {}, "token_ids": [], "logprobs": {}, "finish": None}
            choice = choices.setdefault(piece["index"], blank)
            assert choice["finish"] is None, "a chunk came after the choice's end"
            _add(choice, piece, piece.get("prompt_logprobs") or chunk.get("prompt_logprobs"))
    return {"choices": [choices[index] for index in sorted(choices)], "usage": usage}


def _add(choice, piece, prompt_logprobs):
    message = piece.get("message") or piece.get("delta") or {}
    choice["text"] += piece.get("text") or message.get("content") or ""
    choice["reasoning"] += message.get("reasoning") or ""
    choice["token_ids"] += piece.get("token_ids") or []
    for position, call in enumerate(message.get("tool_calls") or []):
        joined = choice["calls"].setdefault(call.get("index", position), {"id": "", "name": "", "arguments": ""})
        for key, value in {"id": call.get("id"), **call["function"]}.items():
            joined[key] += value or ""
    for key, column in (piece.get("logprobs") or {}).items():
        choice["logprobs"].setdefault(key, []).extend(column)
    if message.get("role"):
        choice["role"] = message["role"]
    if prompt_logprobs:
        choice["prompt_logprobs"] = prompt_logprobs
    if piece.get("finish_reason"):
        choice["finish"], choice["stop_reason"] = piece["finish_reason"], piece.get("stop_reason")


def streamed(body):
    return {**body, "stream": True, "stream_options": {"include_usage": True}}


either_way = pytest.mark.parametrize("mode", [dict, streamed], ids=["whole", "streamed"])


def read(status, text, body):
    assert status == 200, text
    if not body.get("stream"):
        return gather([json.loads(text)])
    chunks = events(text)
    assert chunks[-1] == "[DONE]", chunks[-1]
    return gather(chunks)


def ask(server, body, **options):
    response = post(server, body, **options)
    return read(response.status_code, response.text, body)


@contextlib.contextmanager
def file_server(answer, host="127.0.0.1"):
    """Serves `answer(path, times asked)`: bytes, a status, or a URL to redirect to. Yields its URL and the counts."""
    asked = Counter()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked[self.path] += 1
            found = answer(self.path, asked[self.path])
            self.send_response({bytes: 200, str: 302}.get(type(found), found))
            if isinstance(found, str):
                self.send_header("Location", found)
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(found if isinstance(found, bytes) else b"")

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer((host, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://{host}:{server.server_port}", asked
        finally:
            server.shutdown()
