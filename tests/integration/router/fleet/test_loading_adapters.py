"""Adapters that are loaded, replaced and unloaded while a fleet serves. A scripted adapter is a file of text."""

import asyncio

import pytest

from pdserve.client import pb
from pdserve.router.fleet import adapters as routers_adapters
from pdserve.worker import adapters as workers_adapters
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_proto.v1 import worker_pb2 as wb
from tests.support.cluster import until

ASKED = pb.GenerateRequest(model="a", text="x" * 100, sampling={"max_tokens": 20})


class Admin:
    def __init__(self, cluster, folder):
        self.cluster, self.file, self.keys = cluster, folder / "weights", folder / "keys"
        self.keys.write_text("admin\n")

    async def post(self, action, key="admin", **body):
        url = f"{self.cluster.router.url}/v1/{action}_lora_adapter"
        async with self.cluster.session.post(url, json={"lora_name": "a", **body}, headers={"x-api-key": key}) as reply:
            return reply.status, await reply.text()

    async def load(self, weights):
        """Always from one path, as a training loop does."""
        self.file.write_text(weights)
        assert await self.post("load", lora_path=str(self.file), load_inplace=True) == (
            200,
            "Success: LoRA adapter 'a' added successfully.",
        )

    async def answer(self):
        return (await self.cluster.client.complete(ASKED)).text


@pytest.fixture
def admin(cluster, tmp_path):
    return Admin(cluster, tmp_path)


def held(worker):
    return {each.weights for each in worker.state.adapters.state().held}


async def test_under_load_every_answer_has_the_weights_of_its_start_and_none_fails(cluster, admin):
    await cluster.start(1, 2, step_ms=2, admin_key_file=admin.keys)
    expected, answers, done = {}, [], asyncio.Event()
    for weights in "012345":
        await admin.load(weights)
        first, second = [await cluster.client.complete(ASKED) for _ in range(2)]
        assert first.summary.usage.cached_tokens == 0 < second.summary.usage.cached_tokens
        expected[first.text] = weights
    await admin.load("0")

    async def call():
        while not done.is_set():
            answers.append(expected[await admin.answer()])

    async with asyncio.TaskGroup() as callers:
        for _ in range(12):
            callers.create_task(call())
        for weights in "12345":
            await admin.load(weights)
            assert expected[await admin.answer()] == weights
            await until(lambda weights=weights: weights in answers)
        done.set()
    assert len(expected) == 6
    await cluster.settled()


@pytest.mark.parametrize("change", ["replace", "unload"])
async def test_a_stream_resumes_on_its_old_weights_which_are_dropped_once_it_has_ended(
    cluster, admin, monkeypatch, change
):
    for module in (routers_adapters, workers_adapters):
        monkeypatch.setattr(module, "KEPT_SECONDS", 1.2)
    await cluster.start(1, 2, admin_key_file=admin.keys)
    await admin.load("old")
    old = await admin.answer()
    for worker in cluster.decodes:
        worker.hang("step", skip=5)
    events = cluster.client.generate(ASKED)
    streamed = [await anext(events)]
    await until(lambda: any(worker.state.requests for worker in cluster.decodes))
    dying = cluster.busy_decode()
    (other,) = set(cluster.decodes) - {dying}
    other.engine.hook = None
    if change == "replace":
        await admin.load("new")
        assert (await cluster.client.complete(ASKED)).text != old
    else:
        assert (await admin.post("unload"))[0] == 200
        assert (await cluster.refusal({"prompt": "x", "model": "a"}))["code"] == 404
    await asyncio.sleep(2.5)
    await dying.kill()
    streamed += [event async for event in events]
    assert "".join(event.delta.text for event in streamed) == old
    await until(lambda: "old" not in held(other) | held(cluster.prefill))


async def test_workers_and_routers_that_restart_or_join_get_the_changes_over_their_flags(cluster, admin):
    flags = ["--lora-modules", "a=flag", "b=flag"]
    await cluster.start(engine=flags, admin_key_file=admin.keys)
    await admin.load("loaded")
    assert (await admin.post("unload", lora_name="b"))[0] == 200
    expected = await admin.answer()
    for old in (cluster.prefill, cluster.decode):
        await cluster.router.kill()
        await old.kill()
        (cluster.prefills if old in cluster.prefills else cluster.decodes).remove(old)
        new = await cluster.worker(old.config.engine.role, *flags)
        await cluster.add_router()
        assert await admin.answer() == expected
        assert (await cluster.refusal({"prompt": "x", "model": "b"}))["code"] == 404
        await until(lambda new=new: new.state.adapters.current == {"a": "loaded"})


async def test_a_worker_that_finds_other_files_later_does_not_serve_the_adapter_and_says_why(cluster, admin):
    await cluster.start(admin_key_file=admin.keys)
    await admin.load("first")
    expected = await admin.answer()
    admin.file.write_text("second")
    late = await cluster.worker("decode")
    cluster.router.router.reconfigure(cluster.changed(worker=[late.address]))
    await until(lambda: any(each.failing_adapters for each in cluster.router.router.pool.workers()))
    (member,) = (each for each in (await cluster.router.status()).members if each.address == late.address)
    assert "no longer holds the weights" in member.failing_adapters["a"]
    assert set(await asyncio.gather(*(admin.answer() for _ in range(8)))) == {expected}
    await admin.load("third")
    await until(lambda: not any(each.failing_adapters for each in cluster.router.router.pool.workers()))


async def test_a_load_that_one_worker_cannot_do_changes_nothing(cluster, admin):
    await cluster.start(admin_key_file=admin.keys)
    await admin.load("good")
    expected = await admin.answer()
    admin.file.write_text("bad")
    cluster.decode.at("adapter", invalid("its rank is too high"))
    status, message = await admin.post("load", lora_path=str(admin.file), load_inplace=True)
    assert status == 400 and f"{cluster.decode.address}: its rank is too high" in message
    assert await admin.answer() == expected


async def test_an_adapter_goes_to_the_workers_of_its_base_model(cluster, admin):
    others = [await cluster.worker(role, model="other") for role in ("prefill", "decode")]
    await cluster.start(admin_key_file=admin.keys, default_model="m")
    admin.file.write_text("1")
    assert (await admin.post("load", lora_path=str(admin.file), base_model_name="other"))[0] == 200
    assert [leg.worker_id for leg in (await cluster.client.complete(ASKED)).summary.legs] == [w.id for w in others]
    assert not held(cluster.prefills[1])

    moving = {"lora_path": str(admin.file), "base_model_name": "m", "load_inplace": True}
    assert "unload it first" in (await admin.post("load", **moving))[1]
    assert [(await admin.post("unload"))[0], (await admin.post("load", **moving))[0]] == [200, 200]
    answers = await asyncio.gather(*(cluster.client.complete(ASKED) for _ in range(12)))
    assert not {leg.worker_id for each in answers for leg in each.summary.legs} & {worker.id for worker in others}


async def test_a_change_through_a_router_that_has_not_heard_of_the_last_one_still_holds(cluster, admin):
    await cluster.start(admin_key_file=admin.keys)
    await admin.load("first")
    admin.file.write_text("second")
    unheard = wb.AdapterRecord(name="a", path=str(admin.file), weights="second", model="m", version=2)
    for worker in (cluster.prefill, cluster.decode):
        worker.state.adapters._on_change = lambda: None
        await worker.state.adapters.set(unheard)
    assert (await admin.post("unload"))[0] == 200
    assert not (cluster.prefill.state.adapters.current or cluster.decode.state.adapters.current)


async def test_mistakes_are_named(cluster, admin):
    await cluster.start(engine=["--lora-modules=taken=1"], admin_key_file=admin.keys)
    path = str(admin.keys)
    for action, body, status, cause in (
        ("load", {"lora_path": path, "key": "other"}, 401, "key"),
        ("unload", {"key": "other"}, 401, "key"),
        ("load", {}, 400, "lora_path"),
        ("load", {"lora_path": path, "rank": 8}, 400, "rank"),
        ("load", {"lora_path": path, "lora_name": "a\n"}, 400, "lora_name"),
        ("load", {"lora_path": "/nowhere"}, 400, "/nowhere"),
        ("load", {"lora_path": path, "lora_name": "m"}, 400, "a name of its own"),
        ("load", {"lora_path": path, "lora_name": "taken"}, 400, "load_inplace"),
        ("load", {"lora_path": path, "base_model_name": "none"}, 404, "none"),
        ("unload", {}, 404, "does not exist"),
    ):
        found = await admin.post(action, **body)
        assert found[0] == status and cause in found[1], (body, found)
    with pytest.raises(ServeError) as refused:
        await admin.answer()
    assert refused.value.kind is Kind.MODEL_NOT_FOUND


async def test_each_change_is_logged(cluster, admin, caplog):
    caplog.set_level("INFO", routers_adapters.logger.name)
    await cluster.start(admin_key_file=admin.keys)
    await admin.load("one")
    await admin.post("unload")
    changes = [(each.msg, each.adapter, each.weights) for each in caplog.records if "adapter was" in each.msg]
    assert changes == [("an adapter was loaded", "a", "one"), ("an adapter was unloaded", "a", "")]
