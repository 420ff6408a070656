"""Room on a decode worker with several ranks or several kinds of layer, and the default limits on requests."""

import asyncio

import pytest
from msgspec.structs import replace

from pdserve.contract.speeds import Speeds
from pdserve.router import router
from pdserve.tools.plan.engine import Machine
from pdserve.tools.plan.simulate import FleetLayout, serve
from pdserve.tools.plan.workload import PlannedRequest, Workload
from pdserve_engine.footprint import Footprint, KvGroup
from pdserve_engine.scripted.engine import ScriptedEngine
from pdserve_engine.types import EngineLoad
from pdserve_proto.v1 import worker_pb2 as wb
from tests.support.cluster import text, until

WINDOWED = Footprint([KvGroup(16), *[KvGroup(16, window=64)] * 5], block_bytes=100)


@pytest.fixture
def start(cluster, monkeypatch):
    """Starts a pair whose decode engine has these facts, and whose ranks report the blocks in `used`."""

    async def start(used, **facts):
        await cluster.worker("prefill")
        plain = ScriptedEngine.start

        async def changed(config):
            engine = await plain(config)
            engine.facts = replace(engine.facts, ranks=len(used), **facts)
            engine.load = lambda: EngineLoad(
                blocks_used=sum(used), ranks=[EngineLoad(blocks_used=each) for each in used]
            )
            return engine

        monkeypatch.setattr(ScriptedEngine, "start", changed)
        await cluster.worker("decode")
        await cluster.start(0, 0)

    return start


def hold_answers(cluster):
    """Returns the rank of each job that decode is given, and the event that lets the jobs go on."""
    ranks, gate = [], asyncio.Event()

    async def hook(point, job):
        if point == "submit":
            ranks.append(job.rank)
            await gate.wait()

    cluster.decode.engine.hook = hook
    return ranks, gate


async def test_one_conversation_fills_every_ranks_sequences_and_no_more(cluster, start):
    await start([0] * 4, sequences=8)
    ranks, gate = hold_answers(cluster)
    asking = asyncio.gather(*(cluster.client.complete(text(n=n)) for n in (3, 1, 3, 1)))
    await until(lambda: len(ranks) == 8)
    assert sorted(ranks) == [0, 0, 1, 1, 2, 2, 3, 3]
    late = asyncio.create_task(cluster.client.complete(text()))
    await until(lambda: cluster.decode.state.room.report().waiting)
    gate.set()
    await asyncio.gather(asking, late)


async def test_with_room_everywhere_a_conversation_keeps_its_rank(cluster, start):
    await start([0] * 4)
    ranks, gate = hold_answers(cluster)
    gate.set()
    for number in [*range(12)] * 2:
        await cluster.client.complete(text(str(number)))
    assert ranks[:12] == ranks[12:] and len(set(ranks)) > 1


async def test_a_prompt_waits_before_its_prefill_until_one_rank_has_all_of_its_blocks(cluster, start):
    await start(used := [60] * 4, blocks=400)
    ranks, gate = hold_answers(cluster)
    short = asyncio.create_task(cluster.client.complete(text()))
    await until(lambda: ranks)
    long = asyncio.create_task(cluster.client.complete(text("x" * 1000)))
    await until(lambda: cluster.decode.state.room.report().waiting)
    assert cluster.prefill.engine.cache.outcomes["hold"] == 1
    used[2] = 0
    await until(lambda: len(ranks) == 2)
    assert ranks[1] == 2
    gate.set()
    await asyncio.gather(short, long)


async def test_windows_are_charged_once_and_blocks_still_count_tokens_in_every_layer(cluster, start):
    await start([0], blocks=600, footprint=WINDOWED)
    room, (_, decode) = cluster.decode.state.room, await cluster.direct()
    assert (room.report().free.blocks, room.report().free.pool_blocks) == (100, 600)
    calls = [decode.Reserve(wb.ReserveRequest(reservation_id=name, tokens=1600)) for name in "abcd"]
    await asyncio.gather(*(call.read() for call in calls))
    report = room.report()
    assert report.free.pool_blocks == 600 - 4 * (101 + 5 * 5)
    assert report.capacity.load_bytes - report.free.load_bytes == 4 * (100 + 5 * 4) * 100
    view = cluster.router.router.pool.connections[1].worker.room
    assert view.size_of(wb.ReserveRequest(choices=4, tokens=1600)) == room.promised


async def test_a_worker_takes_all_that_its_engine_runs_unless_it_is_given_a_limit(cluster):
    workers = [await cluster.worker("decode", "--max-num-seqs=8192", max_requests=limit) for limit in (None, 100)]
    assert [(each.state.info.max_sequences, each.state.info.max_requests) for each in workers] == [
        (8192, 8192),
        (100, 100),
    ]


async def test_a_router_takes_all_that_its_workers_run(cluster, monkeypatch):
    monkeypatch.setattr(router, "LEAST_MAX_REQUESTS", 2)
    await cluster.start(engine=["--max-num-seqs=6"], max_queued=1)
    ranks, gate = hold_answers(cluster)
    asking = asyncio.gather(*(cluster.client.complete(text()) for _ in range(6)))
    await until(lambda: len(ranks) == 6 or asking.done())
    gate.set()
    await asking


def test_the_plan_runs_as_many_long_prompts_at_once_as_their_windows_allow():
    machine = Machine(Speeds(prompt_token_seconds=0, step_seconds=0.01), kv_tokens=4000, footprint=WINDOWED)
    workload = Workload.at_rate([PlannedRequest.unique(number, 3000, 100, 0) for number in range(6)], 1000)
    answers = serve(workload, FleetLayout(1, 1, "split"), machine, gap=1)
    assert max(answer.first_at for answer in answers) < min(answer.last_at for answer in answers)
