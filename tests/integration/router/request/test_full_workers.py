"""A full worker turns away only a request that is new."""

import asyncio

import pytest

from pdserve.client import Kind, ServeError

TIMEOUT_SECONDS = 0.1


def fill(worker, **when):
    """For longer than the queue's timeout."""
    worker.at("render", ServeError(Kind.OVERLOADED, "another router filled it"), times=3, **when)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("point", ["prefill", "step"])
async def test_a_request_older_than_the_queue_timeout_resumes_onto_a_full_worker(cluster, stream, point):
    await cluster.start(queue_timeout_seconds=TIMEOUT_SECONDS)

    async def preempt_late():
        await asyncio.sleep(TIMEOUT_SECONDS)
        cluster.prefill.at("prefill", ServeError(Kind.OVERLOADED, "another router filled it"), times=2)
        raise ServeError(Kind.PREEMPTED, "scripted")

    (cluster.prefill if point == "prefill" else cluster.decode).at(point, preempt_late)
    assert (await cluster.ask({"prompt": "say: all of it", "stream": stream}))["choices"][0]["text"] == "all of it"
    assert cluster.router.metric("pdserve_resumes_total", cause="overloaded") == 2


async def test_the_rest_of_a_batch_waits_for_a_full_worker(cluster):
    await cluster.start(queue_timeout_seconds=TIMEOUT_SECONDS, max_queued=2)
    fill(cluster.prefill, skip=1)
    reply = await cluster.ask({"prompt": ["say: one", "say: two"]})
    assert [choice["text"] for choice in reply["choices"]] == ["one", "two"]


async def test_a_new_request_is_turned_away_by_a_worker_that_stays_full(cluster):
    await cluster.start(queue_timeout_seconds=TIMEOUT_SECONDS)
    fill(cluster.prefill)
    assert (await cluster.refusal({"prompt": "Hi"}))["code"] == 429
