"""A router is ready only while some pair of its workers can move KV."""

import math

from pdserve_engine.errors import Kind, ServeError
from tests.support.cluster import text, until


def cut_link(decode):
    """Returns the function that mends it."""
    decode.at("load", ServeError(Kind.KV_LOAD_FAILED, "the handshake failed"), times=math.inf)
    return lambda: setattr(decode.engine, "hook", None)


async def ready(cluster):
    async with cluster.session.get(cluster.router.url + "/ready") as response:
        return response.status, await response.text()


async def test_a_router_whose_handshakes_all_fail_is_not_ready_until_one_succeeds(cluster):
    await cluster.worker("prefill")
    mends = [cut_link(await cluster.worker("decode")) for _ in range(2)]
    router = (await cluster.start(0, 0, warm_up=True)).router.router
    await until(lambda: router.unready() != "warming up")
    status, reason = await ready(cluster)
    assert status == 503 and "no pair of workers can move KV: the handshake failed" in reason

    mends[1]()
    await until(lambda: not router.unready())
    assert (await ready(cluster))[0] == 200
    legs = [(await cluster.client.complete(text())).summary.legs for _ in range(12)]
    assert {(len(each), each[-1].worker_id) for each in legs} == {(2, cluster.decodes[1].id)}


async def test_a_router_is_no_longer_ready_once_only_a_failing_pair_is_left(cluster):
    await cluster.worker("prefill")
    good, bad = await cluster.worker("decode"), await cluster.worker("decode")
    cut_link(bad)
    router = (await cluster.start(0, 0, warm_up=True)).router.router
    await until(lambda: not router.unready())
    await good.kill()
    await until(lambda: "can move KV" in router.unready())


async def test_a_full_worker_does_not_keep_a_router_from_being_ready(cluster):
    prefill = await cluster.worker("prefill")
    await cluster.worker("decode")
    refused = prefill.at("prefill", ServeError(Kind.OVERLOADED, "it is full"), times=math.inf)
    router = (await cluster.start(0, 0, warm_up=True)).router.router
    await until(refused.is_set)
    await until(lambda: not router.unready())
    assert (await ready(cluster))[0] == 200
