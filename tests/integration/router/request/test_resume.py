"""Every recovery, as the caller sees it."""

import asyncio
import itertools

import pytest

from pdserve.client import Kind, ServeError, chat
from pdserve.transport.net import free_port
from scripts.samples import part, user
from tests.support import http
from tests.support.cluster import text, until

both_modes = pytest.mark.parametrize("sampling", [{}, {"seed": 1}], ids=["plain", "stateful"])


def failure(kind):
    return ServeError(kind, "scripted")


def same(answer, expected):
    for each in (answer, expected):
        for choice in each.choices:
            choice.usage.ClearField("cached_tokens")
    return answer.choices == expected.choices


def later(work):
    """Runs `work` apart from the engine hook that triggers it, and holds the engine meanwhile."""
    tasks = []

    async def action():
        tasks.append(asyncio.create_task(work()))
        await asyncio.Event().wait()

    return action


@both_modes
async def test_preemption_never_counts_against_the_bound(cluster, sampling):
    await cluster.start(max_attempts=1)
    request = chat("Hi", images=[b"picture"], max_tokens=40, **sampling)
    expected = await cluster.client.complete(request)
    cluster.decode.at("step", failure(Kind.PREEMPTED), skip=5, times=20)
    assert same(await cluster.client.complete(request), expected)
    assert cluster.router.metric("pdserve_resumes_total", cause="preempted") == 20
    await cluster.settled()


async def test_a_resumed_request_keeps_its_first_arrival_as_its_priority(pair):
    priorities = []

    async def hook(point, job):
        if point == "submit":
            priorities.append(job.priority)
            if len(priorities) == 1:
                raise failure(Kind.PREEMPTED)

    pair.decode.engine.hook = hook
    await pair.client.complete(text())
    await pair.client.complete(text())
    assert priorities[0] == priorities[1] < priorities[2]


@both_modes
async def test_a_failed_load_is_resumed(pair, sampling):
    expected = await pair.client.complete(text(n=2, **sampling))
    pair.decode.at("load", failure(Kind.KV_LOAD_FAILED))
    assert same(await pair.client.complete(text(n=2, **sampling)), expected)


async def test_an_expired_handoff_is_refused_released_and_resumed(cluster, monkeypatch):
    await cluster.start(worker={"lease": 1.5})
    expected = await cluster.client.complete(text())
    real, calls = cluster.prefill.engine.prefill, itertools.count()

    async def slow_to_answer(job):
        result = await real(job)
        await asyncio.sleep(0 if next(calls) else 1.05)
        return result

    monkeypatch.setattr(cluster.prefill.engine, "prefill", slow_to_answer)
    answer = await cluster.client.complete(text())
    assert same(answer, expected)
    assert cluster.router.metric("pdserve_resumes_total", cause="handoff_refused") == 1


@both_modes
@pytest.mark.parametrize("point", ["submit", "load", "step"])
async def test_a_killed_decode_worker_is_replaced(cluster, sampling, point):
    await cluster.start(decodes=2)
    request = chat("Hi", images=[b"picture"], **sampling)
    expected, killed = await cluster.client.complete(request), []

    async def kill():
        killed.append(cluster.busy_decode())
        for worker in cluster.decodes:
            worker.engine.hook = None
        await killed[0].kill()

    for worker in cluster.decodes:
        worker.at(point, later(kill), skip=7 if point == "step" else 0)
    answer = await cluster.client.complete(request)
    assert same(answer, expected)
    assert answer.summary.legs[1].worker_id == killed[0].id != answer.summary.legs[-1].worker_id


@pytest.mark.parametrize("point", ["render", "prefill", "load"])
async def test_a_killed_prefill_worker_restarts_on_its_port_and_rejoins(cluster, point):
    await cluster.start()
    expected, old = await cluster.client.complete(text()), cluster.prefill

    async def restart():
        await old.kill()
        await cluster.worker("prefill", port=old.config.port)

    if point == "load":
        cluster.decode.at(point, restart)
    else:
        old.at(point, later(restart))
    assert same(await cluster.client.complete(text()), expected)


@pytest.mark.parametrize("state", ["stalled", "dead"])
async def test_a_stuck_or_dead_engine_fails_health_and_its_requests_move(cluster, state):
    await cluster.start(decodes=2)
    expected = await cluster.client.complete(text())
    for worker in cluster.decodes:
        worker.hang("step", skip=3)
    answering = asyncio.create_task(cluster.client.complete(text()))
    await until(lambda: any(worker.state.requests for worker in cluster.decodes))
    stuck = cluster.busy_decode()
    next(worker for worker in cluster.decodes if worker is not stuck).engine.hook = None
    stuck.engine.state = state
    assert same(await answering, expected)
    assert stuck.state.unhealthy()
    if state == "dead":
        assert await stuck.task is False
    else:
        stuck.engine.state = "ok"
        await cluster.joined(stuck)


async def test_a_decode_worker_that_is_lost_just_before_its_call_does_not_hang_the_request(pair, monkeypatch):
    expected, worker = await pair.client.complete(text()), pair.router.router.pool.connections[1].worker
    real = worker.decode

    async def lost_first(*arguments):
        worker.lose()
        await asyncio.sleep(0.05)
        await real(*arguments)

    monkeypatch.setattr(worker, "decode", lost_first)
    assert same(await pair.client.complete(text(), timeout=10), expected)


async def test_attempts_without_progress_are_bounded(pair):
    pair.decode.at("load", failure(Kind.KV_LOAD_FAILED), times=99)
    error = await pair.refusal({"prompt": "x"})
    assert (error["code"], error["message"]) == (503, "4 attempts failed, the last because scripted")


async def test_progress_renews_the_attempts(cluster):
    await cluster.start(max_attempts=2)
    for skip in (2, 4, 6, 8):
        cluster.decode.at("step", failure(Kind.KV_LOAD_FAILED), skip=skip)
    assert len((await cluster.client.complete(text())).summary.legs) == 10


@pytest.mark.parametrize(("role", "point"), [("prefill", "prefill"), ("decode", "step")])
async def test_a_poisonous_request_kills_two_workers_at_most(cluster, role, point):
    await cluster.start(prefills=4, decodes=4)
    workers = getattr(cluster, f"{role}s")
    for worker in workers:
        worker.die(point)
    with pytest.raises(ServeError, match="2 workers died while serving this request"):
        await cluster.client.complete(text())
    assert [worker.engine.state for worker in workers].count("ok") == 2


@pytest.mark.parametrize("killer", [False, True])
async def test_bystanders_of_two_deaths_finish_and_a_request_that_kills_still_stops(cluster, killer):
    await cluster.start()
    requests = [text(f"say: {number}") for number in range(8)] + [text("poison")] * killer
    deaths = 0

    async def die_under_all(worker):
        nonlocal deaths
        await until(lambda: worker.state.requests == len(requests))
        worker.engine.state, deaths = "dead", deaths + 1
        await worker.task

    def die_on_poison(worker):
        async def hook(point, job):
            if point == "prefill" and bytes(job.prompt.token_ids) == b"poison":
                await asyncio.sleep(0.1)
                worker.engine.state = "dead"
            elif point == "prefill":
                await asyncio.sleep(0.05)

        worker.engine.hook = hook

    worker = cluster.prefill
    worker.hang("prefill", times=99)
    asking = asyncio.gather(*map(cluster.client.complete, requests), return_exceptions=True)
    for last in (False, True, None):
        await (asyncio.wait([worker.task]) if last is None else die_under_all(worker))
        worker = await cluster.worker("prefill", port=worker.config.port)
        if last is False:
            worker.hang("prefill", times=99)
        elif last:
            die_on_poison(worker)
            if not killer:
                break
    answers = await asking
    assert [answer.text for answer in answers[:8]] == list("01234567")
    assert not killer or "3 workers died while serving this request" in answers[8].message


@pytest.mark.parametrize("n", [1, 3])
async def test_the_token_that_a_prompt_gives_is_no_progress_where_one_worker_does_both_legs(cluster, n):
    await cluster.start(decodes=4, short_prompt_bytes=100)

    async def die(engine):
        await asyncio.sleep(0.1)
        engine.state = "dead"
        await asyncio.Event().wait()

    for worker in cluster.decodes:
        given = set()

        async def at_a_second_step(point, job, engine=worker.engine, given=given):
            if point == "step":
                if job.index in given:
                    await die(engine)
                given.add(job.index)

        worker.engine.hook = at_a_second_step
    with pytest.raises(ServeError, match="2 workers died while serving this request"):
        await cluster.client.complete(text(n=n))


@both_modes
async def test_a_resume_generates_no_token_again(pair, sampling):
    expected = await pair.client.complete(text(max_tokens=20, **sampling))
    undisturbed = pair.decode.engine.tokens_generated
    pair.decode.at("step", failure(Kind.PREEMPTED), skip=8)
    assert same(await pair.client.complete(text(max_tokens=20, **sampling)), expected)
    assert pair.decode.engine.tokens_generated - undisturbed == undisturbed - (not sampling)


async def test_media_that_changes_before_a_resume_is_not_spliced(cluster):
    await cluster.start(engine=["--mm-processor-cache-gb=0"], worker={"allowed_media_hosts": ["127.0.0.1"]})
    cluster.decode.at("step", failure(Kind.PREEMPTED), skip=2)
    with http.file_server(lambda path, times: b"picture %d" % times) as (url, _):
        async with cluster.post(http.streamed({"messages": user("Hi", part("image", url))})) as response:
            assert "the media changed" in http.events(await response.text())[-1]["error"]["message"]


async def test_with_no_prefill_worker_the_answer_is_a_503_after_the_wait(cluster):
    await cluster.start(prefills=0, prefill=[f"127.0.0.1:{free_port()}"], worker_wait_seconds=0.1)
    async with cluster.post({"prompt": "x"}) as response:
        assert (response.status, response.headers["Retry-After"]) == (503, "1")
        assert "no prefill worker" in await response.text()


@both_modes
async def test_decode_can_stand_in_for_prefill_also_on_a_resume(cluster, sampling):
    await cluster.start(decode_fallback=True)
    request = chat("Hi", images=[b"picture"], n=2, **sampling)
    expected = await cluster.client.complete(request)

    async def lose_prefill():
        await cluster.prefill.kill()
        await until(lambda: cluster.prefill.id not in cluster.router.serving())
        raise failure(Kind.PREEMPTED)

    cluster.decode.at("step", lose_prefill, skip=6)
    assert same(await cluster.client.complete(request), expected)
    assert same(await cluster.client.complete(request), expected)
    assert cluster.router.metric("pdserve_decode_prefills_total", reason="fallback") == 2


@pytest.mark.parametrize(("grace", "legs"), [(30, 2), (0.05, 4)], ids=["finishes", "resumes_elsewhere"])
async def test_a_draining_decode_worker_loses_nothing(cluster, grace, legs):
    await cluster.start(decodes=2, step_ms=10, worker={"grace_seconds": grace}, max_attempts=1)
    answering = asyncio.create_task(cluster.client.complete(text("say: " + "x" * 60, max_tokens=99)))
    await until(lambda: any(worker.engine.tokens_generated for worker in cluster.decodes))
    assert await cluster.busy_decode().drain()
    answer = await answering
    assert (answer.text, len(answer.summary.legs)) == ("x" * 60, legs)
    await cluster.settled()


async def test_a_draining_prefill_worker_waits_for_its_handoffs(cluster):
    await cluster.start()
    gate = asyncio.Event()
    loading = cluster.decode.at("load", gate.wait)
    answering = asyncio.create_task(cluster.client.complete(text()))
    await loading.wait()
    cluster.prefill.stop.set()
    await asyncio.wait([cluster.prefill.task], timeout=1.2)
    assert cluster.prefill.state.unready() and not cluster.prefill.task.done()
    gate.set()
    assert len((await answering).summary.legs) == 2
    assert await cluster.prefill.task
