"""Prompts of a known length, and where a router has put them."""

import asyncio
import random

from pdserve.client import pb
from tests.support.cluster import until


def tokens(count, seed=0, **sampling):
    rng = random.Random(seed)
    return pb.GenerateRequest(token_ids={"ids": [rng.randrange(32, 127) for _ in range(count)]}, sampling=sampling)


def placed(answer):
    return [(leg.placement, leg.placement_reason) for leg in answer.summary.legs]


def first_worker(answer):
    return answer.summary.legs[0].worker_id


def views(cluster):
    return {member.worker.id: member.worker for member in cluster.router.router.pool.connections if member.worker}


async def held(cluster, request):
    """Sends a request that the first prefill worker to get it never finishes. Returns the task and that worker."""
    before = [worker.state.requests for worker in cluster.prefills]
    task = asyncio.create_task(cluster.client.complete(request))
    await until(lambda: sum(worker.state.requests for worker in cluster.prefills) > sum(before))
    return task, next(w for w, count in zip(cluster.prefills, before, strict=True) if w.state.requests > count)
