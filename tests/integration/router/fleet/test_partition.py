"""An id names its newest file or is a miss, even if two routers reach no worker in common."""

import asyncio
import contextlib

import pytest

from pdserve.transport import net
from scripts.relay import Relay
from tests.support.cluster import until
from tests.support.ids import believes_all, body, is_a_miss, on, restart, said

TIMEOUT = 2


class Half:
    """Workers, and a router that reaches the other half's workers over links."""

    def __init__(self, workers):
        self.workers, self.links = workers, []

    async def add_router(self, cluster, exits, other, **settings):
        self.links = [await exits.enter_async_context(Relay(each.address)) for each in other]
        addresses = [each.address for each in (*self.workers, *self.links)]
        settings = {"prefill": [], "decode": [], "worker": addresses, "worker_timeout_seconds": TIMEOUT, **settings}
        self.router = await cluster.add_router(**settings)
        await cluster.joined(*self.workers, *other)

    def cut(self):
        for link in self.links:
            link.cut()

    async def refuse(self):
        for link in self.links:
            await link.__aexit__()

    def mend(self):
        for link in self.links:
            link.mend()


@pytest.fixture
async def halves(cluster):
    """Gives a function that starts a reader's half and a writer's, with these roles. The id has its old file."""

    async def start(near=("prefill", "decode"), far=("prefill", "decode"), **settings):
        reader, writer = [Half([await cluster.worker(role) for role in roles]) for roles in (near, far)]
        await writer.add_router(cluster, exits, reader.workers, **settings)
        await reader.add_router(cluster, exits, writer.workers, **settings)
        await said(cluster, b"cat", headers=on(reader.workers[0]))
        return reader, writer

    async with contextlib.AsyncExitStack() as exits:
        yield start


async def split_and_write(cluster, reader, writer):
    reader.cut()
    writer.cut()
    await write(cluster, reader, writer)


async def write(cluster, reader, writer):
    cluster.router = writer.router
    await until(lambda: len(writer.router.serving()) == len(writer.workers))
    await said(cluster, b"dog")
    cluster.router = reader.router


async def test_neither_half_serves_the_file_that_the_other_has_replaced(cluster, halves):
    reader, writer = await halves()
    await split_and_write(cluster, reader, writer)
    assert await is_a_miss(cluster)
    assert await said(cluster, b"bird")
    cluster.router = writer.router
    assert await is_a_miss(cluster)


@pytest.mark.parametrize("first", ["nothing", "silence"])
async def test_a_firewall_that_refuses_connections_does_not_pass_for_dead_workers(cluster, halves, first):
    reader, writer = await halves()
    if first == "silence":  # The reader's workers still see the writer's streams, as behind a firewall that sends ICMP.
        await split_and_write(cluster, reader, writer)
        await until(lambda: len(reader.router.serving()) == 2)
        await reader.refuse()
        await asyncio.sleep(0.5)
    else:
        await reader.refuse()
        await writer.refuse()
        await write(cluster, reader, writer)
    assert await is_a_miss(cluster)


async def test_an_earlier_refusal_does_not_hide_a_later_silence(cluster, halves):
    reader, writer = await halves()
    await reader.refuse()
    await until(lambda: len(reader.router.serving()) == 2)
    await asyncio.sleep(0.5)
    for link in reader.links:
        link.cut()
        await link.__aenter__()
    await split_and_write(cluster, reader, writer)
    assert await is_a_miss(cluster)


@pytest.mark.parametrize("other_half", ["ends", "is removed"])
async def test_a_silence_that_ends_before_the_timeout_leaves_no_old_file(cluster, halves, other_half):
    reader, writer = await halves()
    await reader.router.kill()
    async with contextlib.AsyncExitStack() as exits:
        await reader.add_router(cluster, exits, writer.workers, worker_timeout_seconds=60)
        await split_and_write(cluster, reader, writer)
        await writer.router.kill()
        if other_half == "ends":
            writer.workers = await restart(cluster, *writer.workers)
            reader.mend()
            await cluster.joined(*writer.workers)
        else:
            reader.router.router.reconfigure(cluster.changed(worker=[each.address for each in reader.workers]))
        assert await is_a_miss(cluster)


async def test_a_router_that_has_not_given_up_yet_waits_and_does_not_serve_the_old_file(cluster, halves):
    reader, writer = await halves()
    await reader.router.kill()
    async with contextlib.AsyncExitStack() as exits:
        await reader.add_router(cluster, exits, writer.workers, worker_timeout_seconds=3 * TIMEOUT)
        await split_and_write(cluster, reader, writer)
        assert await is_a_miss(cluster)


@pytest.mark.parametrize("firewall", ["drops", "refuses"])
async def test_a_router_that_starts_in_one_half_does_not_serve_the_old_file(cluster, halves, firewall):
    reader, writer = await halves()
    for half in (reader, writer):
        half.cut() if firewall == "drops" else await half.refuse()
    await write(cluster, reader, writer)
    await reader.router.kill()
    addresses = reader.router.router.config.worker
    await cluster.add_router(prefill=[], decode=[], worker=addresses, worker_timeout_seconds=TIMEOUT)
    await cluster.joined(*reader.workers)
    await asyncio.sleep(0.5)
    assert await is_a_miss(cluster)


@pytest.mark.parametrize("firewall", ["drops", "refuses"])
@pytest.mark.parametrize("other_half", ["restarts", "is removed"])
async def test_an_old_file_does_not_outlive_every_router_and_the_other_half(cluster, halves, firewall, other_half):
    reader, writer = await halves()
    for half in (reader, writer):
        half.cut() if firewall == "drops" else await half.refuse()
    await write(cluster, reader, writer)
    for half in (reader, writer):
        await half.router.kill()
    workers = [*reader.workers, *(await restart(cluster, *writer.workers) if other_half == "restarts" else ())]
    await cluster.add_router(prefill=[], decode=[], worker=[each.address for each in workers])
    await cluster.joined(*workers)
    assert await is_a_miss(cluster)
    assert await said(cluster, b"bird") == await said(cluster, None)


@pytest.mark.parametrize("firewall", ["drops", "refuses"])
@pytest.mark.parametrize("other_half", ["restarts", "is removed"])
async def test_an_old_file_does_not_outlive_a_half_that_its_router_never_reached(cluster, halves, firewall, other_half):
    reader, writer = await halves()
    for half in (reader, writer):
        half.cut() if firewall == "drops" else await half.refuse()
    await reader.router.kill()
    addresses = reader.router.router.config.worker
    reader.router = await cluster.add_router(prefill=[], decode=[], worker=addresses, worker_timeout_seconds=60)
    await cluster.joined(*reader.workers)
    await said(cluster, b"cat")
    await write(cluster, reader, writer)
    await writer.router.kill()
    if other_half == "restarts":
        writer.workers = await restart(cluster, *writer.workers)
        for link in reader.links:
            link.mend() if firewall == "drops" else await link.__aenter__()
        await cluster.joined(*writer.workers)
    else:
        reader.router.router.reconfigure(cluster.changed(worker=[each.address for each in reader.workers]))
    assert await is_a_miss(cluster)


async def test_a_router_that_is_slow_to_reach_a_running_pair_makes_no_worker_forget(cluster, halves):
    near, far = await halves()
    expected = await said(cluster, None)
    async with Relay(far.workers[0].address) as prefill, Relay(far.workers[1].address) as decode:
        prefill.cut()
        decode.cut()
        addresses = [each.address for each in (*near.workers, prefill, decode)]
        await cluster.add_router(prefill=[], decode=[], worker=addresses)
        await cluster.joined(*near.workers)
        await asyncio.sleep(1)
        prefill.mend()
        decode.mend()
        await cluster.joined(*far.workers)
        await asyncio.sleep(1)
        cluster.router = near.router
        assert await said(cluster, None) == expected


async def test_a_pair_that_ended_and_starts_behind_a_firewall_with_a_new_router_is_a_half(cluster, halves):
    reader, writer = await halves()
    await writer.router.kill()
    await asyncio.sleep(1)
    await reader.refuse()
    writer.workers = await restart(cluster, *writer.workers)
    addresses = [*(each.address for each in writer.workers), *(f"127.0.0.1:{net.free_port()}" for _ in range(2))]
    writer.router = await cluster.add_router(prefill=[], decode=[], worker=addresses)
    await write(cluster, reader, writer)
    assert await is_a_miss(cluster)


async def test_a_decode_worker_that_may_answer_alone_is_a_half(cluster, halves):
    reader, writer = await halves(far=["decode"], decode_fallback=True)
    await split_and_write(cluster, reader, writer)
    assert await is_a_miss(cluster)


@pytest.mark.parametrize("other_half", ["returns", "restarts", "is removed"])
async def test_afterwards_the_old_file_is_forgotten_and_ids_work_again(cluster, halves, other_half):
    reader, writer = await halves()
    await split_and_write(cluster, reader, writer)
    partition = reader.router.router.pool.holders.partition
    await until(lambda: partition.is_split)
    if other_half == "is removed":
        reader.router.router.reconfigure(cluster.changed(worker=[each.address for each in reader.workers]))
    else:
        if other_half == "restarts":
            await writer.router.kill()
            writer.workers = await restart(cluster, *writer.workers)
        reader.mend()
        writer.mend()
        await cluster.joined(*writer.workers)
    await until(lambda: not partition.is_split and believes_all(reader.router))
    assert await is_a_miss(cluster)
    if other_half == "returns":  # While the other router ends its own doubt, it too makes the workers forget.
        other = writer.router.router.pool.holders.partition
        await until(lambda: not other.is_split and believes_all(writer.router) and believes_all(reader.router))
    assert await said(cluster, b"bird") == await said(cluster, None)


async def test_an_id_outlives_the_silence_of_one_role(cluster, halves):
    near, _ = await halves(far=["prefill", "prefill"])
    expected = await said(cluster, None)
    near.cut()
    await until(lambda: len(near.router.serving()) == 2)
    await asyncio.sleep(TIMEOUT)
    assert await said(cluster, None) == expected


async def test_a_router_that_starts_long_before_its_pair_keeps_the_first_ids(cluster):
    ports = {role: net.free_port() for role in ("prefill", "decode")}
    addresses = {role: [f"127.0.0.1:{port}"] for role, port in ports.items()}
    await cluster.add_router(**addresses, worker_timeout_seconds=TIMEOUT)
    await asyncio.sleep(TIMEOUT)
    await cluster.joined(*[await cluster.worker(role, port=port) for role, port in ports.items()])
    expected = await said(cluster, b"cat")
    await asyncio.sleep(1)
    assert await said(cluster, None) == expected


async def test_a_sidecar_whose_prefill_worker_has_ended_answers_a_request_with_an_id(cluster):
    prefill, _ = [await cluster.worker(role) for role in ("prefill", "decode")]
    sidecar = await cluster.add_router(sidecar=True, queue_timeout_seconds=10)
    await until(lambda: len(sidecar.serving()) == 2)
    await prefill.kill()
    await until(lambda: len(sidecar.serving()) == 1)
    await asyncio.sleep(1)
    assert await said(cluster, b"cat")


@pytest.mark.parametrize("link_is", ["mended", "left cut"])
async def test_a_sidecar_that_reaches_no_prefill_worker_does_not_give_an_id_a_file(cluster, link_is):
    """The other sidecars know nothing of its decode worker, so they would not notice the cut."""
    prefill, own, other = [await cluster.worker(role) for role in ("prefill", "decode", "decode")]
    reader = await cluster.add_router(sidecar=True, decode=[other.address])
    await until(lambda: len(reader.serving()) == 2)
    await said(cluster, b"cat", headers=on(prefill))
    async with Relay(prefill.address) as link:
        settings = {"worker_timeout_seconds": TIMEOUT, "queue_timeout_seconds": 60 if link_is == "mended" else 1}
        writer = await cluster.add_router(sidecar=True, prefill=[link.address], decode=[own.address], **settings)
        await until(lambda: len(writer.serving()) == 2)
        link.cut()
        await until(lambda: len(writer.serving()) == 1)
        assert await cluster.ask({"prompt": "No id"})
        if link_is == "left cut":
            error = await cluster.refusal(body(b"dog"))
            assert error["code"] == 503 and "too few workers to give a media id" in error["message"]
            return
        sending = asyncio.create_task(said(cluster, b"dog"))
        assert not (await asyncio.wait([sending], timeout=2))[0]
        link.mend()
        await sending
        cluster.router = reader
        assert await is_a_miss(cluster)
