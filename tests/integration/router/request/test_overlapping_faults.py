"""Faults that come together, and who is blamed for them."""

import asyncio
import signal
import time

import grpc
import pytest

from pdserve.client import AsyncClient, Kind, ServeError, chat
from pdserve.router.request import retry
from pdserve.transport import net, rpc
from pdserve.transport.net import free_port
from pdserve.worker.capacity.account import Watcher
from pdserve.worker.services.common import StatusServicer
from pdserve.worker.services.prefill import PrefillServicer
from scripts.processes import Fleet, wait_until
from scripts.relay import Relay
from tests.support import http
from tests.support.cluster import text, until

ROLES = ("prefill", "decode")


async def test_two_of_four_decode_workers_freeze_and_no_stream_is_lost(tmp_path):
    with Fleet(tmp_path) as fleet:
        prefill = fleet.worker("prefill", "m", "--engine=scripted")
        decodes = [fleet.worker("decode", "m", "--engine=scripted", "--step-ms=100") for _ in range(4)]
        router = fleet.router([prefill], decodes, "--worker-timeout=3").wait_ready()
        wait_until(lambda: router.metric("pdserve_workers", role="decode") == 4, 60, "the workers")
        async with AsyncClient(router.address, max_retries=0) as client:
            words = [f"{number:030}" for number in range(120)]
            asking = asyncio.gather(*(client.complete(text(f"say: {each}")) for each in words))
            await until(lambda: all(worker.metric("pdserve_worker_requests") for worker in decodes[:2]))
            decodes[0].signal(signal.SIGSTOP)
            await asyncio.sleep(1.5)
            decodes[1].signal(signal.SIGSTOP)
            assert [answer.text for answer in await asking] == words
        assert router.metric("pdserve_resumes_total", cause="worker_lost")


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_a_worker_that_froze_a_moment_before_a_resume_came_is_not_held_against_it(tmp_path, role):
    """Its last heartbeat is still fresh. The second decode worker freezes once it has granted the reservation."""
    with Fleet(tmp_path) as fleet:
        flags = ["m", "--engine=scripted", "--prompt-token-ms=10", "--step-ms=100"]
        prefills, decodes = ([fleet.worker(each, *flags) for _ in range(1 + (each == role))] for each in ROLES)
        twins = prefills if role == "prefill" else decodes
        router = fleet.router(prefills, decodes, "--worker-timeout=2", "--worker-wait=60", "--placement=split")
        router.wait_ready()
        wait_until(lambda: router.metric("pdserve_workers", role=role) == 2, 60, "the workers")
        async with AsyncClient(router.address, max_retries=0) as client:
            asking = asyncio.create_task(client.complete(text(f"{'x' * 40} say: {'y' * 20}")))
            await until(lambda: any(worker.metric("pdserve_worker_requests") for worker in twins))
            other, busy = sorted(twins, key=lambda worker: worker.metric("pdserve_worker_requests"))
            if role == "decode":
                busy.child.kill()
                await until(lambda: other.metric("pdserve_worker_reserved"))
            other.signal(signal.SIGSTOP)
            busy.child.kill()
            await until(lambda: not router.metric("pdserve_workers", role=role))
            other.signal(signal.SIGCONT)
            assert (await asking).text == "y" * 20


async def test_a_worker_that_comes_back_from_a_freeze_was_not_killed_by_its_requests(tmp_path):
    with Fleet(tmp_path) as fleet:
        prefills = [fleet.worker("prefill", "m", "--engine=scripted", "--prompt-token-ms=30") for _ in range(2)]
        decode = fleet.worker("decode", "m", "--engine=scripted")
        router = fleet.router(prefills, [decode], "--worker-timeout=2", "--placement=split").wait_ready()
        wait_until(lambda: router.metric("pdserve_workers", role="prefill") == 2, 60, "the workers")
        async with AsyncClient(router.address, max_retries=0) as client:
            asking = asyncio.create_task(client.complete(text(f"{'x' * 40} say: hi")))
            await until(lambda: any(worker.metric("pdserve_worker_requests") for worker in prefills))
            other, busy = sorted(prefills, key=lambda worker: worker.metric("pdserve_worker_requests"))
            busy.signal(signal.SIGSTOP)
            await until(lambda: other.metric("pdserve_worker_requests"))
            other.child.kill()
            await asyncio.sleep(1)
            busy.signal(signal.SIGCONT)
            answer = await asking
        assert answer.text == "hi"
        assert [leg.failure for leg in answer.summary.legs[:2]] == [Kind.WORKER_LOST.value] * 2


async def stall_two(cluster, role, point):
    """Returns a request that has stalled the engines of two workers of four, and those two."""
    await cluster.start(prefills=4, decodes=4)
    stalled = []

    async def stall(worker):
        if len(stalled) < 2:
            stalled.append(worker)
            worker.engine.state = "stalled"
            await asyncio.Event().wait()

    for worker in getattr(cluster, f"{role}s"):
        worker.at(point, lambda worker=worker: stall(worker))
    asking = asyncio.create_task(cluster.client.complete(text("say: hi")))
    await until(lambda: len(cluster.router.serving()) == 6)
    return asking, stalled


@pytest.mark.parametrize(("role", "point"), [("prefill", "prefill"), ("decode", "step")])
@pytest.mark.parametrize("first_back", [0, 1])
async def test_a_request_goes_to_no_third_worker_until_one_of_its_two_is_back(cluster, role, point, first_back):
    asking, stalled = await stall_two(cluster, role, point)
    assert not (await asyncio.wait([asking], timeout=0.5))[0]
    stalled[first_back].engine.state = "ok"
    assert (await asking).text == "hi"


@pytest.mark.parametrize("end", ["stay stalled", "die", "are replaced"])
async def test_a_request_stops_if_neither_of_its_two_workers_comes_back(cluster, monkeypatch, end):
    monkeypatch.setattr(retry, "_COMEBACK_SECONDS", 0.5 if end == "stay stalled" else 600)
    asking, stalled = await stall_two(cluster, "prefill", "prefill")
    for worker in stalled:
        if end == "die":
            worker.engine.state = "dead"
        elif end == "are replaced":
            await worker.kill()
            await cluster.worker("prefill", port=net.split(worker.address)[1])
    with pytest.raises(ServeError, match="2 workers died while serving this request"):
        await asyncio.wait_for(asking, 20)


async def test_freezes_that_an_answer_has_outlived_do_not_add_up(cluster, monkeypatch):
    monkeypatch.setattr(retry, "_DEATHS_IN_ALL", 2)
    await cluster.start(decodes=2)
    stalled = []

    async def stall(worker):
        stalled.append(worker)
        worker.engine.state = "stalled"
        await until(lambda: worker.id not in cluster.router.serving())
        worker.engine.state = "ok"
        await asyncio.Event().wait()

    async def once_the_others_are_back():
        await until(lambda: {worker.id for worker in stalled} <= cluster.router.serving())

    for worker in cluster.decodes:
        worker.at("step", once_the_others_are_back)
        worker.at("step", lambda worker=worker: stall(worker), skip=2)
    assert (await cluster.client.complete(text(f"say: {'y' * 30}"))).text == "y" * 30
    assert len(stalled) == 2


async def test_a_worker_that_is_cut_off_twice_is_not_two_workers(cluster):
    prefill = await cluster.worker("prefill")
    async with Relay(prefill.address) as relay:
        await cluster.start(0, 1, prefill=[relay.address])
        outages = [prefill.hang("prefill") for _ in range(2)]
        asking = asyncio.create_task(cluster.client.complete(text("say: hi")))
        for reached in outages:
            await reached.wait()
            await relay.refuse_for(1)
        assert (await asking).text == "hi"


async def test_a_ping_that_was_answered_before_the_router_stood_still_proves_nothing(cluster):
    await cluster.start(prefills=3)
    dead = []

    def die(worker):
        if len(dead) < 2:
            dead.append(worker)
            worker.engine.state = "dead"

    def stand_still(worker):
        """The router reads the reply only after the worker has failed, and runs for a while before it learns that."""
        if len(dead) == 1:
            time.sleep(1)
            worker.at("ping", lambda: die(worker))

    for worker in cluster.prefills:
        worker.at("prefill", lambda worker=worker: die(worker))
        worker.at("ping", lambda worker=worker: stand_still(worker))
    assert (await cluster.client.complete(text("say: hi"))).text == "hi"
    assert len(dead) == 2


async def test_an_engine_whose_tokens_had_stopped_before_the_request_came_is_not_held_against_it(cluster):
    """The next worker does die under it, and only that one counts."""
    ports = [free_port(), free_port()]
    await cluster.worker("prefill")
    first = await cluster.worker("decode")
    await cluster.start(0, 0, decode=[first.address, *(f"127.0.0.1:{port}" for port in ports)])
    first.hang("step", skip=2, times=99)
    earlier = asyncio.create_task(cluster.client.complete(text()))
    await until(lambda: first.state.room.silent_seconds() > 1.5)
    asking = asyncio.create_task(cluster.client.complete(text("say: hello")))
    await until(lambda: first.state.requests == 2)
    first.engine.state = "stalled"
    await until(lambda: first.id not in cluster.router.serving())
    earlier.cancel()
    second = await cluster.worker("decode", port=ports[0])
    await second.hang("step").wait()
    await second.kill()
    await cluster.worker("decode", port=ports[1])
    assert (await asking).text == "hello"


async def test_an_engine_that_refuses_the_call_as_stalled_is_not_held_against_it(cluster):
    """The worker's own process still answers, so the router cannot know."""
    port = free_port()
    await cluster.worker("prefill")
    first, second = await cluster.worker("decode"), await cluster.worker("decode")
    await cluster.start(0, 0, decode=[first.address, second.address, f"127.0.0.1:{port}"])
    for worker in (first, second):
        worker.hang("step", skip=2, times=99)
    asking = asyncio.gather(*(cluster.client.complete(text("say: hello")) for _ in range(2)))
    await until(lambda: first.engine.tokens_generated == second.engine.tokens_generated == 2)
    cluster.prefill.at("prefill", lambda: setattr(second.engine, "state", "stalled"))
    await first.kill()
    await until(lambda: second.id not in cluster.router.serving())
    await cluster.worker("decode", port=port)
    assert [answer.text for answer in await asking] == ["hello", "hello"]


async def test_workers_that_are_found_dead_spend_no_attempts(cluster):
    await cluster.start(prefills=5, max_attempts=2)
    asked = []

    async def die(worker):
        asked.append(worker)
        if len(asked) < 5:
            worker.engine.state = "dead"

    for worker in cluster.prefills:
        worker.at("prefill", lambda worker=worker: asked or die(worker))
        worker.at("ping", lambda worker=worker: die(worker))
    assert (await cluster.client.complete(text("say: hi"))).text == "hi"
    assert len(asked) == 5


async def only_the_first_status(servicer, request, context):
    await context.write(servicer._worker.status(Watcher("", print)))
    await asyncio.Event().wait()


@pytest.mark.parametrize(("role", "point"), [("prefill", "prefill"), ("decode", "step")])
async def test_a_worker_is_left_out_once_a_call_finds_its_engine_dead(cluster, monkeypatch, role, point):
    monkeypatch.setattr(StatusServicer, "WatchStatus", only_the_first_status)
    await cluster.start(worker_wait_seconds=0.1, worker_timeout_seconds=60)
    dying, asked = getattr(cluster, role), []
    dying.die(point)
    dying.at("ping", lambda: asked.append(dying))
    refusal = await cluster.refusal({"prompt": "x", "max_tokens": 5})
    assert not asked and f"no {role} worker" in refusal["message"]


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("state", ["stalled", "dead"])
async def test_a_burst_that_meets_a_lost_engine_spends_no_attempt_on_it(cluster, role, state):
    await cluster.start(prefills=2, decodes=2, max_attempts=1)
    getattr(cluster, f"{role}s")[0].engine.state = state
    answers = await asyncio.gather(*(cluster.client.complete(text(f"say: {number}")) for number in range(40)))
    assert [answer.text for answer in answers] == [str(number) for number in range(40)]


async def test_an_abandon_that_is_lost_with_its_connection_is_sent_again(cluster, monkeypatch):
    abandon, lost = PrefillServicer.Abandon, []

    async def lose_the_first(self, request, context):
        if not lost:
            lost.append(request)
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the connection broke")
        return await abandon(self, request, context)

    monkeypatch.setattr(PrefillServicer, "Abandon", lose_the_first)
    await cluster.start(decodes=2)

    async def lose_the_chosen_decode_worker():
        await until(lambda: any(worker.metric("pdserve_worker_reserved") for worker in cluster.decodes))
        chosen = max(cluster.decodes, key=lambda worker: worker.metric("pdserve_worker_reserved"))
        await chosen.kill()
        await until(lambda: chosen.id not in cluster.router.serving())

    cluster.prefill.at("prefill", lose_the_chosen_decode_worker)
    assert (await cluster.client.complete(text("say: hi"))).text == "hi"
    await until(lambda: cluster.prefill.metric("pdserve_handoffs_total", outcome="abandoned"))
    assert lost


async def test_a_dropped_identity_spends_no_attempt(cluster, monkeypatch):
    await cluster.start(max_attempts=1)
    monkeypatch.setattr(cluster.decode.engine.renderer, "restore", lambda *_: {}["boom"])
    assert (await cluster.client.complete(chat("say: hi", images=[b"picture"]))).text == "hi"


async def test_an_upgrade_loses_neither_queued_nor_preempted_streams(cluster):
    ports = {"prefill": free_port(), "decode": free_port()}
    old = [await cluster.worker(role, "--max-num-seqs=2", lease=1.5) for role in ports]
    addresses = {role: [worker.address, f"127.0.0.1:{ports[role]}"] for role, worker in zip(ports, old, strict=True)}
    await cluster.start(0, 0, **addresses, worker_wait_seconds=0.1)
    gate = asyncio.Event()

    async def preempt():
        await gate.wait()
        raise ServeError(Kind.PREEMPTED, "scripted")

    old[1].at("step", preempt, times=2)
    asking = asyncio.gather(*(cluster.ask(http.streamed({"prompt": f"say: {n:9}"})) for n in range(18)))
    await until(lambda: cluster.router.queued == 16 and old[1].state.requests == 2)
    await cluster.joined(*[await cluster.worker(role, "--revision=v2", port=port) for role, port in ports.items()])
    for worker in old:
        worker.stop.set()
    await until(lambda: not cluster.router.serving() & {worker.id for worker in old})
    gate.set()
    assert [reply["choices"][0]["text"] for reply in await asking] == [f"{n:9}" for n in range(18)]
    assert all(await asyncio.gather(*(worker.task for worker in old)))


async def test_a_draining_decode_worker_honours_its_reservations(cluster):
    await cluster.start()
    gate = asyncio.Event()
    reached = cluster.prefill.at("prefill", gate.wait)
    asking = asyncio.create_task(cluster.client.complete(text("say: hi")))
    await reached.wait()
    await until(lambda: cluster.decode.metric("pdserve_worker_reserved"))
    cluster.decode.stop.set()
    await asyncio.wait([cluster.decode.task], timeout=1)
    gate.set()
    assert len((await asking).summary.legs) == 2
    assert await cluster.decode.task


async def test_a_stall_of_the_router_is_not_taken_for_its_workers_silence(cluster):
    await cluster.start(worker_timeout_seconds=1)
    cluster.decode.at("step", lambda: time.sleep(1.5))
    assert len((await cluster.client.complete(text())).summary.legs) == 2


async def test_workers_that_left_while_the_router_stood_still_are_not_held_against_a_request(cluster):
    """They may have drained, and their last words have been lost with the connection."""
    await cluster.start(decodes=3)
    gate = asyncio.Event()
    for worker in cluster.decodes:
        worker.at("step", gate.wait)
    asking = asyncio.create_task(cluster.client.complete(text("say: hi")))
    for _ in range(2):
        await until(lambda: any(worker.state.requests for worker in cluster.decodes))
        time.sleep(0.8)
        await cluster.busy_decode().kill()
    gate.set()
    assert (await asking).text == "hi"


async def test_pairs_warm_up_side_by_side_and_a_late_worker_before_it_gets_traffic(cluster):
    port, gate = free_port(), asyncio.Event()
    prefills, decode = [await cluster.worker("prefill") for _ in range(3)], await cluster.worker("decode")
    decode.at("load", gate.wait, times=3)
    await cluster.start(0, 0, decode=[decode.address, f"127.0.0.1:{port}"], warm_up=True)
    await until(lambda: decode.state.requests == len(prefills))
    assert cluster.router.router.unready() == "warming up"
    gate.set()
    await until(lambda: not cluster.router.router.unready())

    async def used():
        return {(await cluster.client.complete(text())).summary.legs[1].worker_id for _ in range(24)}

    gate.clear()
    late = await cluster.worker("decode", port=port)
    await late.at("load", gate.wait, times=3).wait()
    assert await used() == {decode.id}
    gate.set()
    view = cluster.router.router.pool.connections[-1].worker
    # Its warm-ups count as load until its next report, which 24 quick requests can outrun.
    await until(lambda: not cluster.router.router.pool.standings and not view.load.choices)
    assert await used() == {decode.id, late.id}


async def test_pings_find_a_peer_that_has_vanished(pair, monkeypatch):
    """With the times that we set cut short, one that is left to gRPC's default outlasts the deadline."""
    monkeypatch.setattr(rpc, "_CHANNEL", [(name, 500 if value == 20_000 else value) for name, value in rpc._CHANNEL])
    reached = pair.decode.hang("step")
    async with Relay(pair.router.address) as relay, AsyncClient(relay.address, max_retries=0) as client:
        asking = asyncio.create_task(client.complete(text(), timeout=30))
        await reached.wait()
        relay.cut()
        with pytest.raises(ServeError) as caught:
            await asking
    assert caught.value.kind is Kind.UNAVAILABLE
