"""What the end-to-end tests do with a stack of real engines."""

import contextlib
import json
import re
import uuid
import warnings
from dataclasses import dataclass
from pathlib import Path

import grpc
import pytest

from pdserve_engine.vllm.compat import releases
from pdserve_proto.v1 import worker_pb2 as wb
from pdserve_proto.v1 import worker_pb2_grpc as stubs
from scripts.processes import Fleet, Process, wait_until
from scripts.reference import TIE_EPSILON, Expected
from tests.support import http

LEASE_SECONDS = 15
MEMORY_BYTES = 50 << 20
LOGPROB_TOLERANCE = 2e-3
GREEDY = {"temperature": 0, "max_tokens": 32, "ignore_eos": True, "return_token_ids": True}


def salt(prefix=""):
    """Keeps a request from meeting anything in a prefix cache."""
    return prefix + uuid.uuid4().hex


def peak_growth(process):
    """Returns a function that gives the most MiB by which a process of ours has grown since this call."""

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) >> 10

    Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    before = peak()
    return lambda: peak() - before


@dataclass
class Stack:
    fleet: Fleet
    single: Process
    prefill: Process
    decode: Process
    router: Process
    tie: float = TIE_EPSILON

    @contextlib.contextmanager
    def other_router(self, prefills, decodes, *flags):
        router = self.fleet.router(prefills, decodes, *flags)
        try:
            yield router.wait_ready()
        finally:
            router.child.kill()

    def expected(self, body):
        response = http.post(self.single, Expected.body(body))
        assert response.status_code == 200, response.text
        return Expected.from_choice(response.json()["choices"][0])

    def check(self, body, token_ids):
        verdict = self.expected(body).judge(token_ids, self.tie)
        assert verdict != "wrong"
        if verdict == "tie":
            warnings.warn("the answers part at a near-tie", stacklevel=2)

    def same_tokens(self, body, router=None):
        (choice,) = http.ask(router or self.router, body)["choices"]
        self.check(body, choice["token_ids"])
        return choice["token_ids"]

    def same_reply(self, body, router=None):
        """Sends both servers the same request, and returns our reply if they agree."""
        body = {"cache_salt": salt(), "return_token_ids": not body.get("echo"), **body}
        ours, theirs = (http.ask(server, body) for server in (router or self.router, self.single))
        assert_close(_comparable(ours), _comparable(theirs), "reply")
        return ours

    def same_json(self, path, body, but=()):
        """The same for every field of a reply that is not streamed, but for those named."""
        ours, theirs = (http.CLIENT.post(server.url + path, json=body) for server in (self.router, self.single))
        assert (ours.status_code, theirs.status_code) == (200, 200), (ours.text, theirs.text)
        whole, expected = ({**reply.json(), **dict.fromkeys(but)} for reply in (ours, theirs))
        assert_close(_without_other_releases_nulls(whole, expected), expected, "reply")
        assert ours.json().keys() == theirs.json().keys()
        return ours.json()

    def wait_until_idle(self, *others, seconds=20):
        workers = (self.prefill, self.decode, *others)

        def idle():
            names = ("pdserve_worker_kv_blocks_used", "pdserve_worker_requests")
            return all(worker.get("/health") and not any(map(worker.metric, names)) for worker in workers)

        wait_until(idle, seconds, "the workers to be alive and to hold no KV")


def _without_other_releases_nulls(ours, theirs):
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        return list(map(_without_other_releases_nulls, ours, theirs))
    if not (isinstance(ours, dict) and isinstance(theirs, dict)):
        return ours
    spare = {name for name in ("weight_versions", "annotations") if name not in theirs and ours.get(name) is None}
    return {name: _without_other_releases_nulls(ours[name], theirs.get(name)) for name in ours.keys() - spare}


def _comparable(reply):
    usage = reply["usage"]
    counts = {key: usage[key] for key in ("prompt_tokens", "completion_tokens", "total_tokens")}
    counts["reasoning"] = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
    choices = [
        {**choice, "calls": [(call["name"], json.loads(call["arguments"])) for call in choice["calls"].values()]}
        for choice in reply["choices"]
    ]
    return {"usage": counts, "choices": choices}


def assert_close(ours, theirs, where):
    if isinstance(theirs, float) and where.endswith("].") and releases.installed().series < (0, 35):
        # Of a completion's alternatives that all read as "", these releases keep the last, not the likeliest.
        assert ours >= theirs - LOGPROB_TOLERANCE, where
    elif isinstance(theirs, float):
        assert ours == pytest.approx(theirs, abs=LOGPROB_TOLERANCE), where
    elif where.endswith(".rank"):
        assert ours == pytest.approx(theirs, rel=1e-3), where
    elif isinstance(theirs, dict) and isinstance(ours, dict):
        assert ours.keys() == theirs.keys(), where
        for key in theirs:
            assert_close(ours[key], theirs[key], f"{where}.{key}")
    elif isinstance(theirs, list) and isinstance(ours, list):
        assert len(ours) == len(theirs), (where, ours, theirs)
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_close(*pair, f"{where}[{index}]")
    else:
        assert ours == theirs, where


class Direct:
    """A caller that talks to the workers itself."""

    def __init__(self, prefill, decode):
        self.channels = [grpc.insecure_channel(worker.address) for worker in (prefill, decode)]
        self.prefill_stub = stubs.PrefillServiceStub(self.channels[0])
        self.prefill_common = stubs.WorkerServiceStub(self.channels[0])
        self.decode_stub = stubs.DecodeServiceStub(self.channels[1])
        self.decode_info = stubs.WorkerServiceStub(self.channels[1]).GetInfo(wb.GetInfoRequest())

    def prefill(self, request, **fields):
        worker_id = self.decode_info.worker_id
        return self.prefill_stub.Prefill(wb.PrefillRequest(request=request, decode_worker_id=worker_id, **fields))

    def decode(self, continuation, request=None):
        """All of the first choice's tokens."""
        events = self.decode_stub.Decode(wb.DecodeRequest(continuation=continuation, request=request), timeout=120)
        later = [token for event in events for token in event.delta.token_ids]
        return [*continuation.choices[0].token_ids, *later]

    def release(self, continuation):
        self.decode_stub.Release(wb.ReleaseRequest(handoffs=[choice.handoff for choice in continuation.choices]))
