"""Decode reads a long prompt while prefill computes it."""

import asyncio
import gc

import pytest

from pdserve.client import chat
from pdserve.worker.prompts.prompts import Prompts
from pdserve_engine.errors import Kind, ServeError
from pdserve_engine.types import Prompt
from tests.support.cluster import text, until

LONG = "word " * 2000
REQUESTS = {
    "text": text(LONG, max_tokens=9),
    "one token": text(LONG, max_tokens=1),
    "seeded choices": text(LONG, max_tokens=9, n=3, seed=1),
    "a picture": chat(LONG, images=[b"cat"], max_tokens=9),
}


def is_alive(plan):
    gc.collect()
    return any(type(each) is Prompt and each.plan is plan for each in gc.get_objects())


def tokens(answer):
    return [list(answer.prompt.token_ids), *(list(choice.token_ids) for choice in answer.choices)]


@pytest.mark.parametrize("name", REQUESTS)
async def test_the_answer_is_that_of_a_prompt_which_came_with_its_handoff(pair, name, monkeypatch):
    answer = await pair.client.complete(REQUESTS[name])
    monkeypatch.setattr("pdserve.worker.services.prefill_call._AHEAD_TOKENS", 10**9)
    assert tokens(answer) == tokens(await pair.client.complete(REQUESTS[name]))
    assert len(answer.prompt.token_ids) >= len(LONG) and not any(leg.failure for leg in answer.summary.legs)


async def test_decode_has_the_prompt_during_prefill_and_forgets_it_when_the_caller_leaves(cluster, monkeypatch):
    unpack, plans = Prompts.unpack, []

    def noting(prompts, continuation):
        plans.append((prompt := unpack(prompts, continuation)).plan)
        return prompt

    monkeypatch.setattr(Prompts, "unpack", noting)
    pair = await cluster.start()
    computing = pair.prefill.hang("prefill")
    asking = asyncio.create_task(pair.client.complete(REQUESTS["text"]))
    await until(lambda: plans and computing.is_set())
    assert is_alive(*plans)
    asking.cancel()
    await until(lambda: not is_alive(*plans))
    await pair.settled()


@pytest.mark.parametrize("turns", range(6))
async def test_a_failure_while_the_prompt_is_being_sent_keeps_its_kind(pair, turns):
    async def fail():
        for _ in range(turns):
            await asyncio.sleep(0)
        raise ServeError(Kind.INVALID_REQUEST, "not this one")

    pair.prefill.at("prefill", fail)
    with pytest.raises(ServeError, match="not this one"):
        await pair.client.complete(REQUESTS["text"])


@pytest.mark.parametrize(("role", "point"), [("prefill", "prefill"), ("decode", "step")])
async def test_a_worker_that_dies_afterwards_costs_no_answer(cluster, role, point):
    await cluster.start(prefills=2, decodes=2)
    expected, died = tokens(await cluster.client.complete(REQUESTS["text"])), []

    async def die_once(worker):
        if not died:
            died.append(worker)
            await asyncio.sleep(0.05)
            worker.engine.state = "dead"

    for worker in getattr(cluster, f"{role}s"):
        worker.at(point, lambda worker=worker: die_once(worker))
    assert tokens(await cluster.client.complete(REQUESTS["text"])) == expected and died
