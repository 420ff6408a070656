"""A router that cannot keep up joins more and turns new requests away. It cuts no stream, and blames no caller."""

import asyncio
import time

import pytest

from pdserve.client import Answer, Kind, ServeError
from pdserve.router import lag
from pdserve.router.fleet.decode_stream import DecodeStream
from pdserve.worker.services import outlet
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb
from tests.support import http
from tests.support.cluster import text, until


@pytest.fixture
def slow_reads(monkeypatch):
    """The router takes 60 ms for each message from decode. Gives the messages that it has read."""
    messages, run = [], DecodeStream.run

    class Slow:
        def __init__(self, stream):
            self._stream, self.write, self.cancel = stream, stream.write, stream.cancel

        async def read(self):
            await asyncio.sleep(0.06)
            messages.append(await self._stream.read())
            return messages[-1]

    async def run_slowly(self):
        open_stream = self._stub.DecodeMany
        self._stub.DecodeMany = lambda: Slow(open_stream())
        await run(self)

    monkeypatch.setattr(DecodeStream, "run", run_slowly)
    return messages


async def test_a_router_that_reads_slowly_gets_joined_tokens_and_every_stream_ends_well(
    slow_reads, cluster, monkeypatch
):
    monkeypatch.setattr(outlet, "_MOST_UNSENT_DELTAS", 100)
    await cluster.start(step_ms=1)
    body = http.streamed({"prompt": "Hello", "max_tokens": 1000})
    answer, *replies = await asyncio.gather(
        cluster.client.complete(text(max_tokens=1000)), *(cluster.ask(body) for _ in range(8))
    )
    assert len(answer.text) == 1000 and [reply["choices"][0]["text"] for reply in replies] == [answer.text] * 8
    assert len(slow_reads) < 500 and not cluster.router.metric("pdserve_resumes_total")
    await cluster.settled()


async def test_an_answer_that_decode_cannot_keep_for_a_slow_router_is_resumed(cluster, monkeypatch):
    await cluster.start()
    expected = await cluster.client.complete(text(max_tokens=120))
    monkeypatch.setattr(outlet, "_MOST_UNSENT_DELTAS", 0)
    cluster.prefill.at("prefill", lambda: monkeypatch.setattr(outlet, "_MOST_UNSENT_DELTAS", 1000), skip=1)
    request = text(max_tokens=120)
    request.output.logprobs = 1
    answer = await cluster.client.complete(request)
    assert (answer.text, len(answer.choices[0].logprobs)) == (expected.text, 120)
    assert cluster.router.metric("pdserve_resumes_total", cause="preempted") == 1
    await cluster.settled()


async def test_a_callers_own_router_that_stops_reading_is_told_to_resume(pair, monkeypatch):
    monkeypatch.setattr(outlet, "_MOST_UNSENT_DELTAS", 50)
    request = text(max_tokens=60000, n=8)
    request.output.logprobs = 20
    call = (await pair.direct())[1].DecodeMany(iter([wb.DecodeManyRequest(start={"request": request})]))
    await until(lambda: pair.decode.engine.tokens_generated and not pair.decode.state.requests)
    *_, last = [event async for step in call for event in step.events]
    assert last.error.kind == pb.ERROR_KIND_PREEMPTED


async def test_a_router_that_is_behind_turns_new_requests_away_and_serves_the_open_ones(cluster, monkeypatch):
    monkeypatch.setattr(lag, "_LOOK_SECONDS", 0.001)
    await cluster.start()
    gate, router = asyncio.Event(), cluster.router
    reached = cluster.decode.at("step", gate.wait, skip=3)
    running = asyncio.create_task(cluster.client.complete(text("say: hello")))
    await reached.wait()

    async def take_up_the_loop():
        while True:
            time.sleep(0.01)
            await asyncio.sleep(0)

    monkeypatch.setattr(lag, "_BEHIND_SECONDS", 0.005)
    busy = asyncio.create_task(take_up_the_loop())
    await until(lambda: router.metric("pdserve_lag_seconds") > 0.005)
    assert (await cluster.client.complete(text("say: a"))).text == "a"
    monkeypatch.setattr(lag, "_FEW_REQUESTS", 1)
    async with cluster.post({"prompt": "x"}) as response:
        assert (response.status, response.headers["Retry-After"]) == (429, "1")
    with pytest.raises(ServeError, match="the router is behind") as caught:
        await cluster.client.complete(text())
    assert caught.value.kind is Kind.OVERLOADED
    gate.set()
    assert (await running).text == "hello"
    busy.cancel()
    await until(lambda: not router.router.lag.turns_away(2))


async def test_a_stall_of_the_router_does_not_pass_for_a_slow_caller_or_turn_requests_away(cluster):
    await cluster.start(caller_timeout_seconds=0.4)
    router, said = cluster.router.router, ""
    with router.serving({}, "text_completion", "id") as span:
        async with router.generate([text("say: hello")], {}, True, span) as reply:
            while batch := await reply.take():
                if not said:
                    time.sleep(0.6)
                    await asyncio.sleep(0.01)
                said += batch[0][1].text
    assert said == "hello" and router.lag.seconds < 0.3


async def test_a_grpc_caller_that_reads_only_the_whole_answer_gets_few_deltas(cluster):
    await cluster.start(step_ms=2)
    request = text(max_tokens=100)
    streamed = [event async for event in cluster.client.generate(request)]
    request.whole = True
    whole = [event async for event in cluster.client.generate(request)]
    assert Answer.from_events(whole).choices[0].token_ids == Answer.from_events(streamed).choices[0].token_ids
    assert len(whole) < 10 < len(streamed)
