"""No request holds up another, whatever its size, and a slow reader is no dead one."""

import asyncio
import contextlib
import gzip
import io
import json
import socket

import msgspec
import pytest

from pdserve.client import Kind, ServeError, chat
from pdserve.contract import json_text
from pdserve.fronts.http.dialects import logprobs
from pdserve.runtime import time_slice
from pdserve.worker.services import wire
from pdserve_engine import limits
from tests.support import http
from tests.support.cluster import text, until


@contextlib.asynccontextmanager
async def counted(monkeypatch, owner, name, weight=lambda *_: 1):
    """Yields how much of this work was done in each pass of the event loop. With no time to a slice, that does not
    depend on the machine's speed."""
    passes, real = [0], getattr(owner, name)

    def counting(*arguments):
        passes[-1] += weight(*arguments)
        return real(*arguments)

    async def next_pass():
        while True:
            await asyncio.sleep(0)
            if passes[-1]:
                passes.append(0)

    monkeypatch.setattr(time_slice, "_SLICE_SECONDS", 0)
    monkeypatch.setattr(owner, name, counting)
    task = asyncio.create_task(next_pass())
    yield passes
    task.cancel()


@http.either_way
async def test_a_batch_of_scored_prompts_is_formatted_a_little_at_a_time(pair, monkeypatch, mode):
    prompts = [f"{number:500}" for number in range(32)]
    async with (
        counted(monkeypatch, wire, "_logprobs") as on_prefill,
        counted(monkeypatch, logprobs, "for_completion", lambda positions, *_: len(positions)) as on_router,
    ):
        reply = await pair.ask(mode({"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 1}))
    for passes in (on_prefill, on_router):
        assert sum(passes) == 32 * 501 and max(passes) <= 600
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        assert "".join(choice["logprobs"]["tokens"]) == choice["text"] and choice["text"][:-1] == prompt
        assert choice["logprobs"]["text_offset"] == list(range(501))
        assert len(choice.get("prompt_logprobs", ())) == (500 if mode is dict else 0)


async def test_the_parsers_of_many_choices_are_made_in_turn(pair, monkeypatch):
    async with counted(monkeypatch, pair.decode.engine.renderer, "pipeline") as passes:
        await pair.client.complete(text(n=32))
    assert sum(passes) == 32 and max(passes) <= 2


async def test_a_long_whole_answer_has_all_of_its_logprobs(pair):
    body = {"messages": [{"role": "user", "content": "x"}], "logprobs": True, "top_logprobs": 20, "max_tokens": 1100}
    (choice,) = (await pair.ask(body))["choices"]
    assert "".join(entry["token"] for entry in choice["logprobs"]["content"]) == choice["text"]
    assert len(choice["text"]) == 1100


@pytest.mark.parametrize("slice_bytes", [1, 2, 3, 1000])
def test_values_are_counted_without_those_that_strings_seem_to_hold(monkeypatch, slice_bytes):
    monkeypatch.setattr(json_text, "_SLICE_BYTES", slice_bytes)
    monkeypatch.setattr(limits, "JSON_NODES", 9)
    data = json.dumps({"a": ['x,"[{:,', "\\", ',\\",', "\\\\"], ",": [[1, 2], 3]}).encode()
    assert json_text.count_values(data, "it", 100) == 6
    assert json_text.count_outer_values(json.dumps([[1, 2, 3], '"],', [4, 5]]).encode()) == 3


@pytest.mark.parametrize(
    ("value", "count", "named"),
    [
        (b"1", 9 << 20, "JSON values in the body is 9,437,183; the limit is 8,388,608"),
        (b"1", 3 << 20, "JSON values in the body is 3,145,727; the limit is 2,097,152"),
        (b"[]", 1 << 20, "objects, arrays and keys in the body is 1,048,579; the limit is 524,288"),
        (b'"a"', 1 << 20, "the number of prompts is over the limit of 1,024"),
    ],
    ids=["for_the_router", "for_a_worker", "arrays", "prompts"],
)
async def test_a_huge_flat_array_is_refused_without_being_parsed(pair, monkeypatch, value, count, named):
    built, decode = [], msgspec.json.decode
    monkeypatch.setattr(msgspec.json, "decode", lambda data, **how: built.append(how["type"]) or decode(data, **how))
    data = b'{"prompt": [%b]}' % b",".join([value] * count)
    async with pair.session.post(pair.router.url + "/v1/completions", data=io.BytesIO(data)) as response:
        assert named in (await response.json())["error"]["message"]
    assert built in ([], [dict[str, msgspec.Raw]])


async def test_only_token_ids_may_be_very_many(pair):
    error = await pair.refusal({"prompt": "a", "structured_outputs": {"choice": [1] * 600_000}})
    assert "apart from its token ids, is 600,000; the limit is 524,288" in error["message"]


async def test_a_batch_may_have_more_values_than_one_prompt(pair, monkeypatch):
    monkeypatch.setattr(limits, "JSON_NODES", 100)
    monkeypatch.setattr(limits, "PROMPT_JSON_VALUES", 1000)
    reply = await pair.ask({"prompt": [[97] * 900] * 8, "max_tokens": 1})
    assert reply["usage"]["prompt_tokens"] == 7200


@pytest.mark.parametrize("compressed", [False, True])
async def test_large_bodies_wait_for_the_budget_and_small_ones_do_not(cluster, compressed):
    await cluster.start(body_budget_mib=5)
    budget, gate = cluster.router.router.budget, asyncio.Event()
    data = json.dumps({"prompt": "say: hi", "cache_salt": "s" * (2 << 20)}).encode()
    held, sent = [], gzip.compress(data) if compressed else data

    async def hold():
        held.append(cluster.router.metric("pdserve_body_bytes"))
        await gate.wait()

    async def ask():
        headers = {"Content-Encoding": "gzip"} if compressed else {}
        async with cluster.session.post(cluster.router.url + "/v1/completions", data=sent, headers=headers) as response:
            return (await response.json())["choices"][0]["text"]

    cluster.prefill.at("render", hold, times=8)
    asking = asyncio.gather(*(ask() for _ in range(8)))
    await until(lambda: held and len(held) + budget.waiting == 8)
    # Bodies of unknown size hold what has come of them, and one at a time may then pass the budget.
    assert budget.held <= budget.size + len(data) if compressed else budget.held == 2 * len(data)
    cluster.prefill.engine.hook = None
    assert (await cluster.ask({"prompt": "say: small"}))["choices"][0]["text"] == "small"
    with pytest.raises(ServeError, match=r"limit of 5 MiB of requests \(--body-budget\)") as caught:
        await cluster.client.tokenize(chat("Hi", images=[bytes(2 << 20)]))
    assert caught.value.kind is Kind.OVERLOADED
    gate.set()
    assert await asking == ["hi"] * 8
    await until(lambda: not budget.held)


async def test_a_trickling_body_does_not_keep_the_budget_from_others(cluster):
    await cluster.start(body_budget_mib=1, caller_timeout_seconds=0.5)
    reader, writer = await asyncio.open_connection("127.0.0.1", cluster.router.router.config.http_port)
    writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 1000000\r\n\r\n" + b" " * 100_000)
    await until(lambda: cluster.router.router.budget.held)
    other = asyncio.create_task(cluster.ask({"prompt": "say: hi", "cache_salt": "s" * 100_000}))
    while not (await asyncio.wait([other], timeout=0.05))[0]:
        writer.write(b" ")
    assert b" 408 " in await reader.readline() and other.result()["choices"][0]["text"] == "hi"
    writer.close()


async def test_inline_media_counts_against_the_workers_budget(cluster, monkeypatch):
    monkeypatch.setattr(limits, "WORKER_MEDIA_BYTES", 150)
    await cluster.start(max_attempts=1)
    gate = asyncio.Event()
    reached = cluster.prefill.at("prefill", gate.wait)
    asking = asyncio.gather(*(cluster.client.complete(chat("say: hi", images=[bytes(100)])) for _ in range(2)))
    await reached.wait()
    await until(lambda: cluster.router.metric("pdserve_resumes_total", cause="overloaded") >= 2)
    assert cluster.prefill.metric("pdserve_media_processed_total") == 1
    gate.set()
    assert [answer.text for answer in await asking] == ["hi", "hi"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_caller_that_reads_slowly_but_steadily_is_not_dropped(cluster, stream):
    """The reply is more than the kernel takes, and at this pace the router cannot write for several timeouts."""
    await cluster.start(caller_timeout_seconds=0.5)
    body = json.dumps({"prompt": ["x" * 60_000] * 4, "echo": True, "n": 32, "max_tokens": 1, "stream": stream})
    loop, data = asyncio.get_running_loop(), bytearray()
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        sock.connect(("127.0.0.1", cluster.router.router.config.http_port))
        sock.setblocking(False)
        await loop.sock_sendall(
            sock, f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        for _ in range(75):
            data += await loop.sock_recv(sock, 4096)
            await asyncio.sleep(0.02)
        while more := await loop.sock_recv(sock, 1 << 20):
            data += more
    assert data.count(b'"finish_reason":"length"') == 128


@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply_with_no_length_ends_for_a_caller_that_asks_to_keep_an_http_1_0_connection(pair, stream):
    body = json.dumps({"prompt": "x" * 60_000, "echo": True, "n": 8, "max_tokens": 1, "stream": stream})
    reader, writer = await asyncio.open_connection("127.0.0.1", pair.router.router.config.http_port)
    head = f"POST /v1/completions HTTP/1.0\r\nConnection: keep-alive\r\nContent-Length: {len(body)}"
    with contextlib.closing(writer):
        writer.write(f"{head}\r\n\r\n{body}".encode())
        data = await asyncio.wait_for(reader.read(), 20)
    assert data.count(b'"finish_reason":"length"') == 8


async def test_a_stream_that_is_far_behind_pauses_and_then_goes_on(pair, monkeypatch):
    expected = await pair.client.complete(text(max_tokens=600, n=2))
    monkeypatch.setattr(limits, "UNSENT_BYTES", 2000)
    router, texts = pair.router.router, ["", ""]
    with router.serving({}, "text_completion", "id") as span:
        async with router.generate([text(max_tokens=600, n=2)], {}, True, span) as reply:
            await until(lambda: not reply.outbox.has_room.is_set() and not pair.decode.state.requests)
            assert reply.answers[0].open_choices
            while batch := await reply.take():
                for _, delta in batch:
                    texts[delta.index] += delta.text
    assert texts == [choice.text for choice in expected.choices]
