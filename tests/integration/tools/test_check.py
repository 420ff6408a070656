"""`pdserve check` and the probes behind it, over the scripted engine."""

import asyncio
import json
import subprocess

import pytest
from msgspec.structs import replace

from pdserve.cli.callers.check import _remarks
from pdserve.cli.up.children import PDSERVE
from pdserve.client import Client, ServeError
from pdserve.tools.check import run
from pdserve_engine.errors import Kind
from pdserve_proto.v1.router_pb2 import ProbeRequest
from tests.support.cluster import text


async def check(cluster, *flags):
    command = [*PDSERVE, "check", f"--router={cluster.router.address}", *flags]
    return await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=120)


async def test_every_pair_is_tried_beside_live_traffic(cluster):
    await cluster.start(prefills=2, decodes=2, decode_fallback=True, short_prompt_bytes=4096)
    expected = (await cluster.client.complete(text())).text
    checking = asyncio.create_task(check(cluster, "--json"))
    while not checking.done():
        assert (await cluster.client.complete(text())).text == expected
    report = json.loads((done := checking.result()).stdout)
    assert (done.returncode, report["passed"], report["faults"]) == (0, True, [])
    pairs = {(pair["prefill"], pair["decode"]) for pair in report["pairs"]}
    assert pairs == {(prefill.address, decode.address) for prefill in cluster.prefills for decode in cluster.decodes}
    assert all(pair["transfer"]["bytes_per_second"] > 0 for pair in report["pairs"])
    assert all(worker.metric("pdserve_handoffs_total", outcome="created") for worker in cluster.prefills)
    assert not cluster.router.metric("pdserve_tokens_total", kind="cached")
    await cluster.settled()


async def test_the_one_pair_that_answers_wrongly_is_named(cluster):
    await cluster.start(decodes=2)
    broken = cluster.decodes[1].engine
    submit = broken.submit

    def off_by_one(job, transfer):
        wrong = transfer and len(job.prompt.token_ids) == 17
        return submit(replace(job, prompt=replace(job.prompt, token_ids=[1] * 17)) if wrong else job, transfer)

    broken.submit = off_by_one
    done = await check(cluster)
    assert done.returncode == 1
    rows = {line.split()[1]: line.split()[-1] for line in done.stdout.splitlines()[1:3]}
    assert rows == {cluster.decodes[0].address: "ok", cluster.decodes[1].address: "FAULT"}
    assert f"to {cluster.decodes[1].address}: wrong at 17 tokens, greedy" in done.stdout
    assert "wrong at 16 tokens" not in done.stdout


async def test_a_link_that_fails_is_a_fault_and_a_slow_one_a_warning(cluster):
    await cluster.start(decodes=2, max_attempts=1)
    cluster.decodes[0].at("load", ServeError(Kind.KV_LOAD_FAILED, "no route"), times=1000)
    cluster.decodes[1].at("load", lambda: asyncio.sleep(0.02), times=1000)
    pairs = {pair["decode"]: pair for pair in json.loads((await check(cluster, "--json")).stdout)["pairs"]}
    failing, slow = (pairs[worker.address] for worker in cluster.decodes)
    assert not failing["passed"] and "no route" in failing["results"][-1]["reason"]
    assert slow["passed"] and "too slow" in slow["warnings"][0]


@pytest.mark.parametrize(("device", "pays"), [("cpu", False), ("cuda", True)])
async def test_a_slow_link_gets_its_likely_cause(cluster, monkeypatch, device, pays):
    """Between GPUs, a link that pays may still be far slower than the hardware's."""
    monkeypatch.setattr(run.TransferTiming, "pays", pays)
    await cluster.start()
    with Client(cluster.router.address) as client:
        members = await asyncio.to_thread(client.workers)
        info = next(member.info for member in members if member.address == cluster.decode.address)
        assert info.kv_path.host_id
        info.pairing["device"], info.kv_path.host_id = device, "elsewhere"
        info.kv_path.rdma_problems.append("the port is not active")
        (report,) = await asyncio.to_thread(list, run.check_pairs(client, members, lambda _: None))
    assert "likely cause: decode cannot use its RDMA devices: the port is not active" in list(_remarks(report))


async def test_no_prompt_takes_over_a_quarter_of_a_cache(cluster):
    decode = await cluster.worker("decode")
    decode.state.info.kv_tokens = 80
    await cluster.start(decodes=0)
    (pair,) = json.loads((await check(cluster, "--json")).stdout)["pairs"]
    verdicts = {result["case"]: result["verdict"] for result in pair["results"]}
    assert (verdicts["18 tokens, greedy"], verdicts["31 tokens, greedy"]) == ("same", "skipped")
    assert pair["transfer"]["tokens"] == 20


async def test_a_worker_with_no_partner_is_a_fault(cluster):
    await cluster.worker("prefill", "--revision=v2")
    await cluster.start(prefills=0)
    done = await check(cluster)
    assert done.returncode == 1
    assert "agrees with it on weights" in done.stdout and "the router has no pair of workers" in done.stdout


async def test_a_probe_needs_the_key_and_workers_that_pair(cluster):
    await cluster.start(api_keys=["key"])

    def refusal(key, **workers):
        with Client(cluster.router.address, api_key=key) as client, pytest.raises(ServeError) as caught:
            client.probe(ProbeRequest(request=text(), **workers))
        return caught.value.param or caught.value.kind

    ask = asyncio.to_thread
    assert await ask(refusal, None, decode_worker_id=cluster.decode.id) is Kind.UNAUTHENTICATED
    assert await ask(refusal, "key", decode_worker_id=cluster.prefill.id) == "decode_worker_id"
    assert await ask(refusal, "key", decode_worker_id=cluster.decode.id, prefill_worker_id="x") == "prefill_worker_id"
