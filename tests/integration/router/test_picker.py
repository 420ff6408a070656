"""The header that an outside scheduler sends, and the load that it scrapes."""

import asyncio

import pytest
from prometheus_client.parser import text_string_to_metric_families

from pdserve.router.fleet import discovery
from pdserve.transport import net
from tests.support.cluster import until

OLD, NEW = "x-prefiller-host-port", "x-llm-d-prefiller-host-port"
FIRST, SECOND, STRANGER = (f"127.0.0.{number}:8000" for number in (2, 3, 4))


async def start(cluster, hosts=("127.0.0.2", "127.0.0.3")):
    for host in hosts:
        await cluster.worker("prefill", host=host)
    await cluster.start(prefills=0, sidecar=True)


async def prefilled_on(cluster, headers):
    """The numbers of the prefill workers that one request has used."""
    before = [worker.engine.cache.outcomes["read"] for worker in cluster.prefills]
    await cluster.ask({"prompt": "x"}, headers=headers)
    return [n for n, worker in enumerate(cluster.prefills) if worker.engine.cache.outcomes["read"] > before[n]]


async def refused(cluster, headers):
    error = await cluster.refusal({"prompt": "x"}, headers=headers)
    return error["code"], error["param"]


async def load(cluster):
    async with cluster.session.get(cluster.router.url + "/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    return {each.name.removeprefix("vllm:"): each.samples for each in families if each.name.startswith("vllm:")}


async def test_either_header_names_a_worker_by_its_host_and_the_old_one_wins(cluster):
    await start(cluster)
    for header in (OLD, NEW):
        assert await prefilled_on(cluster, {header: FIRST}) == [0]
        assert await prefilled_on(cluster, {header: f"http://{SECOND}"}) == [1]
    assert await prefilled_on(cluster, {NEW: FIRST, OLD: SECOND}) == [1]
    assert await prefilled_on(cluster, {NEW: FIRST, OLD: ""}) == []


async def test_a_list_gives_its_first_serving_member(cluster):
    await start(cluster, ("127.0.0.2", "127.0.0.3", "127.0.0.5"))
    assert await prefilled_on(cluster, {NEW: f"{FIRST},{SECOND}"}) == [0]
    assert await prefilled_on(cluster, {NEW: f"{STRANGER}, {SECOND} ,{FIRST},"}) == [1]
    await cluster.prefill.kill()
    await until(lambda: cluster.prefill.id not in cluster.router.serving())
    assert await prefilled_on(cluster, {NEW: f"{FIRST},{SECOND},127.0.0.5:8000"}) == [1]
    assert await prefilled_on(cluster, {NEW: f"{FIRST},127.0.0.5:8000,{SECOND}"}) == [2]


async def test_a_host_with_two_workers_needs_the_exact_port(cluster):
    await start(cluster, ("127.0.0.2", "127.0.0.2"))
    for number, worker in enumerate(cluster.prefills):
        assert await prefilled_on(cluster, {NEW: worker.address}) == [number]
    assert await refused(cluster, {NEW: FIRST}) == (400, NEW)


async def test_strangers_decode_workers_and_malformed_values_are_refused(cluster):
    await start(cluster)
    for value in (STRANGER, "127.0.0.1:8000", "127.0.0.2", "127.0.0.2:http", f"{FIRST},[::1"):
        assert await refused(cluster, {NEW: value}) == (400, NEW), value


async def test_a_pod_that_dns_does_not_list_yet_gets_a_retryable_refusal_and_then_serves(cluster, monkeypatch):
    port = net.free_port()
    old, new = [await cluster.worker("prefill", host=host, port=port) for host in ("127.0.0.2", "127.0.0.3")]
    listed = {old.address}

    async def resolve(*_):
        return set(listed)

    monkeypatch.setattr(discovery, "resolve", resolve)
    await cluster.worker("decode")
    await cluster.add_router(sidecar=True, prefill=[f"prefill.test:{port}"], dns_seconds=0.01)
    await cluster.joined(old, cluster.decode)
    assert (await refused(cluster, {OLD: SECOND}))[0] == 503
    assert await refused(cluster, {OLD: "other.test:8000"}) == (400, OLD)
    assert await prefilled_on(cluster, {OLD: "Prefill.test:8000"}) == [0]
    listed.add(new.address)
    await cluster.joined(new)
    assert await prefilled_on(cluster, {OLD: SECOND}) == [1]


async def test_a_sidecar_reports_its_queue_and_its_decode_workers_load(cluster):
    await cluster.start(sidecar=True, engine=["--max-num-seqs=1", "--num-gpu-blocks-override=100"])
    (worker,) = (member.worker for member in cluster.router.router.pool.connections if member.role == "decode")
    go_on = asyncio.Event()
    cluster.decode.at("step", go_on.wait)
    requests = asyncio.gather(*(cluster.ask({"prompt": "x", "max_tokens": 1000}) for _ in range(3)))
    await until(lambda: cluster.router.queued == 2 and worker.status.running == 1)
    found = await load(cluster)
    assert {name: [sample.value for sample in samples] for name, samples in found.items()} == {
        "num_requests_waiting": [2],
        "num_requests_running": [1],
        "kv_cache_usage_perc": [0.01],
        "cache_config_info": [1],
    }
    sizes = {"block_size": str(cluster.decode.engine.facts.block_size), "num_gpu_blocks": "100"}
    assert found["cache_config_info"][0].labels == {"model_name": "m", **sizes}
    go_on.set()
    await requests


@pytest.mark.parametrize("sidecar", [True, False])
async def test_no_load_is_reported_by_a_fleets_router_or_for_a_dead_worker(cluster, sidecar):
    await cluster.start(sidecar=sidecar)
    assert bool(await load(cluster)) == sidecar
    await cluster.decode.kill()
    await until(lambda: cluster.decode.id not in cluster.router.serving())
    assert not await load(cluster)
