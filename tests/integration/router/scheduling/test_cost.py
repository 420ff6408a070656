"""Choosing a prefill worker by cost: its load and its cache."""

import asyncio

import pytest

from pdserve.client import chat
from tests.support.cluster import text, until
from tests.support.placing import first_worker, held, placed, tokens, views

pytestmark = pytest.mark.usefixtures("steady_speeds")


async def test_load_counts_in_tokens_and_not_in_requests(cluster):
    await cluster.start(prefills=2)
    for worker in cluster.prefills:
        worker.hang("prefill", times=99)
    long, busy = await held(cluster, tokens(4000))
    short = [await held(cluster, tokens(20, seed)) for seed in range(4)]
    assert busy not in [worker for _, worker in short]
    for task in (long, *(task for task, _ in short)):
        task.cancel()
    await cluster.settled()


async def test_a_conversation_goes_where_it_is_cached_but_not_across_salts(cluster):
    await cluster.start(prefills=4)
    turns = [await cluster.client.complete(tokens(length)) for length in (1000, 1200, 1400, 1600)]
    assert len(set(map(first_worker, turns))) == 1
    salted = tokens(1600)
    salted.cache_salt = "other"
    assert first_worker(await cluster.client.complete(salted)) != first_worker(turns[0])


async def test_a_picture_goes_where_it_has_been_processed_whatever_stands_before_it(cluster):
    await cluster.start(prefills=4)
    asked = [chat("What is this?", images=[b"picture"], system=f"Rule {number}.") for number in range(4)]
    assert len({first_worker(await cluster.client.complete(request)) for request in asked}) == 1


async def test_a_system_prompt_that_everyone_shares_spreads_over_the_workers(cluster):
    await cluster.start(prefills=3)
    answers = [await cluster.client.complete(text("Rules. " * 300 + f"{n}", max_tokens=1)) for n in range(60)]
    assert len(set(map(first_worker, answers))) == 3
    assert sum(not answer.summary.usage.cached_tokens for answer in answers) == 3


async def test_a_new_router_learns_from_the_workers_who_has_what(cluster):
    await cluster.start(prefills=4)
    before = [first_worker(await cluster.client.complete(tokens(1000, seed))) for seed in range(4)]
    await cluster.router.kill()
    await cluster.add_router()
    await cluster.joined(*cluster.prefills, cluster.decode)
    order = [2, 0, 0, 3, 1, 1]
    after = [first_worker(await cluster.client.complete(tokens(1100, seed))) for seed in order]
    assert after == [before[seed] for seed in order]


async def test_a_reset_makes_every_router_forget_that_workers_cache(cluster):
    await cluster.start(prefills=2)
    holder = views(cluster)[first_worker(await cluster.client.complete(tokens(1000)))]
    assert await holder.reset_cache(10)
    await until(lambda: holder.status.cache_resets)
    assert first_worker(await cluster.client.complete(tokens(1000))) != holder.id


async def test_a_router_avoids_the_workers_that_have_other_routers_prompts(cluster):
    await cluster.start(prefills=3)
    go, asking = asyncio.Event(), []
    for worker in cluster.prefills:
        worker.at("prefill", go.wait)
    for seed in range(3):
        await cluster.add_router()
        await cluster.joined(*cluster.prefills, cluster.decode)
        asking.append(await held(cluster, tokens(3000, seed)))
    assert [worker.state.requests for worker in cluster.prefills] == [1, 1, 1]
    go.set()
    for task, _ in asking:
        assert placed(await task) == [("split", "configured")] * 2
    await cluster.settled()
