"""An operator empties every worker's caches through the router."""

import asyncio

import pytest

from tests.support.cluster import text, until


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "admin").write_text("root\n")
    return {"admin_key_file": tmp_path / "admin"}


async def reset(cluster, key="root", **query):
    url = cluster.router.url + "/reset_prefix_cache"
    async with cluster.session.post(url, headers={"Authorization": f"Bearer {key}"}, params=query) as response:
        return response.status, await response.json()


async def test_a_reset_reaches_every_worker(cluster, keys):
    async def cached():
        tokens = (await cluster.client.complete(text("x" * 200, max_tokens=2))).summary.usage.cached_tokens
        await cluster.settled()
        return tokens

    await cluster.start(decodes=2, **keys)
    assert not await cached() and await cached()
    status, reply = await reset(cluster)
    assert (status, reply["success"]) == (200, True)
    everyone = (*cluster.prefills, *cluster.decodes)
    assert {each["address"]: each["result"] for each in reply["workers"]} == {w.address: "emptied" for w in everyone}
    assert not await cached()


async def test_it_empties_a_worker_in_mid_stream_and_names_one_that_it_cannot_reach(cluster, keys):
    await cluster.start(decodes=2, **keys)
    await cluster.decodes[1].kill()
    await until(lambda: sum(bool(member.worker) for member in cluster.router.router.pool.connections) == 2)
    release = asyncio.Event()
    reached = cluster.decode.at("step", release.wait, skip=1)
    running = asyncio.create_task(cluster.client.complete(text("say: hello")))
    await until(reached.is_set)
    _, reply = await reset(cluster)
    release.set()
    results = {each["address"]: each["result"] for each in reply["workers"]}
    assert not reply["success"] and [results[each.address] for each in cluster.decodes] == ["emptied", "unreachable"]
    assert (await running).text == "hello"


async def test_only_an_admin_key_opens_it_and_that_key_opens_nothing_else(cluster, keys):
    await cluster.start(api_keys=["caller"])
    assert (await reset(cluster, "caller"))[0] == 403
    await cluster.add_router(api_keys=["caller"], **keys)
    await cluster.joined(cluster.prefill, cluster.decode)
    assert [(await reset(cluster, key))[0] for key in ("", "caller")] == [401, 401]
    assert (await cluster.refusal({"prompt": "x"}, headers={"x-api-key": "root"}))["code"] == 401
    status, reply = await reset(cluster, reset_running_requests="true")
    assert (status, reply["error"]["param"]) == (400, "reset_running_requests")
