"""The OpenAI front's rules, through the real HTTP handler."""

import asyncio
import codecs
import gzip
import json
import logging
import math

import pytest
from aiohttp import web

from pdserve.contract import errors
from pdserve_engine import limits
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_engine.scripted import engine
from pdserve_engine.types import Candidate
from scripts.samples import part, user
from tests.support import http
from tests.support.cluster import text, until


def say(words, **options):
    return {"messages": user(f"say: {words}"), "max_tokens": 200, **options}


@http.either_way
async def test_a_batch_numbers_its_choices_and_counts_each_prompt_once(pair, mode):
    reply = await pair.ask(mode({"prompt": ["say: a", "say: bc"], "n": 2}))
    assert [choice["text"] for choice in reply["choices"]] == ["a", "a", "bc", "bc"]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (13, 10)


async def test_usage_comes_only_as_stream_options_ask(pair):
    async def usages(**options):
        async with pair.post({"prompt": "say: ab", "stream": True, **options}) as response:
            return [chunk.get("usage") for chunk in http.events(await response.text())[:-1]]

    assert not any(await usages())
    running = await usages(stream_options={"include_usage": True, "continuous_usage_stats": True})
    counts = [usage["completion_tokens"] for usage in running]
    assert counts == sorted(counts) and (counts[0], counts[-2:]) == (1, [3, 3])


async def test_bookkeeping_nulls_and_neutral_values_are_accepted(pair):
    extra = {"user": "u", "metadata": {}, "store": False, "n": None, "tools": None, "best_of": 1, "unknown": None}
    assert (await pair.ask(say("hi", **extra, temperature="0.5", stop="")))["choices"][0]["text"] == "hi"


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"temperature": "warm"}, "temperature"),
        ({"temperature": "nan"}, "temperature"),
        ({"n": 0}, "n"),
        ({"n": 2**40}, "n"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"model": 5}, "model"),
        ({"structured_outputs": {"choice": ["a", 1]}}, "structured_outputs"),
        ({"priority": 2**63}, "priority"),
        ({"stop": [""]}, "stop"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_embeds"}]}]}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
    ],
    ids=str,
)
async def test_what_is_wrong_gets_a_400_that_names_it(pair, options, param):
    async with pair.session.post(pair.router.url + "/v1/chat/completions", json=say("hi") | options) as response:
        error = (await response.json())["error"]
    assert (response.status, error["type"], error["param"]) == (400, "BadRequestError", param)


@pytest.mark.parametrize(
    ("encode", "headers"),
    [
        (lambda text: codecs.BOM_UTF8 + text.encode(), {}),
        (lambda text: text.encode("utf-16"), {}),
        (lambda text: text.encode("utf-16-be"), {}),
        (lambda text: text.encode("utf-32"), {}),
        (lambda text: text.encode("utf-16-le"), {"Content-Type": "application/json; charset=UTF-16LE"}),
        (lambda text: text.encode(), {"Content-Type": "application/json; charset=UTF-8"}),
        (lambda text: text.encode(), {"Content-Type": "application/json; charset=ISO-8859-1"}),
        (lambda text: text.encode("latin-1"), {"Content-Type": 'application/json; charset="ISO-8859-1"'}),
        (lambda text: gzip.compress(text.encode()), {"Content-Encoding": "gzip"}),
    ],
)
async def test_bodies_as_people_send_them(pair, encode, headers):
    data = encode('{"prompt": "say: café"}')
    async with pair.session.post(pair.router.url + "/v1/completions", data=data, headers=headers) as response:
        assert (await response.json())["choices"][0]["text"] == "café"


async def test_unknown_models_and_routes_are_404s_in_openais_shape(pair):
    assert (await pair.refusal(say("hi", model="other")))["type"] == "NotFoundError"
    for path in ("/v1/models/other", "/v1/embeddings"):
        async with pair.session.get(pair.router.url + path) as response:
            assert (response.status, (await response.json())["error"]["type"]) == (404, "NotFoundError")


@http.either_way
async def test_a_workers_refusal_keeps_its_status_and_is_neither_retried_nor_an_error(pair, mode, caplog):
    caplog.set_level(logging.INFO)
    pair.prefill.at("render", invalid("SECRET is too long", "prompt"))
    error = await pair.refusal(mode(say("hi")))
    assert error == {"message": "SECRET is too long", "type": "BadRequestError", "param": "prompt", "code": 400}
    logged = [record for record in caplog.records if record.getMessage() == "request failed"]
    assert [(r.levelname, r.kind, r.param) for r in logged] == [("INFO", "invalid_request", "prompt")] * 2
    assert "SECRET" not in str([vars(record) for record in caplog.records])


async def test_a_stream_that_decode_refuses_before_any_token_gets_the_status(pair):
    pair.decode.at("submit", invalid("bad schema"))
    assert (await pair.refusal(http.streamed(say("hi", seed=1))))["code"] == 400


async def test_a_late_error_keeps_its_type_and_never_looks_like_an_end(pair):
    pair.decode.at("step", invalid("late"), skip=3)
    assert (await pair.refusal(say("hello there")))["code"] == 400
    pair.decode.at("step", invalid("late"), skip=3)
    async with pair.post(http.streamed(say("hello there"))) as response:
        *chunks, last = http.events(await response.text())
    assert (last["error"]["type"], last["error"]["message"]) == ("BadRequestError", "late")
    assert [(choice["text"], choice["finish"]) for choice in http.gather(chunks)["choices"]] == [("hell", None)]


async def test_a_fault_of_ours_is_a_500_that_leaks_nothing(pair, caplog):
    pair.decode.at("step", RuntimeError("SECRET"), times=99)
    error = await pair.refusal(say("hello"))
    assert error["code"] == 500 and "SECRET" not in error["message"]
    assert any(record.exc_info and record.exc_info[0] is RuntimeError for record in caplog.records)


async def test_one_prompts_error_cancels_the_rest_of_its_batch(pair):
    decoding = pair.decode.hang("step")
    pair.prefill.at("render", decoding.wait, skip=1)
    pair.prefill.at("render", invalid("the second is bad"), skip=1)
    assert (await pair.refusal({"prompt": ["one", "two"]}))["message"] == "the second is bad"


async def test_a_stream_reaches_its_error_however_busy_its_other_prompts_are(pair):
    router = pair.router.router
    pair.decode.at("step", invalid("late"), skip=6)
    with router.serving({}, "text_completion", "id") as span:
        async with router.generate([text(max_tokens=60000)] * 2, {}, True, span) as reply:
            await reply.take()
            with pytest.raises(ServeError, match="late"):
                for _ in range(20):
                    await asyncio.sleep(0.05)
                    await reply.take()


async def test_a_slow_prompt_does_not_hold_back_another_prompts_first_token(pair):
    gate = asyncio.Event()
    pair.prefill.at("prefill", gate.wait, skip=1)
    async with pair.post({"prompt": ["say: aa", "say: bb"], "stream": True}) as response:
        first = await response.content.readline()
        assert pair.router.metric("pdserve_first_token_seconds_count") == 1
        gate.set()
        chunks = http.events((first + await response.read()).decode())
    assert [choice["text"] for choice in http.gather(chunks)["choices"]] == ["aa", "bb"]


@http.either_way
@pytest.mark.parametrize("stop_first", [True, False])
async def test_the_reply_ends_when_every_choice_has_and_no_more_is_generated(pair, mode, stop_first):
    body = {"prompt": "x", "seed": 4, "n": 2, "max_tokens": 60, "return_token_ids": True}
    one, other = (await pair.ask(body))["choices"]
    stop_token = next(t for t in other["token_ids"][6:] if t not in one["token_ids"][:16] + other["token_ids"][:6])
    engine_ends = other["token_ids"].index(stop_token) + 1
    stop_ends = 5 if stop_first else 16
    assert (stop_ends < engine_ends) == stop_first
    before = pair.decode.engine.tokens_generated
    reply = await pair.ask(
        mode({**body, "stop": one["text"][stop_ends - 4 : stop_ends], "stop_token_ids": [stop_token]})
    )
    assert [choice["text"] for choice in reply["choices"]] == [
        one["text"][: stop_ends - 4],
        other["text"][: engine_ends - 1],
    ]
    await pair.settled()
    assert pair.decode.engine.tokens_generated - before == stop_ends + engine_ends


async def test_one_choices_error_stops_the_others(pair):
    pair.decode.at("step", invalid("late"), skip=4)
    assert (await pair.refusal({"prompt": "x", "n": 3, "max_tokens": 5000}))["message"] == "late"
    await pair.settled()
    assert pair.decode.engine.tokens_generated < 12


@http.either_way
@pytest.mark.parametrize(
    ("words", "options", "expected", "finish"),
    [
        ("abcdef", {"stop": "a"}, "", "stop"),
        ("abcdef", {"stop": "ab"}, "", "stop"),
        ("abcdef", {"stop": ["cde", "bcdx"]}, "ab", "stop"),
        ("abcdef", {"stop": "cd", "include_stop_str_in_output": True}, "abcd", "stop"),
        ("abcdef", {"stop": "efg"}, "abcdef", "stop"),
        ("abcdef", {"stop": "cdx", "max_tokens": 4}, "abcd", "length"),
        ("abcabc", {"stop": "b", "min_tokens": 3}, "abca", "stop"),
        ("안녕 🙂!", {"stop": "🙃"}, "안녕 🙂!", "stop"),
        ("안녕 🙂!", {"stop": "녕"}, "안", "stop"),
    ],
)
async def test_stops_and_split_characters_keep_logprobs_aligned(pair, mode, words, options, expected, finish):
    reply = await pair.ask(mode(say(words, logprobs=True, top_logprobs=2, return_token_ids=True, **options)))
    (choice,) = reply["choices"]
    assert (choice["text"], choice["finish"]) == (expected, finish)
    entries = choice["logprobs"]["content"]
    assert len(entries) == len(choice["token_ids"]) == reply["usage"]["completion_tokens"]
    assert bytes(byte for entry in entries for byte in entry["bytes"]) == bytes(
        t for t in choice["token_ids"] if t < 256
    )
    assert {len(entry["top_logprobs"]) for entry in entries} == {2}


@http.either_way
async def test_echo_has_the_prompts_logprobs_and_running_offsets(pair, mode):
    (choice,) = (await pair.ask(mode({"prompt": "say: ab", "echo": True, "logprobs": 0})))["choices"]
    assert choice["text"] == "say: abab"
    assert choice["logprobs"]["text_offset"] == list(range(10))
    assert choice["logprobs"]["token_logprobs"] == [None] + [-0.5] * 9


@http.either_way
@pytest.mark.parametrize(
    "row", [(), [Candidate(97, -math.inf, 1), Candidate(98, math.nan, 2)]], ids=["none", "infinite"]
)
async def test_missing_rows_and_minus_infinity_stay_valid_json(pair, monkeypatch, mode, row):
    monkeypatch.setattr(engine, "_row", lambda *_: row)
    body = mode(say("aaa", logprobs=True, top_logprobs=2, max_tokens=3))
    async with pair.post(body) as response:
        raw = await response.text()
    assert "Infinity" not in raw and "NaN" not in raw
    entries = http.read(200, raw, body)["choices"][0]["logprobs"]["content"]
    assert [(e["token"], e["logprob"], len(e["top_logprobs"])) for e in entries] == [("a", -9999.0, len(row))] * 3


async def test_request_ids_are_echoed_and_may_be_shared(pair):
    async def ask(words, given):
        async with pair.post(say(words), headers={"x-request-id": given}) as response:
            return response.headers["x-request-id"], (await response.json())["choices"][0]["message"]["content"]

    same = '"same" id'
    assert await asyncio.gather(ask("one", same), ask("two", same)) == [(same, "one"), (same, "two")]
    assert len((await ask("x", "long" * 100))[0]) == 32


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"prompt": ["a"] * 1025}, "the number of prompts is 1,025; the limit is 1,024"),
        ({"prompt": "a", "n": 129}, "n is 129; the limit is 128"),
        ({"prompt": ["a"] * 9, "n": 128}, "prompts times n is 1,152; the limit is 1,024"),
        ({"prompt": "a", "stop": list(map(str, range(65)))}, "stop strings is 65; the limit is 64"),
        ({"prompt": "a", "stop": "x" * 1025}, "a stop string's length is 1,025; the limit is 1,024"),
        ({"prompt": "a", "logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias is 1,025; the limit is 1,024"),
        ({"prompt": "a", "allowed_token_ids": [1] * 1025}, "allowed_token_ids is 1,025; the limit is 1,024"),
        ({"prompt": "a", "stop_token_ids": [1] * 101}, "stop tokens is 101; the limit is 100"),
        ({"prompt": "a", "metadata": json.loads("[" * 64 + "]" * 64)}, "the limit of 64 levels"),
        ({"messages": user("a", *[part("image", b"x")] * 2049)}, "media items is 2,049; the limit is 2,048"),
        ({"messages": user(*["a"] * 16385)}, "message parts is 16,385; the limit is 16,384"),
        ({"messages": user("a"), "tools": [1] * 16385}, "the size of tools is 16,385; the limit is 16,384"),
        ({"prompt": "a", "vllm_xargs": {"a": [1] * 16385}}, "values in vllm_xargs is 16,385; the limit is 16,384"),
        ({"messages": user("a") * 16385}, "messages is 16,385; the limit is 16,384"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_request_past_a_limit_is_refused_by_name(pair, body, named):
    assert named in (await pair.refusal(body))["message"]


async def test_requests_at_the_limits_are_served(pair):
    assert len((await pair.ask({"prompt": ["a"] * 8, "n": 128, "max_tokens": 2}))["choices"]) == 1024
    body = {"messages": user("say: ok", *[part("image", b"x")] * 2048), "metadata": json.loads("[" * 63 + "]" * 63)}
    assert (await pair.ask({**body, "stop": [f"{n}" * 512 for n in range(64)]}))["choices"][0]["text"] == "ok"


@pytest.mark.parametrize("compressed", [False, True])
async def test_a_body_over_the_limit_is_a_413(pair, compressed):
    reader, writer = await asyncio.open_connection("127.0.0.1", pair.router.router.config.http_port)
    data = gzip.compress(b" " * (65 << 20), 1) if compressed else b""
    headers = f"Content-Encoding: gzip\r\nContent-Length: {len(data)}" if compressed else f"Content-Length: {65 << 20}"
    writer.write(f"POST /v1/completions HTTP/1.1\r\nHost: x\r\n{headers}\r\n\r\n".encode() + data)
    assert b" 413 " in await reader.readline()
    await reader.readuntil(b"over the limit of 67,108,864 bytes")
    writer.close()


async def test_the_size_limit_holds_for_what_a_body_grows_into(pair, monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES", 1000)
    data, headers = b'{"prompt": "%b"}' % (b"\x80" * 500), {"Content-Type": "application/json; charset=windows-1252"}
    async with pair.session.post(pair.router.url + "/v1/completions", data=data, headers=headers) as response:
        assert response.status == 413


async def test_a_draining_router_finishes_its_requests_and_takes_no_more(pair):
    gate = asyncio.Event()
    reached = pair.decode.at("step", gate.wait)
    open_request = asyncio.create_task(pair.ask(http.streamed(say("hello"))))
    await reached.wait()
    pair.router.stop.set()
    await until(pair.router.router.unready)
    assert (await pair.refusal(say("x")))["code"] == 503
    gate.set()
    assert (await open_request)["choices"][0]["text"] == "hello"
    await pair.router.task


@pytest.mark.parametrize(("role", "point"), [("prefill", "render"), ("decode", "step")])
async def test_what_is_open_when_a_routers_grace_ends_is_told_why(cluster, role, point):
    await cluster.start(grace_seconds=0.05)
    getattr(cluster, role).hang(point, times=99)

    async def over_http(body):
        async with cluster.post(body) as response:
            reply = await response.text()
        error = (http.events(reply)[-1] if response.status == 200 else json.loads(reply))["error"]
        return error["code"], error["message"]

    async def over_grpc(call):
        with pytest.raises(ServeError) as caught:
            await call
        return errors.RULES[caught.value.kind].http_status, caught.value.message

    calls = [
        over_http(say("hello")),
        over_http(http.streamed(say("hello"))),
        over_grpc(cluster.client.complete(text())),
    ]
    calls += [over_grpc(cluster.client.tokenize("a"))] if point == "render" else []
    asking = asyncio.gather(*calls)
    await until(lambda: cluster.router.router.open_requests == len(calls))
    await until(lambda: getattr(cluster, role).state.requests >= 3)
    await cluster.router.drain()
    assert await asking == [(503, "the router has shut down: its grace of 0.05 s is over (--grace)")] * len(calls)
    assert cluster.router.metric("pdserve_requests_total", outcome="unavailable") == len(calls)
    await cluster.settled()


async def test_an_error_that_is_too_long_for_a_trailer_is_clipped(pair):
    pair.prefill.at("render", ServeError(Kind.INVALID_REQUEST, "é\n" * 20000))
    error = await pair.refusal(say("x"))
    assert error["code"] == 400 and error["message"].startswith("é\né\n")


@http.either_way
async def test_a_caller_that_hangs_up_on_its_last_byte_counts_as_served(pair, monkeypatch, mode):
    write_eof = web.StreamResponse.write_eof

    async def then_hang_up(response, data=b""):
        await write_eof(response, data)
        asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)

    monkeypatch.setattr(web.StreamResponse, "write_eof", then_hang_up)
    await pair.ask(mode({"prompt": "Hello", "max_tokens": 3}))
    await pair.settled()
    assert pair.router.metric("pdserve_requests_total", outcome="ok") == 1
