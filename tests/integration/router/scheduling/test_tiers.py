"""A conversation goes where its KV is, in RAM or on disk. The scripted engines only say that they have tiers."""

import secrets

from msgspec.structs import replace

from pdserve_engine.types import TierLoad
from tests.support.cluster import text, until
from tests.support.placing import first_worker


async def with_tier(cluster, tier, port=None):
    """A prefill worker whose own cache is too small to matter."""
    flags = ("--num-gpu-blocks-override=700", "--prompt-token-ms=0.01")
    worker = await cluster.worker("prefill", *flags, port=port)
    usual = worker.engine.load
    worker.engine.load = lambda: replace(usual(), tiers=[tier])
    return worker


async def places(cluster, prompts):
    replies = [await cluster.client.complete(text(prompt, max_tokens=2)) for prompt in prompts]
    return [first_worker(reply) for reply in replies]


async def start(cluster, *tiers):
    for tier in tiers:
        await with_tier(cluster, tier)
    await cluster.start(prefills=0)
    return [secrets.token_hex(2000) for _ in range(24)]


async def test_conversations_that_have_left_every_gpu_cache_go_back_to_the_ram_that_has_them(cluster):
    prompts = await start(cluster, *[TierLoad("ram", size_tokens=10**6)] * 3)
    first = await places(cluster, prompts)
    assert len(set(first)) > 1 and await places(cluster, [each + "more" for each in prompts]) == first


async def test_they_go_back_to_a_workers_folder_after_its_restart(cluster):
    disks = [TierLoad("disk", name, size_tokens=10**6) for name in "abc"]
    prompts = await start(cluster, *disks)
    first = await places(cluster, prompts)
    old = max(cluster.prefills, key=lambda worker: first.count(worker.id))
    await old.kill()
    await until(lambda: old.id not in cluster.router.serving())
    new = await with_tier(cluster, disks[cluster.prefills.index(old)], old.config.port)
    await cluster.joined(new)
    assert await places(cluster, prompts) == [new.id if each == old.id else each for each in first]
