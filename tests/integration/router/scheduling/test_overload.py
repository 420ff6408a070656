"""Full queues and callers that do not read."""

import asyncio
import json
import socket

import pytest

from pdserve.client import Kind, ServeError, chat
from pdserve.router.scheduling import window
from pdserve.transport import rpc
from pdserve_engine import limits
from tests.support import http
from tests.support.cluster import text, until


async def test_a_full_router_is_a_429_and_costs_no_prefill(cluster):
    await cluster.start(max_requests=2)
    gate = asyncio.Event()
    cluster.decode.at("step", gate.wait, times=2)
    running = [asyncio.create_task(cluster.client.complete(text())) for _ in range(2)]
    await until(lambda: cluster.decode.state.requests == 2)
    async with cluster.post({"prompt": "x", "stream": True}) as response:
        assert (response.status, response.headers["Retry-After"]) == (429, "1")
        assert "limit of 2 requests" in await response.text()
    with pytest.raises(ServeError) as caught:
        await cluster.client.complete(text())
    assert caught.value.kind is Kind.OVERLOADED
    assert cluster.prefill.engine.cache.outcomes["hold"] == 2
    gate.set()
    await asyncio.gather(*running)


async def _stop_reading(cluster):
    body = json.dumps({"prompt": "x", "stream": True, "max_tokens": 60000, "logprobs": 20, "n": 8})
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    sock.connect(("127.0.0.1", cluster.router.router.config.http_port))
    sock.sendall(f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    await until(lambda: cluster.decode.state.requests)
    return sock


@pytest.mark.parametrize("bound", ["time", "bytes"])
async def test_a_caller_that_stops_reading_holds_up_nobody_and_is_dropped(cluster, monkeypatch, bound):
    monkeypatch.setattr(limits, "UNSENT_BYTES", 200_000 if bound == "bytes" else limits.UNSENT_BYTES)
    await cluster.start(caller_timeout_seconds=0.5 if bound == "time" else 3)
    with await _stop_reading(cluster):
        assert (await cluster.client.complete(text("say: hi"))).text == "hi"
        await until(lambda: not cluster.decode.state.requests, 120)
        assert bool(cluster.router.router.open_requests) == (bound == "bytes")
        await until(lambda: cluster.router.metric("pdserve_requests_total", outcome="slow_caller"))
    await cluster.settled()


async def test_a_silent_stream_survives_pings_and_the_caller_timeout(cluster, monkeypatch):
    for name in ("_SERVER", "_CHANNEL"):
        options = dict(getattr(rpc, name)) | {"grpc.keepalive_time_ms": 100}
        monkeypatch.setattr(rpc, name, list(options.items()))
    await cluster.start(caller_timeout_seconds=0.2)
    cluster.decode.at("step", lambda: asyncio.sleep(4), times=2)
    body = http.streamed({"prompt": "say: hi"})
    answer, reply = await asyncio.gather(cluster.client.complete(text("say: hi")), cluster.ask(body))
    assert (answer.text, len(answer.summary.legs), reply["choices"][0]["text"]) == ("hi", 2, "hi")


async def test_a_caller_that_is_behind_gets_merged_deltas(pair):
    router = pair.router.router
    with router.serving({}, "text_completion", "id") as span:
        async with router.generate([text("say: hello")], {}, True, span) as reply:
            await until(lambda: not reply.answers[0].open_choices)
            ((_, delta),) = await reply.take()
    assert (delta.text, len(delta.token_ids), delta.usage.completion_tokens) == ("hello", 6, 6)


async def test_a_batch_larger_than_a_worker_is_served(cluster):
    await cluster.start(worker={"max_requests": 8})
    assert len((await cluster.ask({"prompt": ["x"] * 20, "n": 2}))["choices"]) == 40


@pytest.mark.parametrize("on_decode", [True, False])
async def test_an_oversized_call_fails_alone(cluster, monkeypatch, on_decode):
    options = dict(rpc._SERVER) | {"grpc.max_receive_message_length": 2 << 20}
    monkeypatch.setattr(rpc, "_SERVER", list(options.items()))
    monkeypatch.setattr("pdserve.worker.services.decode._MOST_CALL_BYTES", 2 << 20)
    await cluster.start(sidecar=on_decode)
    gate = asyncio.Event()
    reached = cluster.decode.at("step", gate.wait)
    bystander = asyncio.create_task(cluster.client.complete(text()))
    await reached.wait()
    assert (await cluster.refusal({"prompt": "x", "cache_salt": "s" * (3 << 20)}))["code"] == 413
    gate.set()
    assert len((await bystander).summary.legs) == 2 - on_decode


async def test_media_that_waits_for_the_engine_is_bounded(cluster, monkeypatch):
    monkeypatch.setattr(limits, "WORKER_MEDIA_BYTES", 40 * 100)
    monkeypatch.setattr(window.Window, "takes", lambda *_: True)  # As if the worker had other routers too.
    await cluster.start(worker={"allowed_media_hosts": ["127.0.0.1"]}, queue_timeout_seconds=0.2)
    gate = asyncio.Event()
    cluster.prefill.at("prefill", gate.wait, times=32)
    with http.file_server(lambda *_: b"x" * 100) as (url, _):
        request, waiting = chat("Hi", images=[url]), []
        for count in range(1, 41):
            waiting.append(asyncio.create_task(cluster.client.complete(request)))
            await until(lambda count=count: cluster.prefill.server._fetcher.shares.total == 100 * count)
        with pytest.raises(ServeError, match="holds its limit of 4,000 media bytes") as caught:
            await cluster.client.complete(request)
        assert caught.value.kind is Kind.OVERLOADED
        assert cluster.prefill.metric("pdserve_media_items_total") == 32
        assert (await cluster.client.complete(text("say: hi"))).text == "hi"
        gate.set()
        await asyncio.gather(*waiting)
        await cluster.client.complete(request)
