"""One loud key takes nothing from a quiet one. The tests count what goes first, since times depend on the machine."""

import asyncio
import gzip
import json
import os

import psutil
import pytest

from pdserve.client import AsyncClient, chat
from pdserve.router.request import bodies
from pdserve.router.request.body_budget import Budget
from pdserve.router.scheduling.queue import FairQueue, Place
from pdserve_engine import limits
from scripts.processes import Fleet
from scripts.samples import part, user
from tests.support import http
from tests.support.cluster import text, until

KEYS = {"api_keys": ["loud", "quiet"]}
LOUD, QUIET = ({"headers": {"Authorization": f"Bearer {key}"}} for key in KEYS["api_keys"])


def computed(cluster):
    return sum(worker.engine.cache.outcomes["hold"] for worker in cluster.prefills)


async def flood(cluster, bodies, key=LOUD):
    """Returns the tasks, which the test has to cancel."""

    async def status(body):
        async with cluster.post(body, **key) as response:
            await response.read()
            return response.status

    return [asyncio.create_task(status(body)) for body in bodies]


async def stop(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def quiet_hi(cluster, **fields):
    return (await cluster.ask({"prompt": "say: hi", **fields}, **QUIET))["choices"][0]["text"] == "hi"


@pytest.mark.parametrize("placement", ["split", "auto"])
@pytest.mark.parametrize("priority", [0, -1])
async def test_a_short_prompt_waits_for_one_of_another_keys_hundred_long_ones(cluster, placement, priority):
    await cluster.worker("prefill", "--prompt-token-ms=0.05")
    await cluster.start(0, 1, engine=["--prompt-token-ms=0.05"], placement=placement, **KEYS)
    loud = await flood(cluster, [{"prompt": f"{n}{'x' * 8000}", "priority": priority} for n in range(100)])
    await until(lambda: cluster.router.queued > 80 and computed(cluster))
    assert cluster.prefill.state.requests <= 3
    await until(lambda: cluster.router.metric("pdserve_queued_for_role", role="prefill") == cluster.router.queued > 0)
    before = computed(cluster)
    assert await quiet_hi(cluster, max_tokens=2)
    assert computed(cluster) - before <= 4
    await stop(loud)
    await cluster.settled()


async def test_a_sidecars_own_decode_worker_gets_no_backlog_either(cluster):
    await cluster.start(engine=["--prompt-token-ms=0.05"], sidecar=True, **KEYS)
    loud = await flood(cluster, [{"prompt": f"{n}{'x' * 8000}", "max_tokens": 1} for n in range(100)])
    await until(lambda: cluster.router.queued > 80)
    assert cluster.decode.state.requests <= 3
    assert cluster.router.metric("pdserve_queued_for_role", role="decode") == cluster.router.queued
    before = sum(task.done() for task in loud)
    assert await quiet_hi(cluster, max_tokens=2)
    assert sum(task.done() for task in loud) - before <= 5
    await stop(loud)
    await cluster.settled()


async def test_slow_downloads_do_not_keep_other_media_from_a_worker(cluster):
    await cluster.start(worker={"allowed_media_hosts": ["127.0.0.1"]})
    silent = await asyncio.start_server(lambda _, writer: writers.append(writer), "127.0.0.1", 0)
    writers, url = [], f"http://127.0.0.1:{silent.sockets[0].getsockname()[1]}"
    slow = [asyncio.create_task(cluster.client.complete(chat("Hi", images=[f"{url}/{n}"]))) for n in range(60)]
    await until(lambda: cluster.prefill.state.requests == 60)
    assert (await cluster.client.complete(chat("say: hi", images=[b"picture"]))).text == "hi"
    await stop(slow)
    for each in (*writers, silent):
        each.close()


async def test_text_and_another_keys_picture_pass_a_backlog_of_media(cluster):
    await cluster.start(**KEYS)
    cluster.prefill.hang("media", times=24)
    async with AsyncClient(cluster.router.address, api_key="loud") as client:
        loud = [asyncio.create_task(client.complete(chat("Hi", images=[bytes([n])]))) for n in range(60)]
        await until(lambda: cluster.router.queued == 36 and cluster.prefill.state.requests == 24)
        assert (await client.complete(text("say: hi"))).text == "hi"
        async with AsyncClient(cluster.router.address, api_key="quiet") as quiet:
            assert (await quiet.complete(chat("say: hi", images=[b"picture"]))).text == "hi"
        await stop(loud)


def test_turns_count_in_work_and_a_quiet_spell_saves_none():
    queue, served, costs = FairQueue(overdue_seconds=lambda: 1000), [], {"large": 1000, "small": 100, "late": 1000}

    def serve(count):
        for _ in range(count):
            queue.remove(item := next(queue.in_turn(0)), admitted=True)
            queue.charge(item[0], costs[item[0]])
            served.append(item[0])

    for item in [(tenant, number) for tenant in ("large", "small") for number in range(200)]:
        queue.add(item, Place(item[0]), 0)
    serve(55)
    assert (served.count("large"), served.count("small")) == (5, 50)
    for number in range(10):
        queue.add(("late", number), Place("late"), 0)
    serve(24)
    assert served.count("late") in (2, 3)


async def test_a_key_orders_its_own_requests_and_may_yield_but_passes_no_other_key(cluster):
    await cluster.start(engine=["--max-num-seqs=1"], **KEYS)
    gate, order, waiting = asyncio.Event(), [], []

    async def hook(point, job):
        if point == "prefill":
            order.append(bytes(job.prompt.token_ids).decode())

    cluster.prefill.engine.hook = hook
    reached = cluster.decode.at("step", gate.wait)
    waiting.append(asyncio.create_task(cluster.ask({"prompt": "hog"}, **LOUD)))
    await reached.wait()
    for number, (key, priority) in enumerate([(QUIET, 1), (LOUD, 0), (LOUD, -1), (LOUD, -2), (QUIET, 0)], 1):
        prompt = f"{'loud' if key is LOUD else 'quiet'} {priority}"
        waiting.append(asyncio.create_task(cluster.ask({"prompt": prompt, "priority": priority}, **key)))
        await until(lambda number=number: cluster.router.queued == number)
    assert cluster.router.metric("pdserve_queued_for_role", role="decode") == 5
    gate.set()
    await asyncio.gather(*waiting)
    assert order.index("quiet 0") <= 2
    assert [each for each in order if each != "quiet 0"] == ["hog", "loud -2", "loud -1", "loud 0", "quiet 1"]


@pytest.mark.parametrize("limit", ["max_requests", "max_queued"])
@pytest.mark.parametrize("priority", [0, -1])
async def test_a_key_that_fills_a_limit_leaves_another_its_share(cluster, limit, priority):
    await cluster.start(step_ms=2, engine=["--max-num-seqs=4"], **{limit: 16}, **KEYS)
    statuses = []

    async def keep_asking():
        while True:
            async with cluster.post({"prompt": "x", "priority": priority}, **LOUD) as response:
                await response.read()
            statuses.append(response.status)
            await asyncio.sleep(0.05)

    loud = [asyncio.create_task(keep_asking()) for _ in range(40)]
    await until(lambda: 429 in statuses)
    for _ in range(3):
        assert all(await asyncio.gather(*(quiet_hi(cluster) for _ in range(4))))
    await stop(loud)
    await cluster.settled()


async def test_keys_that_come_one_after_another_and_take_all_they_can_leave_the_last_its_share(cluster):
    keys, loud = [*"abcde", "quiet"], []
    await cluster.start(max_requests=24, api_keys=keys)
    cluster.decode.at("step", asyncio.Event().wait, times=56)
    for key, gets in zip(keys, (24, 36, 44, 48, 52), strict=False):
        loud.extend(await flood(cluster, [{"prompt": "x"}] * 30, {"headers": {"Authorization": f"Bearer {key}"}}))
        await until(lambda gets=gets: sum(not task.done() for task in loud) == gets)
        assert cluster.router.router.open_requests == gets
    quiet = await flood(cluster, [{"prompt": "x"}] * 5, QUIET)
    await until(lambda: sum(task.done() for task in quiet) == 1 and cluster.router.router.open_requests == 56)
    await stop(loud + quiet)


async def test_batches_that_have_begun_do_not_take_another_keys_places(cluster):
    """Their prompts cannot be turned away any more."""
    await cluster.start(step_ms=2, engine=["--max-num-seqs=4"], **KEYS)
    loud = await flood(cluster, [{"prompt": ["x"] * 1000}])
    await until(lambda: cluster.router.queued >= 8 and computed(cluster) > 20)
    # Under this limit from the start, only a race among several batches could fill the queue.
    cluster.router.router.reconfigure(cluster.changed(max_queued=8))
    for _ in range(3):
        assert all(await asyncio.gather(*(quiet_hi(cluster) for _ in range(4))))
    assert cluster.router.queued >= 8
    await stop(loud)


async def test_a_router_that_is_behind_turns_away_only_the_key_that_fills_it(cluster, monkeypatch):
    await cluster.start(**KEYS)
    cluster.decode.hang("step", times=20)
    loud = await flood(cluster, [{"prompt": "x"}] * 20)
    await until(lambda: cluster.decode.engine.batch.blocks_used >= 20)
    monkeypatch.setattr(cluster.router.router.lag, "turns_away", lambda _: True)
    assert (await cluster.refusal({"prompt": "x"}, **LOUD))["code"] == 429
    assert await quiet_hi(cluster)
    await stop(loud)


async def of_unknown_length(cluster, size, key):
    data = gzip.compress(json.dumps({"prompt": "say: hi", "cache_salt": "s" * size}).encode())
    headers = {"Content-Encoding": "gzip", **key["headers"]}
    async with cluster.session.post(cluster.router.url + "/v1/completions", data=data, headers=headers) as response:
        return (await response.json())["choices"][0]["text"]


async def test_bodies_of_unknown_length_that_outgrow_the_budget_together_all_finish(cluster):
    await cluster.start(body_budget_mib=1, **KEYS)
    assert await asyncio.gather(*(of_unknown_length(cluster, 3 * limits.MIB, LOUD) for _ in range(12))) == ["hi"] * 12
    await until(lambda: not cluster.router.router.budget.held)


async def test_a_new_body_of_unknown_length_does_not_pass_its_tenants_line():
    budget = Budget(10 * limits.MIB, lambda: 1)
    with budget.share("a") as first, budget.share("a") as waiter, budget.share("a") as late:
        assert first.take(6 * limits.MIB)
        waiting = asyncio.create_task(waiter.grow(6 * limits.MIB, 10))
        await until(lambda: budget.waiting)
        assert not late.take(limits.MIB) and first.take(7 * limits.MIB)
        first.shrink(0)
        await waiting


async def test_four_huge_requests_leave_room_for_another_keys(cluster):
    """The sizes are an eighth of the default budget's."""
    await cluster.start(body_budget_mib=24, **KEYS)
    cluster.prefill.hang("render", times=3)
    loud = await flood(cluster, [{"prompt": "x", "cache_salt": "s" * (8 * limits.MIB - 1000)}] * 4)
    await until(lambda: cluster.prefill.state.requests == 3 and cluster.router.queued == 1)
    assert await quiet_hi(cluster, cache_salt="s" * 80_000)
    assert await of_unknown_length(cluster, 80_000, QUIET) == "hi"
    async with AsyncClient(cluster.router.address, api_key="quiet") as client:
        assert (await client.complete(chat("say: hi", images=[bytes(4 * limits.MIB)]))).text == "hi"
    await stop(loud)


def large(number):
    return {"prompt": f"say: {number:04}", "cache_salt": f"{number:100000}", "stream": True}


async def ask_large(cluster, front, number):
    if front == "http":
        return (await cluster.ask(http.streamed(large(number))))["choices"][0]["text"]
    return (await cluster.client.complete(chat(f"say: {number:04}", images=[f"{number:100000}".encode()]))).text


@pytest.mark.parametrize("front", ["http", "grpc"])
async def test_bodies_that_are_kept_for_a_resume_hold_back_no_request_and_still_resume(cluster, front):
    """Together they are six times the budget."""
    await cluster.start(decodes=2, body_budget_mib=1)
    gate, router, seen = asyncio.Event(), cluster.router.router, set()

    async def hold_after_a_token(point, job):
        is_probe = not (job and job.prompt.plan.sampling["say"])
        if point == "step" and not is_probe and (id(job) in seen or seen.add(id(job))):
            await gate.wait()

    for worker in cluster.decodes:
        worker.engine.hook = hold_after_a_token
    asking = asyncio.gather(*(ask_large(cluster, front, number) for number in range(60)))
    await until(lambda: len(seen) == 60 and router.budget.held <= limits.MIB / 2)
    assert router.disk.used > 5 * limits.MIB
    await cluster.decode.kill()
    gate.set()
    assert await asking == [f"{number:04}" for number in range(60)]
    await until(lambda: not (router.budget.held or router.budget.kept or router.disk.used))


@pytest.mark.parametrize("front", ["http", "grpc"])
async def test_requests_that_wait_for_the_budget_show_as_queued(cluster, front):
    await cluster.start(body_budget_mib=1)
    gate = asyncio.Event()
    cluster.prefill.at("render", gate.wait, times=99)
    asking = asyncio.gather(*(ask_large(cluster, front, number) for number in range(30)))
    await until(lambda: cluster.router.queued == 20)
    assert (await cluster.router.status()).queued == 20
    gate.set()
    assert await asking == [f"{number:04}" for number in range(30)]


async def test_with_no_room_on_disk_a_body_stays_in_memory(cluster, monkeypatch, caplog):
    monkeypatch.setattr(bodies.tempfile, "tempdir", "/no/such/folder")
    await cluster.start(step_ms=5, body_budget_mib=1)
    answers = await asyncio.gather(*(ask_large(cluster, "http", number) for number in range(30)))
    assert answers == [f"{number:04}" for number in range(30)]
    assert caplog.text.count("requests stay in memory") == 1 and not cluster.router.router.disk.used


@pytest.mark.parametrize("mode", ["--placement=split", "--sidecar"])
async def test_a_body_that_is_on_disk_has_left_the_routers_memory(tmp_path, mode):
    with Fleet(tmp_path, {"MALLOC_MMAP_THRESHOLD_": "65536"}) as fleet:
        prefill, decode = (
            fleet.worker(role, "m", "--engine=scripted", "--step-ms=20") for role in ("prefill", "decode")
        )
        router = fleet.router([prefill], [decode], "--body-budget=8", mode).wait_ready()
        memory = psutil.Process(router.child.process.pid).memory_info
        before, streams = memory().rss, []
        async with AsyncClient(router.address) as client:
            for _ in range(20):
                picture = os.urandom(5 * limits.MIB)
                streams.append(events := client.generate(chat("Hi", images=[picture], max_tokens=9000)))
                await anext(events)
                body = {"messages": user("Hi", part("image", picture[: 4 * limits.MIB])), "max_tokens": 9000}
                data = json.dumps(body | {"stream": True}).encode()
                reader, writer = await asyncio.open_connection(*router.url.removeprefix("http://").split(":"))
                writer.write(b"POST /v1/chat/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data))
                assert b" 200 " in await reader.readline()
                streams.append(writer)
            await until(lambda: router.metric("pdserve_body_bytes") == 0)
            assert router.metric("pdserve_open_requests") == 40
            grown = memory().rss - before
            for each in streams:
                await each.aclose() if hasattr(each, "aclose") else each.close()
    assert grown < 50 * limits.MIB, "the open requests are 200 MiB"
