"""With API keys, nothing that a tenant sees depends on what another has sent."""

import pytest

from pdserve.cli.up import flag_sharing
from pdserve.client import AsyncClient, chat
from pdserve.router.keys import Terms
from pdserve.transport import file_watch
from tests.support.cluster import text, until
from tests.support.ids import body, forget, said

KEYS = {"api_keys": ["one", "two", "next"], "key_terms": dict.fromkeys(["one", "next"], Terms("first"))}


async def summary(cluster, key, request):
    async with AsyncClient(cluster.router.address, api_key=key) as client:
        return (await client.complete(request)).summary


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("placed", [{}, {"prefills": 0, "decode_fallback": True}], ids=["split", "on decode"])
async def test_caches_are_a_tenants_own_unless_they_are_shared(cluster, shared, placed):
    await cluster.start(**KEYS, share_caches=shared, **placed)
    for request in (text("word " * 40), chat("word " * 40, images=[b"cat"])):
        seen = [await summary(cluster, key, request) for key in ("one", "two", "next")]
        assert [each.usage.cached_tokens > 0 for each in seen] == [False, shared, True]
    assert [each.legs[0].media_processed for each in seen] == [1, not shared, 0]


async def test_tokenizing_fills_only_the_tenants_own_media_memory(cluster):
    await cluster.start(**KEYS)
    request = chat("Hi", images=[b"cat"])
    async with AsyncClient(cluster.router.address, api_key="one") as client:
        await client.tokenize(request)
    assert [(await summary(cluster, key, request)).legs[0].media_processed for key in ("two", "one")] == [1, 0]


@pytest.mark.parametrize("shared", [False, True])
async def test_a_prompt_follows_its_own_tenants_cache_and_no_others(cluster, shared):
    await cluster.start(prefills=2, **KEYS, share_caches=shared)
    request = text("word " * 400)
    first, own, other = [(await summary(cluster, key, request)).legs[0].worker_id for key in ("one", "next", "two")]
    assert own == first and (other == first) == shared


@pytest.mark.parametrize("shared", [False, True])
async def test_ids_are_never_shared_nor_revived_by_another_tenant(cluster, shared):
    await cluster.start(**KEYS, share_caches=shared)
    one, two = {"x-api-key": "one"}, {"x-api-key": "two"}
    await said(cluster, b"cat", headers=one)
    assert (await cluster.refusal(body(None), headers=two))["media_ids"] == ["a"]
    forget(cluster.prefill)
    await said(cluster, b"cat", headers=two)
    assert (await cluster.refusal(body(None), headers=one))["media_ids"] == ["a"]


async def test_a_rotation_keeps_a_tenants_ids(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(file_watch, "POLL_SECONDS", 0.02)
    (keys := tmp_path / "keys").write_text("old name=team\n")
    await cluster.start(api_key_file=keys)
    expected, before = (
        await said(cluster, b"cat", headers={"x-api-key": "old"}),
        cluster.router.router.keys._watched.value,
    )
    keys.write_text("new name=team\nteam\n")
    await until(lambda: len(cluster.router.router.keys._watched.value) > len(before))
    assert await said(cluster, None, headers={"x-api-key": "new"}) == expected
    assert (await cluster.refusal(body(None), headers={"x-api-key": "team"}))["media_ids"] == ["a"]


async def test_without_keys_the_engine_gets_the_callers_own_salt(pair):
    salts = []

    async def note(point, job):
        if point == "prefill":
            salts.append(job.prompt.plan.cache_salt)

    pair.prefill.engine.hook = note
    for fields in ({}, {"cache_salt": "mine"}):
        await pair.ask({"prompt": "Hi", **fields})
    assert salts == [None, "mine"]


def test_up_hands_the_flag_to_its_router():
    shares = flag_sharing.share_out(["--share-caches"])
    assert flag_sharing.router_arguments(shares).share_caches and not shares.workers
