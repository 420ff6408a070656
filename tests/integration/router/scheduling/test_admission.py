"""Requests wait before their prefill, in order of priority, for room that the decode worker counts."""

import asyncio
import contextlib

import grpc
import pytest

from examples import own_router
from pdserve.client import AsyncClient, Kind, ServeError, chat, pb
from pdserve.contract import errors
from pdserve.router.scheduling.queue import FairQueue, Place
from pdserve_proto.v1 import worker_pb2 as wb
from tests.support import http
from tests.support.cluster import text, until

ONE_AT_A_TIME = ["--max-num-seqs=1"]


def resumes(router):
    return router.metric("pdserve_resumes_total")


def prefills(cluster):
    return sum(worker.engine.cache.outcomes["hold"] for worker in cluster.prefills)


def watch(worker, point, note):
    """Returns a list that gets `note(job)` whenever the engine reaches the point."""
    notes, earlier = [], worker.engine.hook

    async def hook(here, job):
        if here == point:
            notes.append(note(job))
        if earlier:
            await earlier(here, job)

    worker.engine.hook = hook
    return notes


def prompts_prefilled(cluster):
    return watch(cluster.prefill, "prefill", lambda job: bytes(job.prompt.token_ids).decode())


@contextlib.asynccontextmanager
async def occupied(cluster, client=None):
    """Keeps one sequence of the decode worker busy."""
    gate = asyncio.Event()
    reached = cluster.decode.at("step", gate.wait)
    running = asyncio.create_task((client or cluster.client).complete(text("hog")))
    await reached.wait()
    yield
    gate.set()
    await running


async def enqueue(cluster, asking):
    before, task = cluster.router.queued, asyncio.create_task(asking)
    await until(lambda: cluster.router.queued > before or task.done())
    return task


def prioritized(prompt, priority):
    return pb.GenerateRequest(text=prompt, priority=priority)


async def test_pictures_at_urls_that_work_once_outwait_the_lease(cluster):
    worker = {"lease": 1.5, "allowed_media_hosts": ["127.0.0.1"]}
    await cluster.start(step_ms=5, worker=worker, engine=["--max-num-seqs=2"])
    with http.file_server(lambda path, times: path.encode() if times == 1 else 403) as (url, asked):
        requests = [chat("Hi", images=[f"{url}/{number}"], max_tokens=30) for number in range(24)]
        answers = await asyncio.gather(*map(cluster.client.complete, requests))
    assert {len(answer.text) for answer in answers} == {30}
    assert (set(asked.values()), prefills(cluster), resumes(cluster.router)) == ({1}, 24, 0)
    assert not cluster.decode.engine.batch.queued
    await cluster.settled()


@pytest.mark.parametrize("short_of", ["--max-num-seqs=4", "--num-gpu-blocks-override=280"])
async def test_two_routers_do_not_overfill_a_worker_and_prefill_each_prompt_once(cluster, short_of):
    await cluster.start(step_ms=5, worker={"lease": 1.5}, engine=[short_of])
    first, clients = cluster.router, [cluster.client]
    await cluster.add_router()
    await cluster.joined(cluster.prefill, cluster.decode)
    clients.append(cluster.client)
    requests = [text(f"{number:1000}", max_tokens=20) for number in range(28)]
    await asyncio.gather(*(clients[number % 2].complete(each) for number, each in enumerate(requests)))
    assert (prefills(cluster), resumes(first), resumes(cluster.router)) == (28, 0, 0)
    assert not cluster.decode.engine.batch.queued
    await cluster.settled()


def link(bytes_per_second):
    """With these, a prompt of 2,000 tokens is a gigabyte."""
    return ["--kv-bytes-per-token=500000", f"--link-bytes-per-second={bytes_per_second}"]


async def test_a_slow_link_serves_in_turn_and_each_byte_moves_once(cluster):
    """All 40 at once would take twice as long as a hand-off is good for."""
    await cluster.start(worker={"lease": 2.4}, engine=link(12.5e9))
    await asyncio.gather(*(cluster.client.complete(text(f"{n:2000}", max_tokens=2)) for n in range(40)))
    assert (prefills(cluster), resumes(cluster.router)) == (40, 0)
    assert cluster.decode.engine.link.bytes_moved == pytest.approx(40 * 2001 * 500000)
    assert cluster.decode.engine.link.most_loads <= 2
    await cluster.settled()


async def test_a_fast_link_is_not_held_back(cluster):
    await cluster.start(engine=link(1e12))
    for _ in range(6):
        await cluster.client.complete(text("x" * 2000, max_tokens=2))
    gate = asyncio.Event()
    cluster.decode.at("load", gate.wait, times=99)
    asking = asyncio.gather(*(cluster.client.complete(text(f"{n:2000}", max_tokens=2)) for n in range(8)))
    await until(lambda: len(cluster.decode.engine.batch.running) == 8)
    gate.set()
    await asking


async def test_with_plain_room_prefill_does_not_wait_for_decode(pair, monkeypatch):
    worker = pair.router.router.pool.connections[1].worker
    monkeypatch.setattr(worker.decode_stream, "send", lambda _: None)
    monkeypatch.setattr(worker.room, "_send", lambda _: None)
    async with contextlib.aclosing(pair.client.generate(text("say: hi"))) as events:
        await anext(events)
        assert (await anext(events)).delta.text == "h"


async def test_the_next_request_is_prefilled_ahead_but_its_first_token_waits(cluster):
    await cluster.start(step_ms=10, engine=ONE_AT_A_TIME)
    cluster.prefill.at("prefill", lambda: asyncio.sleep(0.3))
    gate = asyncio.Event()
    last_step = cluster.decode.at("step", gate.wait, skip=3)
    first = asyncio.create_task(cluster.client.complete(text(max_tokens=5)))
    await last_step.wait()
    second = asyncio.create_task(cluster.client.complete(text("say: hi")))
    await until(lambda: cluster.decode.state.requests == 2)
    assert cluster.router.metric("pdserve_first_token_seconds_count") == 1
    gate.set()
    assert (len((await first).text), (await second).text) == (5, "hi")
    await cluster.settled()


async def test_priority_orders_the_queue_from_the_body_the_header_and_the_field(cluster):
    await cluster.start(engine=ONE_AT_A_TIME)
    order = prompts_prefilled(cluster)
    async with occupied(cluster):
        waiting = [
            await enqueue(cluster, cluster.ask({"prompt": "5", "priority": 2**63 - 1})),
            await enqueue(cluster, cluster.ask({"prompt": "3"})),
            await enqueue(cluster, cluster.ask({"prompt": "4"})),
            await enqueue(cluster, cluster.client.complete(prioritized("2", -1))),
            await enqueue(cluster, cluster.ask({"prompt": "1", "priority": 9}, headers={"X-Vllm-Priority": "-2"})),
        ]
    await asyncio.gather(*waiting)
    assert order == ["hog", *"12345"]
    error = await cluster.refusal({"prompt": "x"}, headers={"X-Vllm-Priority": "high"})
    assert (error["code"], error["param"]) == (400, "x-vllm-priority")


async def test_priority_goes_before_arrival_on_both_engines(pair):
    seen = [
        watch(pair.prefill, "prefill", lambda job: job.priority),
        watch(pair.decode, "submit", lambda j: j.priority),
    ]
    for priority in (2**63 - 1, 0, 0, -1, -(2**63)):
        await pair.client.complete(prioritized("x", priority))
    for last, early, late, urgent, first in seen:
        assert -(2**63) <= first < urgent < early < late < last < 2**63


async def test_a_worker_serves_routers_by_priority(cluster):
    await cluster.start(engine=ONE_AT_A_TIME)
    order, room = prompts_prefilled(cluster), cluster.decode.state.room
    async with occupied(cluster):
        low = await enqueue(cluster, cluster.client.complete(prioritized("low", 1)))
        await cluster.add_router()
        await cluster.joined(cluster.prefill, cluster.decode)
        high = await enqueue(cluster, cluster.client.complete(prioritized("high", -1)))
        await until(lambda: room.report().waiting == 2)
    await asyncio.gather(low, high)
    assert order == ["hog", "high", "low"]


async def test_api_keys_take_turns(cluster):
    await cluster.start(engine=ONE_AT_A_TIME, api_keys=["a", "b"])
    order = prompts_prefilled(cluster)
    async with AsyncClient(cluster.router.address, api_key="a", max_retries=0) as client, occupied(cluster, client):
        waiting = [
            await enqueue(cluster, cluster.ask({"prompt": key}, headers={"Authorization": f"Bearer {key}"}))
            for key in "aaaaabb"
        ]
    await asyncio.gather(*waiting)
    assert order[1:5].count("b") == 2


def test_an_overdue_request_gets_a_turn_under_endless_urgent_ones():
    queue, served = FairQueue(overdue_seconds=lambda: 20), []
    queue.add("low", Place(priority=1), now=0)
    queue.add("lower", Place(priority=2), now=0)
    for now in range(40):
        queue.add(now, Place(), now=now)
        served.append(next(queue.in_turn(now)))
        queue.remove(served[-1], admitted=True)
    assert (served.index("low"), served.index("lower")) == (20, 28)


async def test_a_request_takes_whichever_worker_has_room_first(cluster):
    await cluster.start(decodes=2, engine=ONE_AT_A_TIME)
    gates = [asyncio.Event(), asyncio.Event()]
    reached = [worker.at("step", gate.wait) for worker, gate in zip(cluster.decodes, gates, strict=True)]
    hogs = asyncio.gather(cluster.client.complete(text()), cluster.client.complete(text()))
    await asyncio.gather(*(each.wait() for each in reached))
    waiting = [await enqueue(cluster, cluster.client.complete(text("x" * size))) for size in (10, 5000, 10)]
    gates[1].set()
    assert {answer.summary.legs[1].worker_id for answer in await asyncio.gather(*waiting)} == {cluster.decodes[1].id}
    gates[0].set()
    await hogs
    await cluster.settled()


async def test_a_request_larger_than_the_worker_is_not_shut_out_by_small_ones(cluster):
    await cluster.start(engine=["--max-num-seqs=2"])
    order = prompts_prefilled(cluster)
    async with occupied(cluster):
        waiting = [await enqueue(cluster, cluster.client.complete(r)) for r in (text("large", n=3), text("small"))]
    await asyncio.gather(*waiting)
    assert order == ["hog", "large", "large", "large", "small"]


async def test_a_full_queue_turns_away_the_last_in_line(cluster):
    await cluster.start(engine=ONE_AT_A_TIME, max_queued=2)
    async with occupied(cluster):
        kept = await enqueue(cluster, cluster.ask({"prompt": "x"}))
        displaced = await enqueue(cluster, cluster.refusal({"prompt": "x"}))
        assert "limit of 2 requests (--max-queued)" in (await cluster.refusal({"prompt": "x"}))["message"]
        urgent = asyncio.create_task(cluster.ask({"prompt": "x", "priority": -1}))
        assert (await displaced)["code"] == 429
        assert prefills(cluster) == 1
    await asyncio.gather(kept, urgent)
    await cluster.settled()


async def test_a_long_wait_ends_with_a_retry_after_that_grows_with_the_queue(cluster):
    await cluster.start(engine=ONE_AT_A_TIME, queue_timeout_seconds=1.5)

    async def refused():
        async with cluster.post({"prompt": "x"}) as response:
            return response.status, response.headers["Retry-After"], "--queue-timeout" in await response.text()

    async with occupied(cluster):
        over_http = await enqueue(cluster, refused())
        with pytest.raises(ServeError) as caught:
            await cluster.client.complete(text())
        assert await over_http == (429, "2", True)
    assert (caught.value.kind, caught.value.retry_after_seconds, prefills(cluster)) == (Kind.OVERLOADED, 1.5, 1)
    await cluster.settled()


async def test_a_caller_that_hangs_up_leaves_the_queue(cluster):
    await cluster.start(engine=ONE_AT_A_TIME)
    async with occupied(cluster):
        for task in [
            await enqueue(cluster, c) for c in (cluster.ask({"prompt": "x"}), cluster.client.complete(text()))
        ]:
            task.cancel()
        await until(lambda: not cluster.router.queued and not cluster.decode.state.room.report().waiting)
    await cluster.settled()
    assert prefills(cluster) == 1


async def test_a_resume_goes_first_and_is_not_turned_away(cluster):
    await cluster.start(engine=ONE_AT_A_TIME, max_queued=1)
    gate, order = asyncio.Event(), prompts_prefilled(cluster)

    async def preempt():
        await gate.wait()
        raise ServeError(Kind.PREEMPTED, "scripted")

    reached = cluster.decode.at("step", preempt)
    resumed = asyncio.create_task(cluster.client.complete(prioritized("resumed", 5)))
    await reached.wait()
    new = [await enqueue(cluster, cluster.ask({"prompt": ["new"] * 3}))]
    gate.set()
    await asyncio.gather(resumed, *new)
    assert order.count("resumed") == 2 and order[-2:] == ["new", "new"]


async def test_a_drain_into_a_small_prefill_worker_ends_no_stream(cluster, monkeypatch):
    monkeypatch.setattr("pdserve.router.request.attempt._LATE_SECONDS", 60)  # Probes would be counted as requests.
    await cluster.worker("prefill", "--step-ms=30", max_requests=8)
    decodes = [await cluster.worker("decode", grace_seconds=0) for _ in range(2)]
    gate = asyncio.Event()
    for worker in decodes:
        worker.at("step", gate.wait, times=999)
    await cluster.start(0, 0, max_attempts=1, max_queued=200)
    asking = asyncio.gather(*(cluster.ask(http.streamed({"prompt": f"say: {n:3}"})) for n in range(120)))
    await until(lambda: sum(worker.state.requests for worker in decodes) == 120)
    cluster.prefill.at("render", ServeError(Kind.OVERLOADED, "another router filled it"), times=30)
    decodes[0].stop.set()
    await until(lambda: decodes[1].state.requests == 120)
    gate.set()
    assert [reply["choices"][0]["text"] for reply in await asking] == [f"{n:3}" for n in range(120)]
    await cluster.settled()


async def test_the_example_router_waits_for_room_before_its_prefill(cluster):
    await cluster.start(engine=ONE_AT_A_TIME)

    def ask():
        with (
            grpc.insecure_channel(cluster.prefill.address) as one,
            grpc.insecure_channel(cluster.decode.address) as two,
        ):
            return "".join(delta.text for delta in own_router.generate(one, two, chat("say: hi")))

    async with occupied(cluster):
        asking = asyncio.create_task(asyncio.to_thread(ask))
        await until(lambda: cluster.decode.state.room.report().waiting)
        assert prefills(cluster) == 1
    assert await asking == "hi"
    await cluster.settled()


async def test_a_reservation_lasts_as_long_as_its_call_and_a_bad_one_is_refused(cluster):
    await cluster.start(engine=ONE_AT_A_TIME)
    _, decode = await cluster.direct()
    holding = decode.Reserve(wb.ReserveRequest(reservation_id="r"))
    await holding.read()
    await until(lambda: not cluster.router.router.pool.connections[1].worker.room.free.sequences)
    waiting = await enqueue(cluster, cluster.client.complete(text()))
    for bad in ({"reservation_id": "r"}, {}, {"reservation_id": "s" * 257}, {"reservation_id": "s", "choices": 129}):
        with pytest.raises(grpc.RpcError) as caught:
            await decode.Reserve(wb.ReserveRequest(**bad)).read()
        assert errors.from_rpc(caught.value).kind is Kind.INVALID_REQUEST
    assert not prefills(cluster)
    holding.cancel()
    await waiting
    await cluster.settled()


async def test_a_call_with_no_reservation_fails_as_preempted_before_its_handoff_expires(cluster):
    await cluster.start(worker={"lease": 1}, engine=ONE_AT_A_TIME)
    prefill, decode = await cluster.direct()
    async with occupied(cluster):
        continuation = (await prefill.Prefill(cluster.prefill_request(text()))).continuation
        with pytest.raises(grpc.RpcError) as caught:
            await decode.Decode(wb.DecodeRequest(continuation=continuation)).read()
    assert errors.from_rpc(caught.value).kind is Kind.PREEMPTED
    await cluster.settled()


async def test_room_that_is_taken_and_freed_between_two_ticks_is_reported_free(cluster):
    await cluster.start()
    call = (await cluster.direct())[1].DecodeMany()
    await call.write(wb.DecodeManyRequest(watch_room=True))
    await asyncio.sleep(0.1)
    await call.write(wb.DecodeManyRequest(reserve={"reservation_id": "r", "choices": 1, "tokens": 9}))
    async with asyncio.timeout(10):
        while not (message := await call.read()).granted:
            pass
        assert message.room.free != message.room.capacity
        await call.write(wb.DecodeManyRequest(unreserve="r"))
        while (room := (await call.read()).room).free.sequences != room.capacity.sequences:
            pass
    call.cancel()
