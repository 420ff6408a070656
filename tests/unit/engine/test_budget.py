"""How a budget is shared among tenants."""

import asyncio
import random

from pdserve_engine.budget import Budget


async def ask(budget, tenant, *amounts):
    """Makes the claims, and returns their tasks once all that can be granted have been."""
    tasks = [asyncio.create_task(budget.take(tenant, amount)) for amount in amounts]
    await granted(tasks)
    return tasks


async def granted(tasks):
    await asyncio.sleep(0)
    return [task.done() for task in tasks]


async def test_a_freed_turn_goes_to_the_tenant_that_holds_least():
    budget = Budget(90)
    loud, quiet = await ask(budget, "loud", 30, 30, 30, 30), await ask(budget, "quiet", 30)
    assert await granted(loud + quiet) == [True, True, True, False, False]
    assert (budget.held(), budget.wanted()) == (90, 60)
    budget.give_back(loud[0].result())
    assert await granted([loud[3], *quiet]) == [False, True]


async def test_a_claim_larger_than_the_budget_is_granted_alone_and_is_not_passed_over():
    budget = Budget(100)
    (first,), (huge,), (later,) = [await ask(budget, *each) for each in (("a", 10), ("b", 500), ("c", 10))]
    assert await granted([huge, later]) == [False, False]
    budget.give_back(first.result())
    assert await granted([huge, later]) == [True, False]
    budget.give_back(huge.result())
    assert await granted([later]) == [True]


async def test_small_claims_pass_large_ones_with_half_of_the_reserve_for_each_tenant():
    budget = Budget(100, reserve=20)
    assert await granted(await ask(budget, "loud", 500, 11, 5, 5, 5)) == [True, False, True, True, False]
    assert await granted(await ask(budget, "quiet", 10)) == [True]
    assert await granted(await ask(budget, "third", 1)) == [False]


async def test_a_cancelled_claim_lets_the_next_go_on():
    budget = Budget(100)
    _, large, small = await ask(budget, "a", 50, 60, 10)
    large.cancel()
    await small
    assert (budget.held(), budget.wanted()) == (60, 0)


async def test_under_random_claims_and_cancellations_the_bound_holds_and_nothing_leaks():
    budget, rng, held = Budget(100, reserve=20), random.Random(1), []

    async def use(amount):
        async with budget.holding(rng.choice("abc"), amount):
            held.append(amount)
            try:
                assert sum(held) <= max(100, max(held) + 20)
                for _ in range(rng.randrange(4)):
                    await asyncio.sleep(0)
            finally:
                held.remove(amount)

    tasks = [asyncio.create_task(use(rng.choice([1, 7, 30, 70, 200]))) for _ in range(600)]
    for task in rng.sample(tasks, 300):
        await asyncio.sleep(0)
        task.cancel()
    results = await asyncio.gather(*tasks, return_exceptions=True)
    assert not any(isinstance(result, Exception) for result in results)
    assert (budget.held(), budget.wanted()) == (0, 0)
