"""`PrefillInTurn`, and the router's use of it."""

import asyncio
import gc

import grpc
import pytest

from pdserve.client import Kind, ServeError
from pdserve.contract import errors
from pdserve.router.fleet import prefill_streams
from pdserve.transport import rpc
from pdserve.worker.services.prefill import PrefillServicer
from pdserve_proto.v1 import worker_pb2 as wb
from tests.support.cluster import text, until


@pytest.fixture
def calls(monkeypatch):
    """The gRPC call that has carried each prefill."""
    seen, real = [], PrefillServicer._prefill

    def noting(self, request, context, *more):
        seen.append(context)
        return real(self, request, context, *more)

    monkeypatch.setattr(PrefillServicer, "_prefill", noting)
    return seen


def routers_worker(cluster):
    return next(iter(cluster.router.router.pool.groups.values())).prefill[0]


def idle(cluster):
    return [stream for stream, _ in routers_worker(cluster)._prefill_streams._idle]


async def say(cluster, word):
    answer = await cluster.client.complete(text(f"say: {word}"), timeout=20)
    assert (answer.text, len(answer.summary.legs)) == (word, 2)


async def test_prompts_that_come_one_by_one_share_a_call(calls, pair):
    for word in ("one", "two", "three"):
        await say(pair, word)
    assert calls == [calls[0]] * 3


async def test_no_prompt_waits_for_the_one_on_the_stream_or_ends_with_it(calls, pair):
    reached = pair.prefill.hang("render")
    first = asyncio.create_task(say(pair, "first"))
    await reached.wait()
    go_on = asyncio.Event()
    reached = pair.prefill.at("prefill", go_on.wait)
    second = asyncio.create_task(say(pair, "second"))
    await reached.wait()
    first.cancel()
    await until(lambda: pair.prefill.state.requests == 1)
    go_on.set()
    await second
    assert calls[0] is not calls[1]
    await say(pair, "third")
    assert calls[2] is calls[1]


async def test_a_refusal_is_the_callers_alone_and_a_new_stream_follows(calls, pair):
    pair.prefill.at("render", ServeError(Kind.INVALID_REQUEST, "not this one", "prompt"))
    with pytest.raises(ServeError, match="not this one") as caught:
        await say(pair, "no")
    assert (caught.value.kind, caught.value.param) == (Kind.INVALID_REQUEST, "prompt")
    await say(pair, "later")
    await say(pair, "again")
    assert calls[-1] is calls[-2]


async def test_an_old_stream_is_replaced_but_not_under_a_request(calls, pair, monkeypatch):
    monkeypatch.setattr(prefill_streams, "_LIFE_SECONDS", 0)
    pair.prefill.at("prefill", lambda: asyncio.sleep(1.2))
    await say(pair, "slow")
    await until(lambda: calls[0].done())
    await say(pair, "next")
    assert calls[0] is not calls[1]


@pytest.mark.parametrize("failure", [asyncio.InvalidStateError(), grpc.RpcError()])
async def test_a_request_that_the_stream_does_not_take_gets_a_new_one(pair, monkeypatch, failure):
    async def fail(_):
        raise failure

    monkeypatch.setattr(idle(pair)[-1], "write", fail)
    await say(pair, "hi")


async def test_a_request_goes_on_if_its_worker_is_lost_while_a_stream_opens(pair):
    worker = routers_worker(pair)
    real = worker.prefill

    async def just_then(*call):
        worker._prefill_streams.close()
        asyncio.get_running_loop().call_soon(worker.lose)
        return await real(*call)

    worker.prefill = just_then
    answer = await pair.client.complete(text("say: hi"), timeout=20)
    assert (answer.text, answer.summary.legs[0].failure) == ("hi", Kind.WORKER_LOST.value)


async def test_an_idle_stream_keeps_no_request_in_memory(pair):
    await say(pair, "hi")
    gc.collect()
    requests = [each for each in gc.get_objects() if type(each) is wb.PrefillRequest]
    assert not [each for each in requests if each.decode_worker_id == pair.decode.id]


async def test_a_caller_with_its_own_router_gets_an_answer_to_each_until_one_fails(pair):
    prefill, _ = await pair.direct()
    assert pair.prefill.state.info.prefills_in_turn and not pair.decode.state.info.prefills_in_turn
    requests = [pair.prefill_request(text(f"say: {word}", max_tokens=1)) for word in "ab"]
    assert [each.deltas[0].text async for each in prefill.PrefillInTurn(iter(requests))] == ["a", "b"]
    stream = prefill.PrefillInTurn(iter([requests[0], wb.PrefillRequest()]))
    assert (await stream.read()).deltas[0].text == "a"
    with pytest.raises(grpc.RpcError) as caught:
        await stream.read()
    assert errors.from_rpc(caught.value).param == "decode_worker_id"


async def test_malformed_protobuf_on_the_stream_is_the_callers_mistake(pair):
    async with rpc.channel(pair.prefill.address, None) as channel:
        stream = channel.stream_stream("/pdserve.v1.PrefillService/PrefillInTurn")()
        await stream.write(b"\xff\xff\xff")
        with pytest.raises(grpc.RpcError) as caught:
            await stream.read()
    assert errors.from_rpc(caught.value).kind is Kind.INVALID_REQUEST
