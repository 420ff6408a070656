"""A tenant's share of a worker's limits on media."""

import asyncio
import contextlib

import pytest

from pdserve.client import chat
from pdserve.worker.prompts.prompts import MediaTally
from pdserve_engine import limits
from pdserve_engine.errors import ServeError
from pdserve_proto.v1 import worker_pb2 as wb
from tests.support.cluster import until


async def test_a_tenant_that_fills_a_workers_limits_on_media_leaves_another_its_share(cluster, monkeypatch):
    monkeypatch.setattr(limits, "WORKER_MEDIA_BYTES", 40 * 100)
    await cluster.start()
    prompts = cluster.prefill.server.prompts

    async def render(caller, holding):
        call = wb.PrefillRequest(request=chat("Hi", images=[bytes(100)]), caller=caller)
        return await prompts.render(call, holding, MediaTally(cluster.prefill.server.worker.metrics.media))

    async with contextlib.AsyncExitStack() as holding:
        loud = [asyncio.create_task(render("loud", holding)) for _ in range(40)]
        await until(lambda: sum(task.done() for task in loud) == 32)
        with pytest.raises(ServeError, match="holds its limit of 4,000 media bytes"):
            await render("loud", holding)
        assert await render("quiet", holding)
        assert sum(task.cancel() for task in loud) == 8
