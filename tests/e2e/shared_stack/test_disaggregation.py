"""The main job, on real vLLM and NIXL in separate processes."""

import json
import subprocess
import sys
import uuid
from pathlib import Path

import grpc
import pytest

from examples import own_router
from pdserve.client import Client, chat
from scripts.processes import wait_until
from scripts.samples import part, picture, user, video
from tests.support import http
from tests.support.engines.real import GREEDY, salt

QUESTION = "Describe this."
WIDE, TALL, CLIP = part("image", picture(1)), part("image", picture(2, 96, 256)), part("video", video(1))
BLOCK = 128


def greedy(data, cache_salt=None):
    """The same picture request for gRPC and for HTTP."""
    request = chat(QUESTION, images=[data], temperature=0, max_tokens=32, ignore_eos=True)
    request.cache_salt = cache_salt or salt()
    return request, {"messages": user(QUESTION, part("image", data)), **GREEDY}


@pytest.mark.parametrize(
    "media", [(), (WIDE,), (WIDE, TALL), (CLIP,), (TALL, CLIP)], ids=["text", "picture", "two", "video", "both"]
)
def test_greedy_tokens_equal_a_single_engines_and_decode_touches_no_media(stack, media):
    counts = [worker.metric("pdserve_media_items_total") for worker in (stack.prefill, stack.decode)]
    assert len(stack.same_tokens({"messages": user(QUESTION, *media), **GREEDY})) == 32
    assert stack.prefill.metric("pdserve_media_items_total") == counts[0] + len(media)
    assert stack.decode.metric("pdserve_media_items_total") == counts[1]


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "seed": 3}], ids=["plain", "stateful"])
@pytest.mark.parametrize("length", [1, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK - 1, 2 * BLOCK, 2 * BLOCK + 1])
def test_prompts_at_block_edges(stack, length, sampling):
    body = {"prompt": list(range(1000, 1000 + length)), "cache_salt": salt(), **GREEDY, **sampling}
    tokens = stack.same_tokens(body)
    # These meet the blocks that the first request left in both caches.
    assert stack.same_tokens(body) == tokens
    stack.same_tokens({**body, "prompt": body["prompt"] + tokens[:4]})


@pytest.mark.parametrize("offset", [-1, 0, 1])
def test_picture_prompts_at_block_edges(stack, offset):
    def body(words):
        return {"messages": user("a" + " a" * words, WIDE), **GREEDY}

    shortest = http.ask(stack.router, body(0))["usage"]["prompt_tokens"]
    fitted = body(BLOCK + offset - shortest)
    assert http.ask(stack.single, fitted)["usage"]["prompt_tokens"] == BLOCK + offset
    stack.same_tokens(fitted)


def test_seeded_sampling_after_a_long_prompt(stack):
    body = {"prompt": list(range(2000, 5000)), **GREEDY, "temperature": 1, "seed": 11}
    assert stack.same_tokens(body) != stack.same_tokens({**body, "seed": 12})


def test_the_tokens_differ_when_the_grids_are_withheld(stack):
    body = {"messages": user(QUESTION, WIDE), **GREEDY}
    (choice,) = http.ask(stack.router, {**body, "cache_salt": salt("withheld")})["choices"]
    assert stack.expected(body).judge(choice["token_ids"]) == "wrong"


def test_an_identity_with_no_grids_never_reaches_the_engine(stack):
    dropped = stack.decode.metric("pdserve_identities_total", outcome="dropped")
    stack.same_tokens({"messages": user(QUESTION, WIDE), "cache_salt": salt("no-grids"), **GREEDY})
    assert stack.decode.metric("pdserve_identities_total", outcome="dropped") == dropped + 1


def test_decode_loads_the_prompt_instead_of_computing_it(stack):
    def counts():
        name = "vllm:prompt_tokens_by_source_total"
        return [stack.decode.metric(name, source=source) for source in ("external_kv_transfer", "local_compute")]

    (loaded, computed), moved = counts(), stack.decode.metric("vllm:nixl_bytes_transferred_sum")
    reply = http.ask(stack.router, {"messages": user("word " * 400, WIDE), "cache_salt": salt(), **GREEDY})
    # The one position that decode computes is the token that prefill sampled.
    assert counts() == [loaded + reply["usage"]["prompt_tokens"], computed + 1]
    assert stack.decode.metric("vllm:nixl_bytes_transferred_sum") > moved


def test_a_url_is_fetched_once_for_all_choices(stack):
    with http.file_server(lambda path, times: picture(5) if times == 1 else 410) as (url, asked):
        body = {**GREEDY, "n": 3, "temperature": 1, "seed": 5}
        reply = http.ask(stack.router, {"messages": user(QUESTION, part("image", f"{url}/a.png")), **body})
    assert asked == {"/a.png": 1}
    theirs = http.ask(stack.single, {"messages": user(QUESTION, part("image", picture(5))), **body})
    assert [c["token_ids"] for c in reply["choices"]] == [c["token_ids"] for c in theirs["choices"]]


def test_pictures_of_one_size_do_not_share_kv(stack):
    # They fill whole blocks, so a wrong hash would hit the prefix cache.
    bodies = [{"messages": user(QUESTION, part("image", picture(n, 640, 512))), **GREEDY} for n in (7, 8, 7)]
    a, b, a_again = map(stack.same_tokens, bodies)
    assert a == a_again != b


def test_a_picture_seen_before_gets_a_whole_identity(stack, direct):
    request, body = greedy(picture(9))
    first, second = direct.prefill(request).continuation, direct.prefill(request).continuation
    direct.release(first)
    assert first.media_identity == second.media_identity
    assert 0 < len(second.media_identity) < 1000
    stack.check(body, direct.decode(second))


def test_a_failing_builder_costs_one_warning_and_not_the_answer(stack, direct):
    request, body = greedy(picture(10), salt("builder-raises"))
    request.request_id = salt("request-")
    dropped = stack.prefill.metric("pdserve_identities_total", outcome="dropped")
    with Client(stack.router.address) as client:
        answer = client.complete(request)
    stack.check(body, answer.choices[0].token_ids)
    assert [leg.media_processed for leg in answer.summary.legs] == [1, 1]
    assert stack.prefill.metric("pdserve_identities_total", outcome="dropped") == dropped + 1

    logs = stack.prefill.child.tail() + stack.decode.child.tail()
    (warning,) = [json.loads(line) for line in logs if request.request_id in line]
    assert (warning["level"], warning["request_id"]) == ("WARNING", request.request_id)
    assert "(ZeroDivisionError); decode will reprocess the media" in warning["message"]
    assert warning["exception"].startswith("Traceback") and "ZeroDivisionError: forced" in warning["exception"]

    response = direct.prefill(request)
    direct.release(response.continuation)
    assert response.media_needed and not response.continuation.media_identity


@pytest.mark.parametrize("damage", ["garbage", "another picture's"])
def test_an_identity_that_decode_cannot_use_takes_the_fallback(stack, direct, damage):
    request, body = greedy(picture(11))
    other = direct.prefill(greedy(picture(12, 192, 320))[0]).continuation
    direct.release(other)
    without, with_request = direct.prefill(request).continuation, direct.prefill(request).continuation
    without.media_identity = with_request.media_identity = b"\xff{" if damage == "garbage" else other.media_identity
    with pytest.raises(grpc.RpcError, match="needs the request"):
        direct.decode(without)
    stack.check(body, direct.decode(with_request, request))


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "seed": 3}], ids=["plain", "stateful"])
def test_a_prompt_that_ends_inside_a_picture(stack, sampling):
    messages = [{"role": "user", "content": [WIDE]}]
    stack.same_tokens({"messages": messages, "chat_template_kwargs": {"bare": True}, **GREEDY, **sampling})


def test_decode_can_do_both_legs(stack):
    with stack.other_router([], [stack.decode], "--sidecar") as sidecar:
        stack.same_tokens({"messages": user(QUESTION, TALL), "cache_salt": salt(), **GREEDY}, sidecar)
        assert sidecar.metric("pdserve_decode_prefills_total", reason="sidecar") == 1


def test_a_request_with_logprobs_gets_its_own_in_the_steps_of_many_plain_streams(stack):
    plain = {"prompt": "Hello", **GREEDY, "temperature": 1, "n": 40, "max_tokens": 1000, "stream": True}
    with http.CLIENT.stream("POST", stack.router.url + "/v1/completions", json=plain):
        stack.same_reply(http.streamed({"prompt": QUESTION, **GREEDY, "max_tokens": 8, "logprobs": 3}))
        assert stack.decode.metric("pdserve_worker_requests") >= 40
    stack.wait_until_idle()


def test_a_stream_interval_joins_tokens(stack):
    body = {"prompt": QUESTION, **GREEDY, "stream": True, "stream_interval": 8, "return_token_ids": True}
    chunks = http.events(http.post(stack.router, body).text)[:-1]
    sizes = [len(choice["token_ids"]) for chunk in chunks for choice in chunk["choices"]]
    # The first token of each leg goes alone.
    assert sum(sizes) == 32 and len(sizes) <= 6


def test_the_example_router_decodes(stack, tmp_path):
    (tmp_path / "a.png").write_bytes(picture(13))
    command = [sys.executable, own_router.__file__, stack.prefill.address, stack.decode.address]
    printed = subprocess.check_output([*command, QUESTION, tmp_path / "a.png"]).decode()
    body = {"messages": user(QUESTION, part("image", picture(13))), "temperature": 0, "max_tokens": 32}
    assert printed == http.ask(stack.single, body)["choices"][0]["text"] + "\n"


def test_the_example_router_releases(stack, direct):
    deltas = own_router.generate(*direct.channels, greedy(picture(14))[0])
    next(deltas)
    wait_until(lambda: stack.prefill.metric("pdserve_worker_kv_blocks_used"), 5, "the hand-off to show")
    expired = stack.prefill.metric("vllm:nixl_num_kv_expired_reqs_total")
    deltas.close()
    stack.wait_until_idle()
    assert stack.prefill.metric("vllm:nixl_num_kv_expired_reqs_total") == expired


def test_one_trace_joins_the_three_processes_and_vllm(stack, traces):
    trace_id, parent = uuid.uuid4().hex, "ab" * 8
    body = {"messages": user(QUESTION, WIDE), "cache_salt": salt("builder-raises"), **GREEDY}
    http.ask(stack.router, body, headers={"traceparent": f"00-{trace_id}-{parent}-01"})
    wanted = {
        *(("pdserve-router", name) for name in ("chat", "attempt")),
        *(("pdserve-prefill", name) for name in ("prefill", "media", "identity", "llm_request")),
        *(("pdserve-decode", name) for name in ("decode", "media", "kv_wait", "llm_request")),
    }
    wait_until(lambda: {(s.service, s.name) for s in traces.trace(trace_id)} >= wanted, 30, "the spans")
    spans = traces.trace(trace_id)
    (root,) = [span for span in spans if span.parent not in {each.id for each in spans}]
    assert (root.name, root.parent, root.attributes["gen_ai.usage.output_tokens"]) == ("chat", parent, 32)
    assert root.attributes["gen_ai.provider.name"] == "pdserve"
    assert root.attributes["gen_ai.response.finish_reasons"] == ["length"]
    (identity,) = [span for span in spans if span.name == "identity"]
    assert identity.events[0]["exception.type"] == "ZeroDivisionError"


def test_idle_engines_leave_no_socket_unread(stack):
    """NIXL's progress thread spins for as long as a peer of its own process does not answer it."""
    stack.same_tokens({"prompt": "Hello there", **GREEDY})
    engines = [process for worker in (stack.prefill, stack.decode) for process in worker.family()[1:]]

    def unread():
        ours = {link.readlink().name for each in engines for link in Path(f"/proc/{each.pid}/fd").iterdir()}
        sockets = map(str.split, Path("/proc/net/tcp").read_text().splitlines()[1:])
        return [each for each in sockets if f"socket:[{each[9]}]" in ours and int(each[4].partition(":")[2], 16)]

    wait_until(lambda: not unread(), 10, "every socket to be read")
