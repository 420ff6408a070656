"""Membership, pairing, routing and the sidecar."""

import asyncio
import itertools
import random
import socket

import pytest

from pdserve.client import Client, chat, pb
from pdserve.router.fleet import discovery
from pdserve.router.scheduling import models, score
from pdserve.transport.net import free_port
from tests.support.cluster import text, until
from tests.support.placing import first_worker

SYSTEM = "You are a careful assistant. " * 20


def conversation(number, turns):
    rng = random.Random(number)
    messages = [pb.Message(role="system", parts=[{"text": SYSTEM}])]
    for role in ["user", "assistant"] * turns:
        messages.append(pb.Message(role=role, parts=[{"text": rng.randbytes(40).hex()}]))
    return pb.GenerateRequest(chat={"messages": messages[:-1]}, sampling={"max_tokens": 2})


async def converse(cluster, salt):
    """Returns the prompt tokens that missed the cache, and each worker's share of the requests."""
    missed, served, limit = 0, [], asyncio.Semaphore(16)

    async def one(number, turns):
        nonlocal missed
        request = conversation(number, turns)
        request.cache_salt = salt
        async with limit:
            summary = (await cluster.client.complete(request)).summary
        missed += summary.usage.prompt_tokens - summary.usage.cached_tokens
        served.extend(leg.worker_id for leg in summary.legs)

    for turns in range(1, 13):
        await asyncio.gather(*(one(number, turns) for number in random.Random(turns).sample(range(64), 64)))
    return missed, [served.count(worker.id) for worker in (*cluster.prefills, *cluster.decodes)]


async def test_affinity_halves_cache_misses_and_uses_every_worker(cluster, monkeypatch, record_property):
    await cluster.start(8, 8)
    missed, shares = await converse(cluster, "a")
    turn = itertools.count()
    monkeypatch.setattr(score, "cheapest", lambda workers, *_: workers[next(turn) % len(workers)])
    round_robin, _ = await converse(cluster, "b")
    record_property("misses_against_round_robin", missed / round_robin)
    record_property("busiest_against_mean", max(shares) * len(shares) / sum(shares))
    assert missed <= round_robin / 2
    # Load counts in time, so a worker that keeps up may have more requests than another.
    assert min(shares) > 0 and max(shares) <= 2 * sum(shares) / len(shares)


async def test_a_rolling_restart_of_sixteen_workers_fails_no_request(cluster):
    await cluster.start(8, 8, step_ms=5, worker={"grace_seconds": 0.05})
    request = [chat(f"{number}", images=[b"picture"], max_tokens=30, seed=number or None) for number in range(12)]
    expected = [(await cluster.client.complete(each)).text for each in request]
    done = asyncio.Event()

    async def load(number):
        while not done.is_set():
            assert (await cluster.client.complete(request[number])).text == expected[number]

    async def roll(workers):
        for old in list(workers):
            await old.drain()
            await cluster.joined(await cluster.worker(old.config.engine.role, "--step-ms=5", port=old.config.port))

    async with asyncio.TaskGroup() as callers:
        for number in range(12):
            callers.create_task(load(number))
        await asyncio.gather(roll(cluster.prefills), roll(cluster.decodes))
        done.set()
    assert cluster.router.metric("pdserve_resumes_total", cause="draining")
    await cluster.settled()


async def test_replicas_agree_on_a_key_and_keys_spread(cluster):
    await cluster.start(prefills=4)
    first = cluster.client
    await cluster.add_router(prefill=[worker.address for worker in reversed(cluster.prefills)])
    await cluster.joined(*cluster.prefills, cluster.decode)

    async def prefill_for(client, prompt, key):
        return first_worker(await client.complete(pb.GenerateRequest(text=prompt, prompt_cache_key=key)))

    chosen = [await prefill_for(first, "one", f"key {number}") for number in range(8)]
    assert chosen == [await prefill_for(cluster.client, "two", f"key {number}") for number in range(8)]
    assert len(set(chosen)) > 1


async def test_one_hot_key_spills_over(cluster):
    await cluster.start(prefills=4)
    for worker in cluster.prefills:
        worker.hang("prefill", times=99)
    asking = [asyncio.create_task(cluster.client.complete(text())) for _ in range(40)]
    await until(lambda: sum(worker.state.requests for worker in cluster.prefills) >= 40)  # Probes may join them.
    assert max(worker.state.requests for worker in cluster.prefills) <= 1.25 * 10 + 5
    for task in asking:
        task.cancel()


async def test_decode_load_counts_from_the_moment_of_choosing(cluster):
    await cluster.start(decodes=3)
    cluster.prefill.hang("prefill", times=99)
    asking = [asyncio.create_task(cluster.client.complete(text())) for _ in range(9)]
    await until(lambda: cluster.prefill.state.requests == 9)
    assert [member.worker.load.choices for member in cluster.router.router.pool.connections[1:]] == [3, 3, 3]
    for task in asking:
        task.cancel()


async def test_decode_with_little_free_kv_is_passed_over(cluster):
    await cluster.start(decodes=2)
    cluster.decode.engine.cache.hold("ballast", 15 << 20)
    await until(lambda: cluster.router.router.pool.connections[1].worker.status.kv_blocks_used)
    assert {(await cluster.client.complete(text())).summary.legs[1].worker_id for _ in range(8)} == {
        cluster.decodes[1].id
    }


async def test_workers_pair_only_where_nixl_can_move_the_kv(cluster):
    prefills = {size: await cluster.worker("prefill", f"--tensor-parallel-size={size}") for size in (2, 3, 8)}
    decodes = {size: await cluster.worker("decode", f"--tensor-parallel-size={size}") for size in (3, 4)}
    await cluster.start(0, 0)
    answers = [await cluster.client.complete(text(f"{number}")) for number in range(32)]
    used = {tuple(leg.worker_id for leg in answer.summary.legs) for answer in answers}
    assert used == {(prefills[2].id, decodes[4].id), (prefills[3].id, decodes[3].id)}

    with Client(cluster.router.address) as client:
        members = {member.info.worker_id: member for member in await asyncio.to_thread(client.workers)}
    assert members[prefills[2].id].partners == [decodes[4].id] and not members[prefills[2].id].left_out
    assert "size 2 on prefill and 3 on decode" in members[prefills[2].id].mismatches[decodes[3].address]
    assert "no decode worker's KV fits: tensor-parallel size 8 on prefill" in members[prefills[8].id].left_out


async def test_a_router_whose_only_pair_does_not_fit_is_not_ready(cluster):
    await cluster.worker("prefill", "--tensor-parallel-size=2")
    await cluster.worker("decode", "--tensor-parallel-size=3")
    await cluster.start(0, 0)
    assert cluster.router.router.unready() == "no prefill worker that pairs with a decode worker"


async def test_workers_pair_only_within_their_group_and_the_rest_are_explained(cluster, caplog):
    old = [await cluster.worker(role) for role in ("prefill", "decode")]
    new = [await cluster.worker("prefill", "--revision=v2")]
    port = free_port()
    misnamed = await cluster.worker("prefill")
    cluster.prefills.remove(misnamed)
    await cluster.start(0, 0, decode=[old[1].address, f"127.0.0.1:{port}", misnamed.address])

    async def pairs():
        answers = [await cluster.client.complete(text(f"{number}")) for number in range(24)]
        return {tuple(leg.worker_id for leg in answer.summary.legs) for answer in answers}

    assert await pairs() == {(old[0].id, old[1].id)}
    reasons = [getattr(record, "reason", "") for record in caplog.records]
    assert "no decode worker agrees with it on weights (v2 here, main there)" in reasons
    assert "it is a prefill worker, but was given as --decode" in reasons
    new.append(await cluster.worker("decode", "--revision=v2", port=port))
    await cluster.joined(*new)
    assert await pairs() == {(old[0].id, old[1].id), (new[0].id, new[1].id)}


async def test_a_stream_does_not_resume_in_another_group(cluster):
    for flags in ((), ("--revision=v2",)):
        for role in ("prefill", "decode"):
            (await cluster.worker(role, *flags)).hang("step", skip=2)
    await cluster.start(0, 0, worker_wait_seconds=0.1)
    async with cluster.post({"prompt": "x", "stream": True}) as response:
        await until(lambda: any(worker.state.requests for worker in cluster.decodes))
        await cluster.busy_decode().kill()
        assert "no decode worker for this request" in await response.text()


@pytest.mark.parametrize(("role", "point", "stream"), [("prefill", "prefill", True), ("decode", "step", False)])
async def test_a_caller_that_has_seen_nothing_starts_over_in_the_new_group(cluster, role, point, stream):
    port, gate = free_port(), asyncio.Event()
    old = {each: await cluster.worker(each, grace_seconds=0) for each in ("prefill", "decode")}
    await cluster.worker("prefill", "--revision=v2")
    await cluster.start(0, 0, decode=[old["decode"].address, f"127.0.0.1:{port}"], worker_wait_seconds=0.1)
    reached = old[role].at(point, gate.wait)
    asking = asyncio.create_task(cluster.ask({"prompt": "say: hello", "stream": stream}))
    await reached.wait()
    await cluster.joined(await cluster.worker("decode", "--revision=v2", port=port))
    await old["decode"].drain()
    gate.set()
    assert (await asking)["choices"][0]["text"] == "hello"
    await cluster.settled()


async def test_workers_join_and_leave_through_dns_under_load(cluster, monkeypatch):
    port, hosts = free_port(), ["127.0.0.2"]

    async def resolve(name, port):
        if not hosts:
            raise socket.gaierror("down")
        return {f"{host}:{port}" for host in hosts}

    monkeypatch.setattr(discovery, "resolve", resolve)
    await cluster.worker("prefill")
    first, second = [await cluster.worker("decode", host=host, port=port) for host in ("127.0.0.2", "127.0.0.3")]
    await cluster.add_router(decode=[f"decode.test:{port}"], dns_seconds=0.02)
    gate = asyncio.Event()
    reached = first.at("step", gate.wait)
    open_request = asyncio.create_task(cluster.client.complete(text()))
    await reached.wait()

    hosts[:] = ["127.0.0.3"]
    await until(lambda: cluster.router.serving() == {cluster.prefill.id, second.id})
    assert (await cluster.client.complete(text())).summary.legs[1].worker_id == second.id
    gate.set()
    assert [leg.worker_id for leg in (await open_request).summary.legs[1:]] == [first.id]
    await until(lambda: len(cluster.router.router.pool.connections) == 2)

    hosts.clear()
    await asyncio.sleep(0.1)
    assert (await cluster.client.complete(text())).summary.legs[1].worker_id == second.id


async def test_a_real_name_is_resolved(cluster):
    await cluster.worker("prefill")
    decode = await cluster.worker("decode")
    await cluster.start(0, 0, decode=[f"localhost:{decode.config.port}", decode.address])
    assert cluster.router.metric("pdserve_workers", role="decode") == 1


async def test_short_text_prompts_stay_on_decode(cluster):
    await cluster.start(short_prompt_bytes=100)
    requests = [text("short"), chat("short"), text("long" * 26), chat("short", images=[b"x"])]
    assert [len((await cluster.client.complete(each)).summary.legs) for each in requests] == [1, 1, 2, 2]


async def test_the_sidecar_follows_the_header_and_without_one_stays_on_decode(cluster):
    await cluster.start(prefills=3, sidecar=True)
    expected = await cluster.ask({"prompt": "x"})
    assert not any(worker.engine.cache.outcomes for worker in cluster.prefills)
    for worker in cluster.prefills:
        assert await cluster.ask({"prompt": "x"}, headers={"x-prefiller-host-port": worker.address}) == expected
        assert worker.engine.cache.outcomes["read"] == 1
    await cluster.prefill.kill()
    assert await cluster.ask({"prompt": "x"}, headers={"x-prefiller-host-port": cluster.prefill.address}) == expected


@pytest.mark.parametrize("stranger", ["prefill", "decode"])
async def test_the_header_is_honoured_only_for_a_member_of_the_pool(cluster, stranger):
    await cluster.start(sidecar=True)
    named = await cluster.worker("prefill") if stranger == "prefill" else cluster.decode
    error = await cluster.refusal({"prompt": "x"}, headers={"x-prefiller-host-port": named.address})
    assert (error["code"], error["param"]) == (400, "x-prefiller-host-port")
    assert not named.engine.cache.outcomes


async def test_with_no_model_named_one_default_serves_every_prompt(cluster):
    workers = {
        (model, role): await cluster.worker(role, model=model) for model in "ab" for role in ("prefill", "decode")
    }
    await cluster.start(0, 0)
    async with cluster.post({"prompt": list("0123456789")}) as response:
        assert (await response.json())["model"] == "a"
    for number in range(10):
        await cluster.client.complete(text(f"{number}"))
    assert [workers[model, "prefill"].engine.cache.outcomes["hold"] for model in "ab"] == [20, 0]


async def test_a_model_is_listed_only_with_a_pair_and_is_retired_after_a_long_absence(cluster, monkeypatch):
    other = [await cluster.worker(role, model="other") for role in ("prefill", "decode")]
    await cluster.start(worker_wait_seconds=0)
    await other[0].kill()
    await until(lambda: other[0].id not in cluster.router.serving())
    async with cluster.session.get(cluster.router.url + "/v1/models") as response:
        assert [card["id"] for card in (await response.json())["data"]] == ["m"]
    await other[1].kill()
    await until(lambda: other[1].id not in cluster.router.serving())
    assert (await cluster.refusal({"prompt": "x", "model": "other"}))["code"] == 503
    monkeypatch.setattr(models, "RETIRED_SECONDS", 0)
    assert (await cluster.refusal({"prompt": "x", "model": "other"}))["code"] == 404
