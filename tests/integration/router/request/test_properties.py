"""Seeded random faults and random input, through the real handlers."""

import asyncio
import copy
import json
import random

import grpc
import pytest

from pdserve.client import Kind, ServeError, chat
from pdserve.contract import errors
from pdserve_engine.errors import invalid
from pdserve_proto.v1 import worker_pb2 as wb
from scripts.samples import part, user
from tests.support import http
from tests.support.fuzz import CHAT, COMPLETION, mutated_bytes, mutated_json

RECOVERABLE = {
    "render": [Kind.DRAINING, Kind.OVERLOADED],
    "media": [Kind.OVERLOADED],
    "prefill": [Kind.PREEMPTED, Kind.OVERLOADED],
    "submit": [Kind.MEDIA_NEEDED, Kind.OVERLOADED, Kind.DRAINING],
    "load": [Kind.KV_LOAD_FAILED, Kind.PREEMPTED],
    "step": [Kind.PREEMPTED, Kind.DRAINING, Kind.KV_LOAD_FAILED],
}


def random_body(rng):
    words = "".join(rng.choices(["a", "b", " ", "안", "🙂", "ab"], k=rng.randrange(1, 12)))
    prompt = rng.choice([f"say: {words}", words])
    options = {"n": rng.choice([1, 1, 3]), "max_tokens": rng.randrange(1, 24), "return_token_ids": True}
    options |= {"seed": rng.choice([None, 1]), "stop": rng.choice([None, "ba", ["안🙂", "bb "]])}
    if rng.random() < 0.5:
        return {"prompt": [prompt, "x"], "logprobs": 1, "echo": rng.random() < 0.5, **options}
    return {"messages": user(prompt, part("image", rng.randbytes(4))), "logprobs": True, **options}


def disturb(cluster, rng, *, fatal):
    """At each of the engines' awaits: a pause, a failure, or nothing."""

    async def hook(point, job):
        draw = rng.random() * (4 if point == "step" else 1)
        if draw < 0.08:
            raise ServeError(rng.choice(RECOVERABLE[point]), "scripted")
        if draw < 0.09 and fatal:
            raise invalid("scripted")
        if draw < 0.3:
            await asyncio.sleep(rng.random() / 200)

    for worker in (*cluster.prefills, *cluster.decodes):
        worker.engine.hook = hook


def comparable(reply):
    reply["usage"].pop("prompt_tokens_details")
    for choice in reply["choices"]:
        choice.pop("prompt_logprobs", None)
    return reply


@pytest.mark.parametrize("seed", range(4))
async def test_wherever_a_stream_is_resumed_its_deltas_join_to_the_whole_reply(cluster, seed):
    await cluster.start(2, 2, max_attempts=99)
    rng = random.Random(seed)
    bodies = [random_body(rng) for _ in range(40)]
    expected = [comparable(await cluster.ask(body)) for body in bodies]
    disturb(cluster, rng, fatal=False)
    replies = await asyncio.gather(*(cluster.ask(http.streamed(body)) for body in bodies))
    assert list(map(comparable, replies)) == expected
    assert cluster.router.metric("pdserve_resumes_total", cause="preempted")
    await cluster.settled()


@pytest.mark.parametrize("seed", range(8))
async def test_each_request_ends_once_and_each_handoff_is_settled_once(cluster, seed):
    await cluster.start(2, 2, max_attempts=3)
    rng = random.Random(seed)
    bodies = [rng.choice([dict, http.streamed])(random_body(rng)) for _ in range(50)]
    expected = [comparable(await cluster.ask(body)) for body in bodies]
    disturb(cluster, rng, fatal=True)

    async def check(body, wanted):
        async with cluster.post(body) as response:
            raw = await response.text()
        chunks = http.events(raw) if response.content_type == "text/event-stream" else [json.loads(raw)]
        assert sum(chunk == "[DONE]" or "error" in chunk for chunk in chunks[:-1]) == 0
        if "error" not in chunks[-1]:
            assert comparable(http.read(response.status, raw, body)) == wanted
            return "right"
        assert chunks[-1]["error"]["code"] in (400, 429, 503)
        for choice in http.gather(chunks[:-1])["choices"]:
            assert any(whole["text"].startswith(choice["text"]) for whole in wanted["choices"])
        return "typed error"

    async def run(body, wanted):
        task = asyncio.create_task(check(body, wanted))
        if rng.random() < 0.4:
            # Counting turns of the loop lands the cancel on any await of the flow.
            for _ in range(rng.randrange(120)):
                await asyncio.sleep(0)
            task.cancel()
        await asyncio.wait([task])
        return "cancelled" if task.cancelled() else task.result()

    outcomes = await asyncio.gather(*map(run, bodies, expected))
    assert {"right", "cancelled"} <= set(outcomes)
    await asyncio.sleep(0.1)
    await cluster.settled()
    assert not cluster.router.router.open_requests


@pytest.mark.parametrize("seed", range(4))
async def test_no_body_gets_a_500(pair, seed):
    rng, statuses = random.Random(seed), set()
    for _ in range(300):
        body = rng.choice([CHAT, COMPLETION])
        data = json.dumps(mutated_json(rng, copy.deepcopy(body))).encode()
        data = mutated_bytes(rng, data) if rng.random() < 0.2 else data
        async with pair.session.post(pair.router.url + http.route(body), data=data) as response:
            raw = await response.text()
        assert response.status in (200, 400, 404) and '"code":500' not in raw, (data, raw)
        statuses.add(response.status)
    assert {200, 400} <= statuses


@pytest.mark.parametrize("field", ["plan", "media_identity", "handoff"])
async def test_no_damage_to_a_continuation_gets_a_wrong_answer_or_an_untyped_error(pair, field):
    rng, (prefill, decode) = random.Random(field), await pair.direct()
    request = chat("Hi", images=[b"picture"], max_tokens=3)
    expected = (await pair.client.complete(request)).text[1:]
    for _ in range(100):
        continuation = (await prefill.Prefill(pair.prefill_request(request))).continuation
        handoff, holder = (
            continuation.choices[0].handoff,
            continuation.choices[0] if field == "handoff" else continuation,
        )
        good = getattr(holder, field)
        bad = (
            mutated_bytes(rng, good) if rng.random() < 0.5 else json.dumps(mutated_json(rng, json.loads(good))).encode()
        )
        setattr(holder, field, bad)
        try:
            events = [
                event async for event in decode.Decode(wb.DecodeRequest(continuation=continuation, request=request))
            ]
            assert "".join(event.delta.text for event in events) == expected
        except grpc.RpcError as error:
            assert errors.from_rpc(error).kind is {"plan": Kind.INVALID_REQUEST, "handoff": Kind.HANDOFF_REFUSED}[field]
        await decode.Release(wb.ReleaseRequest(handoffs=[handoff]))
