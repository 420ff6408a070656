import asyncio

import pytest

from pdserve_engine.process.tasks import meanwhile


async def test_other_work_starts_only_once_the_first_waits():
    order = []

    async def work():
        order.append("sent")
        await asyncio.sleep(0.01)
        order.append("answered")
        return 1

    async def other():
        order.append("other")
        return 2

    assert await meanwhile(work(), other()) == (1, 2)
    assert order == ["sent", "other", "answered"]


@pytest.mark.parametrize("order", [list, reversed])
async def test_either_failure_cancels_the_rest_and_is_raised_as_it_is(order):
    ended = []

    async def waits():
        try:
            await asyncio.Event().wait()
        finally:
            ended.append(True)

    async def fails():
        await asyncio.sleep(0)
        raise KeyError("the cause")

    with pytest.raises(KeyError, match="the cause"):
        await meanwhile(*order([waits(), fails()]))
    assert ended
