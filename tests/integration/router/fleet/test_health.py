"""Workers that stay up and fail get no traffic, are probed, and come back."""

import asyncio
import contextlib
import itertools

import pytest

from pdserve.client import Kind, ServeError, chat
from pdserve.router.fleet import health
from pdserve_engine.protocol import WARM_UP_PROMPT
from tests.support import http
from tests.support.cluster import text, until

ALWAYS = 10**9


def is_probe(job):
    return bool(job) and bytes(job.prompt.token_ids[:9]) == WARM_UP_PROMPT[:9].encode()


def sicken(worker, point, error=None, when=lambda job: True):
    """With no `error`, the worker hangs there."""

    async def hook(here, job):
        if here == point and when(job):
            if error:
                raise error
            await asyncio.Event().wait()

    worker.engine.hook = hook


def out(cluster):
    return {tuple(worker.id for worker in subject) for subject, _ in cluster.router.router.pool.health.all_out()}


async def ask_many(cluster, count=100, at_once=8):
    numbers, answers = iter(range(count)), []

    async def caller():
        for number in numbers:
            answers.append(answer := await cluster.client.complete(text(f"say: {number:03}")))
            assert answer.text == f"{number:03}"

    await asyncio.gather(*(caller() for _ in range(at_once)))
    return answers


def used(answers):
    return {leg.worker_id for answer in answers for leg in answer.summary.legs}


@pytest.mark.parametrize("placement", ["split", "auto"])
@pytest.mark.parametrize(
    ("role", "point"), [("decode", "submit"), ("decode", "step"), ("prefill", "render"), ("prefill", "prefill")]
)
async def test_one_of_four_workers_fails_every_request(cluster, role, point, placement):
    await cluster.start(prefills=4, decodes=4, placement=placement)
    sick = getattr(cluster, f"{role}s")[0]
    sicken(sick, point, ZeroDivisionError())
    await ask_many(cluster)
    await until(lambda: out(cluster) == {(sick.id,)})
    assert sick.id not in used(await ask_many(cluster, 40))
    assert cluster.router.metric("pdserve_workers_out", role=role, address=sick.address, cause="internal") == 1
    assert cluster.router.metric("pdserve_workers", role=role) == 3
    (member,) = [each for each in (await cluster.router.status()).members if each.out]
    assert member.address == sick.address and "ZeroDivisionError" in member.left_out

    sick.engine.hook = None
    await until(lambda: not cluster.router.router.pool.standings)
    assert sick.id in used(await ask_many(cluster))
    await cluster.settled()


@pytest.mark.parametrize("at_once", [1, 16])
async def test_four_of_six_decode_workers_fail_every_load(cluster, at_once):
    await cluster.start(decodes=6, max_attempts=2)
    for worker in cluster.decodes[:4]:
        sicken(worker, "load", ServeError(Kind.KV_LOAD_FAILED, "scripted"))
    await ask_many(cluster, at_once=at_once)
    await until(lambda: out(cluster) == {(worker.id,) for worker in cluster.decodes[:4]})
    await cluster.settled()


async def test_later_streams_avoid_a_worker_whose_loads_never_end(cluster):
    """They do so long before its first load has failed."""
    await cluster.start(decodes=3, worker={"lease": 9})
    sick = cluster.decode
    sicken(sick, "load")
    early = asyncio.create_task(ask_many(cluster, 6))
    await until(lambda: any(pair[1].id == sick.id for pair in cluster.router.router.pool.standings))
    assert sick.id not in used(await ask_many(cluster, 30))
    await early
    await until(lambda: out(cluster) == {(sick.id,)})


async def test_one_pair_is_out_while_both_of_its_workers_serve_with_others(cluster):
    await cluster.start(prefills=2, decodes=2)
    prefill, decode, submit = cluster.prefill, cluster.decode, cluster.decode.engine.submit

    async def cut_off(job, transfer):
        if transfer.params["port"] == prefill.config.engine.kv_port:
            raise ServeError(Kind.KV_LOAD_FAILED, "no route")
        return await submit(job, transfer)

    decode.engine.submit = cut_off
    while out(cluster) != {(prefill.id, decode.id)}:
        await ask_many(cluster, 20)
    answers = await ask_many(cluster)
    assert {prefill.id, decode.id} <= used(answers) and {len(each.summary.legs) for each in answers} == {2}
    members = {each.address: each for each in (await cluster.router.status()).members}
    assert members[prefill.address].failing_partners == {decode.address: "no route"}
    assert cluster.router.metric("pdserve_workers_out", role="pair", cause="kv_load_failed") == 1


@pytest.mark.parametrize(("role", "point"), [("prefill", "render"), ("prefill", "prefill"), ("decode", "step")])
async def test_a_worker_hangs_and_its_heartbeats_go_on(cluster, role, point):
    await cluster.start(prefills=2, decodes=2, worker={"progress_timeout_seconds": 1})
    sick = getattr(cluster, f"{role}s")[0]
    sicken(sick, point)
    answers = await ask_many(cluster, 24)
    assert Kind.STALLED.value in {leg.failure for answer in answers for leg in answer.summary.legs}
    await until(lambda: out(cluster) == {(sick.id,)})


async def test_a_request_to_tokenize_leaves_a_worker_that_hangs(cluster):
    await cluster.start(prefills=2, worker={"progress_timeout_seconds": 1})
    sicken(cluster.prefill, "render")

    async def count(prompt):
        async with cluster.session.post(f"{cluster.router.url}/tokenize", json={"prompt": prompt}) as response:
            return (await response.json())["count"]

    assert await asyncio.gather(*(count("x" * length) for length in range(1, 17))) == [*range(1, 17)]


@pytest.mark.parametrize("fault", ["media fails", "every third fails"])
async def test_a_worker_that_passes_its_probes_and_fails_requests_rests(cluster, monkeypatch, fault):
    monkeypatch.setattr(health, "_FIRST_REST_SECONDS", 600)
    await cluster.start(prefills=2)
    sick, numbers = cluster.prefill, itertools.count()
    if fault == "media fails":
        sicken(sick, "media", MemoryError())
    else:
        sicken(sick, "prefill", MemoryError(), lambda job: not is_probe(job) and next(numbers) % 3 == 0)
    for number in range(100):
        assert (await cluster.client.complete(chat("say: hi", images=[bytes([number])]))).text == "hi"
    assert out(cluster) == {(sick.id,)}


@pytest.mark.parametrize(("role", "point"), [("prefill", "prefill"), ("decode", "submit")])
async def test_requests_that_fail_everywhere_take_no_worker_out(cluster, role, point):
    await cluster.start(prefills=3, decodes=3)
    for worker in getattr(cluster, f"{role}s"):
        sicken(worker, point, KeyError(), lambda job: bytes(job.prompt.token_ids) == b"poison")
    refusals = asyncio.gather(*(cluster.refusal({"prompt": "poison"}) for _ in range(30)))
    while not refusals.done():
        assert not out(cluster)
        await ask_many(cluster, 8)
    assert {error["code"] for error in await refusals} == {500}
    await until(lambda: not cluster.router.router.pool.standings)
    await cluster.settled()


@pytest.mark.parametrize(("role", "point"), [("prefill", "prefill"), ("decode", "submit")])
async def test_the_last_worker_of_a_role_is_never_out(cluster, role, point):
    await cluster.start(**{"prefills": 2, "decodes": 2, f"{role}s": 1})
    last = getattr(cluster, role)
    sicken(last, point, KeyError())
    assert (await cluster.refusal({"prompt": "x"}))["code"] == 500
    await until(lambda: cluster.router.router.unready())
    assert not out(cluster)
    sicken(last, point, KeyError(), is_probe)
    await ask_many(cluster, 4)


async def test_decode_workers_that_do_both_legs_are_judged_too(cluster):
    await cluster.start(prefills=0, decodes=3, decode_fallback=True)
    sicken(cluster.decode, "submit", KeyError())
    await ask_many(cluster, 30)
    await until(lambda: out(cluster) == {(cluster.decode.id,)})
    cluster.decode.engine.hook = None
    await until(lambda: not out(cluster))


async def test_long_work_that_advances_is_no_stall(cluster):
    """Each prompt, and each wait behind one, is longer than the limit. A stream is held up for as long."""
    worker = {"progress_timeout_seconds": 1}
    await cluster.start(step_ms=20, worker=worker, engine=["--prompt-token-ms=1"], short_prompt_bytes=2000)
    requests = [text("x", max_tokens=100), *(text("a" * 2000), text("b" * 2001), text("c" * 2001))]
    await asyncio.gather(*map(cluster.client.complete, requests))
    assert not cluster.router.metric("pdserve_resumes_total")


async def test_two_of_four_prefill_workers_die_under_a_backlog(cluster):
    await cluster.start(prefills=4, engine=["--prompt-token-ms=1"])
    requests = [text(f"{number:<300} say: {number}") for number in range(60)]
    asking = asyncio.gather(*map(cluster.client.complete, requests))
    await until(lambda: cluster.router.queued > 10)
    await cluster.prefills[0].kill()
    await until(lambda: cluster.router.metric("pdserve_resumes_total"))
    await asyncio.sleep(0.4)  # The first one's requests are on other workers by now.
    await cluster.prefills[1].kill()
    assert [answer.text for answer in await asking] == [str(number) for number in range(60)]


async def test_a_suspect_has_a_prefill_worker_to_itself(cluster):
    await cluster.start(prefills=4, engine=["--prompt-token-ms=0.2"])
    beside = []

    def die_on_poison(worker):
        async def hook(point, job):
            if point == "prefill" and bytes(job.prompt.token_ids[:6]) == b"poison":
                await asyncio.sleep(0.05)
                beside.append(worker.state.requests - 1)
                worker.engine.state = "dead"

        worker.engine.hook = hook

    for worker in cluster.prefills:
        die_on_poison(worker)
    requests = [text(f"{number:<1000} say: {number}") for number in range(32)]
    asking = asyncio.gather(*map(cluster.client.complete, requests))
    await until(lambda: cluster.router.queued)
    error = await cluster.refusal({"prompt": "poison", "priority": -1})
    assert "workers died while serving this request" in error["message"]
    assert len(beside) <= 3 and not beside[-1]
    assert [answer.text for answer in await asking] == [str(number) for number in range(32)]


async def test_suspects_of_different_routers_take_turns_on_a_worker(pair):
    views = [pair.router.router.pool.connections[0].worker]
    await pair.add_router()
    await pair.joined(pair.prefill, pair.decode)
    views.append(pair.router.router.pool.connections[0].worker)
    with contextlib.ExitStack() as second:
        with contextlib.ExitStack() as first:
            await views[0].quarantine(first)
            waiting = asyncio.create_task(views[1].quarantine(second))
            assert not (await asyncio.wait([waiting], timeout=0.3))[0]
        await waiting


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_a_role_that_was_serving_is_waited_for_by_queued_requests_and_streams(cluster, monkeypatch, role):
    monkeypatch.setattr("pdserve.router.scheduling.models.WORKER_WAIT_SECONDS", 0.1)
    await cluster.start()
    gate = asyncio.Event()

    async def preempt():
        await gate.wait()
        raise ServeError(Kind.PREEMPTED, "scripted")

    reached = cluster.decode.at("step", preempt, skip=2)
    asking = [asyncio.create_task(cluster.ask(http.streamed({"prompt": "say: hello"})))]
    await reached.wait()
    await (old := getattr(cluster, role)).kill()
    gate.set()
    asking.append(asyncio.create_task(cluster.ask({"prompt": "say: hello"})))
    await until(lambda: cluster.router.queued == 2)
    assert not (await asyncio.wait(asking, timeout=1))[0]
    await cluster.worker(role, port=old.config.port)
    assert [reply["choices"][0]["text"] for reply in await asyncio.gather(*asking)] == ["hello"] * 2


async def test_the_wait_for_a_role_ends_with_the_queue_timeout(cluster):
    await cluster.start(queue_timeout_seconds=0.5)
    await cluster.prefill.kill()
    await until(lambda: len(cluster.router.serving()) == 1)
    error = await cluster.refusal({"prompt": "x"})
    assert error["code"] == 503 and "no prefill worker for this request came within 0.5 s (--queue" in error["message"]
