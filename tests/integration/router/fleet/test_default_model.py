"""The model of requests that name none."""

import asyncio

import pytest

from pdserve.client import pb
from pdserve.router.scheduling import models
from pdserve.transport.net import free_port
from tests.support.cluster import text, until

ROLES = ("prefill", "decode")


async def answered_by(cluster):
    async with cluster.post({"prompt": "x"}) as response:
        return (await response.json())["model"]


@pytest.mark.parametrize("joining_seconds", [0, 1000])
async def test_it_stays_through_a_second_model_and_restarts_until_it_is_retired(cluster, monkeypatch, joining_seconds):
    monkeypatch.setattr(models, "JOINING_SECONDS", joining_seconds)
    first, ports = [await cluster.worker(role, model="old") for role in ROLES], [free_port(), free_port()]
    await cluster.start(0, 0, worker_wait_seconds=0)
    router = cluster.router.router
    router.reconfigure(cluster.changed(worker=[f"127.0.0.1:{port}" for port in ports]))
    await cluster.joined(*[await cluster.worker(r, model="new", port=p) for r, p in zip(ROLES, ports, strict=True)])
    assert await answered_by(cluster) == "old"

    for worker in first:
        await worker.kill()
    await until(lambda: len(cluster.router.serving()) == 2)
    assert "names no model, so it is for 'old'" in (await cluster.refusal({"prompt": "x"}))["message"]
    again = [await cluster.worker(each.config.engine.role, model="old", port=each.config.port) for each in first]
    await cluster.joined(*again)
    assert await answered_by(cluster) == "old" == (await cluster.router.status()).default_model

    for worker in again:
        await worker.kill()
    await until(lambda: len(cluster.router.serving()) == 2)
    monkeypatch.setattr(models, "RETIRED_SECONDS", 0)
    assert await answered_by(cluster) == "new"


async def test_a_router_that_starts_later_picks_the_model_that_has_run_longest(cluster):
    for model in ("old", "new"):
        for role in ROLES:
            await cluster.worker(role, model=model)
        await asyncio.sleep(0.5)
    await cluster.start(0, 0)
    assert await answered_by(cluster) == "old"


async def test_the_flag_moves_it_and_may_name_an_adapter(cluster):
    await cluster.start(engine=["--lora-modules=tuned=1"])
    base, tuned = [
        (await cluster.client.complete(pb.GenerateRequest(text="Hello", model=m))).text for m in ("", "tuned")
    ]
    cluster.router.router.reconfigure(cluster.changed(default_model="tuned"))
    assert (await cluster.client.complete(text())).text == tuned != base
    assert await answered_by(cluster) == "tuned"
