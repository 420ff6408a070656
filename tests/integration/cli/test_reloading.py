"""A router, as a process, whose file changes while it serves."""

import asyncio
import contextlib
import json
import signal

import pytest

from pdserve.client import AsyncClient, Client
from scripts.processes import Fleet
from tests.support.cluster import text, until


class Running:
    def __init__(self, fleet, folder, *flags, **settings):
        self.file = folder / "router.yaml"
        self.write(**settings)
        self.process = fleet.router([], [], f"--config={self.file}", *flags)

    def write(self, **settings):
        (draft := self.file.with_suffix(".new")).write_text(json.dumps(settings))
        draft.replace(self.file)

    async def status(self, condition):
        """Waits for a status of which the condition holds."""
        with Client(self.process.address) as client:
            async with asyncio.timeout(60):
                while not condition(status := await asyncio.to_thread(client.status)):
                    await asyncio.sleep(0.05)
        return status

    async def using(self, *workers):
        ids = {worker.id for worker in workers}
        await self.status(lambda s: [not m.left_out for m in s.members] == [True] * len(ids))
        await self.status(lambda s: {member.info.worker_id for member in s.members} == ids)


@pytest.fixture
def start(tmp_path):
    async def router(*flags, **settings):
        running = Running(fleet, tmp_path, *flags, **settings)
        await asyncio.to_thread(running.process.wait_ready)
        return running

    with Fleet(tmp_path) as fleet:
        yield router


@contextlib.asynccontextmanager
async def under_load(address):
    """Yields the legs of all answers so far. Any request that fails or differs fails the test."""
    legs, done = [], asyncio.Event()
    async with AsyncClient(address, max_retries=0) as client, asyncio.TaskGroup() as callers:

        async def call(request):
            expected = (await client.complete(request)).text
            while not done.is_set():
                answer = await client.complete(request)
                assert answer.text == expected
                legs.extend(answer.summary.legs)

        for number in range(12):
            callers.create_task(call(text(f"{number}", max_tokens=10 + 20 * number)))
        yield legs
        done.set()


def addresses(*workers):
    return [worker.address for worker in workers]


async def test_workers_are_added_drained_and_given_another_role_with_no_failed_request(cluster, start):
    roles = ("prefill", "decode") * 2
    prefill, decode, second_prefill, second_decode = [await cluster.worker(role, "--step-ms=5") for role in roles]
    router = await start(prefill=addresses(prefill), decode=addresses(decode))
    async with under_load(router.process.address) as legs:

        async def served_by(*workers):
            await router.using(*workers)
            since = len(legs)
            await until(lambda: {each.id for each in workers} <= {leg.worker_id for leg in legs[since:]})

        await served_by(prefill, decode)
        router.write(worker=addresses(prefill, decode, second_prefill, second_decode))
        await served_by(prefill, decode, second_prefill, second_decode)

        await second_prefill.drain()
        third_decode = await cluster.worker("decode", "--step-ms=5", port=second_prefill.config.port)
        await served_by(prefill, decode, second_decode, third_decode)

        since = len(legs)
        router.write(worker=addresses(prefill, third_decode))
        await served_by(prefill, third_decode)
        assert not any(leg.failure for leg in legs[since:])
        assert not (decode.state.requests or second_decode.state.requests)


async def test_a_bad_file_is_refused_whole_and_a_change_that_needs_a_restart_is_named(cluster, start):
    workers = [await cluster.worker(role, "--lora-modules=tuned=1") for role in ("prefill", "decode")]
    router = await start("--max-attempts=5", worker=addresses(*workers))
    for settings, cause in (({"max-queued": 1}, "name the workers"), ({"worker": ["x:1"], "nope": 1}, "--nope")):
        router.write(**settings)
        status = await router.status(lambda s, cause=cause: cause in s.config_problem)
        assert not status.unready and len(status.members) == 2

    router.write(worker=addresses(*workers), default_model="tuned", body_budget=9, api_key="SECRET")
    status = await router.status(lambda s: s.default_model == "tuned" and "restart" in s.config_problem)
    assert status.config_problem == "these changes need a restart: --body-budget, --api-key"
    assert "SECRET" not in router.process.child.log.read_text()
    router.write(worker=addresses(*workers), max_attempts=9)
    await router.status(lambda s: s.config_problem == "the command line overrides these changes: --max-attempts")
    router.write(worker=addresses(*workers))
    await router.status(lambda s: s.default_model == "m" and not s.config_problem)


async def test_sighup_reloads_and_ends_nothing(cluster, start):
    router = await start(worker=addresses(*[await cluster.worker(role) for role in ("prefill", "decode")]))
    router.process.signal(signal.SIGHUP, "worker")
    await until(lambda: "reloaded the settings" in router.process.child.log.read_text())
    assert not (await router.status(bool)).unready
