"""No KV is leaked, and none is read twice."""

import asyncio
import contextlib

import grpc
import pytest

from pdserve.client import Kind, ServeError, chat
from pdserve.contract import errors
from pdserve_engine.errors import invalid
from pdserve_proto.v1 import worker_pb2 as wb
from scripts.samples import part, user
from tests.support.cluster import text, until

STAGES = [("prefill", "render"), ("prefill", "prefill"), ("decode", "submit"), ("decode", "load"), ("decode", "step")]


async def failure_of(call):
    with pytest.raises(grpc.RpcError) as caught:
        _ = [event async for event in call] if hasattr(call, "read") else await call
    return errors.from_rpc(caught.value)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("send_media", [False, True])
@pytest.mark.parametrize(("role", "point"), STAGES)
async def test_a_disconnect_at_any_stage_frees_everything(pair, monkeypatch, role, point, send_media, stream):
    if send_media:
        monkeypatch.setattr(pair.prefill.engine.renderer, "identify", None)
    reached = getattr(pair, role).hang(point, skip=point != "render", times=99)
    body = {"messages": user("Hi", part("image", b"picture")), "n": 3, "stream": stream, "max_tokens": 9999}
    asking = asyncio.create_task(pair.ask(body))
    await reached.wait()
    asking.cancel()
    await pair.settled()
    assert pair.router.metric("pdserve_requests_total", outcome="cancelled") == 1


async def test_a_cancel_while_prefills_response_is_on_its_way_frees_its_kv(pair, monkeypatch):
    worker = next(iter(pair.router.router.pool.groups.values())).prefill[0]
    real, answered = worker.prefill, asyncio.Event()

    async def delayed(*call):
        await real(*call)
        answered.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(worker, "prefill", delayed)
    asking = asyncio.create_task(pair.client.complete(text(n=2)))
    await answered.wait()
    asking.cancel()
    await pair.settled()
    assert pair.prefill.engine.cache.outcomes["free"] == 2


async def test_a_call_that_never_reaches_decode_is_released_there(pair, monkeypatch):
    link = next(iter(pair.router.router.pool.groups.values())).decode[0].decode_stream
    reached = asyncio.Event()
    monkeypatch.setattr(link, "start", lambda *_: reached.set() or asyncio.Future())
    asking = asyncio.create_task(pair.client.complete(text()))
    await reached.wait()
    asking.cancel()
    await pair.settled()
    assert pair.prefill.engine.cache.outcomes["release"] == 1


async def test_kv_is_freed_on_prefill_if_decode_dies_between_the_legs(cluster):
    await cluster.start(worker_wait_seconds=0)

    async def lose_decode():
        await cluster.decode.kill()
        await until(lambda: cluster.decode.id not in cluster.router.serving())

    cluster.prefill.at("prefill", lose_decode)
    assert (await cluster.refusal({"prompt": "x"}))["code"] == 503
    await cluster.settled()
    assert cluster.prefill.engine.cache.outcomes["free"] == 1


async def test_kv_that_a_lost_decode_worker_accepted_is_left_to_the_lease(cluster):
    await cluster.start(worker_wait_seconds=0)
    reached = cluster.decode.hang("load")
    cluster.decode.engine.release = lambda _: None  # A killed process releases nothing.
    asking = asyncio.create_task(cluster.refusal({"prompt": "x"}))
    await reached.wait()
    await cluster.decode.kill()
    assert (await asking)["code"] == 503
    await asyncio.sleep(0.2)
    assert cluster.prefill.engine.cache.outcomes == {"hold": 1}


@pytest.mark.parametrize("options", [{"max_tokens": 1}, {"stop": ["h"]}, {"stop_token_ids": [ord("h")]}])
async def test_an_answer_that_ends_on_prefill_never_reaches_decode(pair, options):
    assert len((await pair.client.complete(text("say: hi", **options))).summary.legs) == 1
    assert pair.prefill.engine.cache.outcomes["free"] == 1


async def test_decode_releases_what_it_refuses(pair):
    pair.decode.at("submit", invalid("no"), times=3)
    assert (await pair.refusal({"prompt": "x", "n": 3}))["code"] == 400
    await pair.settled()
    assert pair.prefill.engine.cache.outcomes["release"] == 3


async def test_a_dead_routers_requests_are_dropped(pair):
    reached = pair.decode.hang("load")
    asking = asyncio.create_task(pair.client.complete(text()))
    await reached.wait()
    for member in pair.router.router.pool.connections:
        await member._channel.close()
    await until(lambda: not pair.decode.state.requests and not pair.prefill.engine.cache.blocks_held)
    asking.cancel()
    with contextlib.suppress(asyncio.CancelledError, ServeError):
        await asking


async def test_a_handoff_works_once(pair):
    prefill, decode = await pair.direct()
    continuation = (await prefill.Prefill(pair.prefill_request(text("say: hi")))).continuation
    request = wb.DecodeRequest(continuation=continuation)
    assert "".join([event.delta.text async for event in decode.Decode(request)]) == "i"
    error = await failure_of(decode.Decode(request))
    assert (error.kind, error.message) == (Kind.HANDOFF_REFUSED, "the hand-off is refused: it has been used")
    await decode.Release(wb.ReleaseRequest(handoffs=[continuation.choices[0].handoff]))


async def test_a_released_handoff_is_refused(pair):
    prefill, decode = await pair.direct()
    continuation = (await prefill.Prefill(pair.prefill_request(text()))).continuation
    error = await failure_of(decode.Release(wb.ReleaseRequest(handoffs=[b"{}", continuation.choices[0].handoff])))
    assert "malformed" in error.message
    assert "has been used" in (await failure_of(decode.Decode(wb.DecodeRequest(continuation=continuation)))).message


async def test_a_handoff_for_another_worker_is_refused_and_left_alone(pair):
    prefill, decode = await pair.direct()
    request = wb.PrefillRequest(request=text(), decode_worker_id="other", prefill_id="p")
    continuation = (await prefill.Prefill(request)).continuation
    assert (
        "another decode worker"
        in (await failure_of(decode.Decode(wb.DecodeRequest(continuation=continuation)))).message
    )
    assert pair.prefill.engine.cache.blocks_held
    await prefill.Abandon(wb.AbandonRequest(prefill_id="p"))


@pytest.mark.parametrize("other", [chat("Ho", images=[b"a"]), chat("Hi", images=[b"b"])], ids=["text", "picture"])
async def test_a_handoff_for_another_prompt_is_refused(pair, other):
    prefill, decode = await pair.direct()
    one, two = [
        (await prefill.Prefill(pair.prefill_request(r))).continuation for r in (chat("Hi", images=[b"a"]), other)
    ]
    one.choices[0].handoff, two.choices[0].handoff = two.choices[0].handoff, one.choices[0].handoff
    for each in (one, two):
        assert "another prompt" in (await failure_of(decode.Decode(wb.DecodeRequest(continuation=each)))).message
    assert not pair.prefill.engine.cache.outcomes["read"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda c: setattr(c, "plan", b""), "the plan cannot be read"),
        (lambda c: c.prompt_token_ids.append(1), "the plan is for another prompt"),
        (lambda c: setattr(c.choices[0], "index", 1), "index below 1"),
        (lambda c: c.choices[0].token_ids.append(9999), "not in the vocabulary"),
        (lambda c: c.choices[0].token_ids.extend([1] * 40), "already finished"),
    ],
)
async def test_a_damaged_continuation_is_refused_and_its_kv_released(pair, damage, cause):
    prefill, decode = await pair.direct()
    continuation = (await prefill.Prefill(pair.prefill_request(text()))).continuation
    damage(continuation)
    error = await failure_of(decode.Decode(wb.DecodeRequest(continuation=continuation)))
    assert error.kind is Kind.INVALID_REQUEST and cause in error.message


async def test_calls_in_parts_are_put_together_and_a_bad_one_fails_alone(pair):
    _, decode = await pair.direct()
    data = wb.DecodeRequest(request=text("say: hi")).SerializeToString()
    messages = [
        wb.DecodeManyRequest(call_id=1, start_part=data[:5]),
        wb.DecodeManyRequest(call_id=2, start_part=b"\xff\xff"),
        wb.DecodeManyRequest(call_id=1, start_part=data[5:]),
        *(wb.DecodeManyRequest(call_id=call_id, start={}) for call_id in (2, 1)),
    ]
    events = [event async for step in decode.DecodeMany(iter(messages)) for event in step.events]
    assert "".join(event.delta.text for event in events if event.call_id == 1) == "hi"
    assert [event.error.param for event in events if event.call_id == 2] == ["start_part"]


async def test_a_callers_own_router_can_have_prefill_decline_a_prompt_behind_others(pair):
    reached, ahead = pair.prefill.hang("prefill"), asyncio.create_task(pair.client.complete(text("x" * 100)))
    await reached.wait()
    prefill, _ = await pair.direct()
    hints = [wb.Hint(router_id="mine", most_tokens_ahead=most) for most in (1, 10_000)]
    declined, taken = [
        await prefill.Prefill(pair.prefill_request(text(), hint=hint, prefill_id="mine")) for hint in hints
    ]
    assert declined.declined.prompts == 1 and not declined.continuation.plan and taken.continuation.plan
    await prefill.Abandon(wb.AbandonRequest(prefill_id="mine"))
    ahead.cancel()
