"""The limits on a key's line of the key file."""

import asyncio

import pytest

from pdserve.client import Kind, ServeError, pb
from pdserve.contract import errors
from pdserve.router import keys, quotas
from pdserve.transport import rpc
from pdserve_engine.errors import SetupError
from pdserve_proto.v1 import inference_pb2_grpc as stubs
from tests.support.cluster import until


@pytest.fixture
async def start(cluster, tmp_path, monkeypatch):
    """Time stands still for the limits, until a test moves `cluster.now`."""
    cluster.now, cluster.file = 1000, tmp_path / "keys"
    monkeypatch.setattr(quotas, "clock", type("Clock", (), {"now": staticmethod(lambda: cluster.now)}))

    async def start(lines, **settings):
        cluster.file.write_text(lines)
        await cluster.start(api_key_file=cluster.file, **settings)

    return start


async def ask(cluster, key, **fields):
    async with cluster.post({"prompt": "x" * 10, "max_tokens": 5, **fields}, headers={"x-api-key": key}) as response:
        return response.status, response.headers, await response.text()


async def test_requests_a_minute_count_over_a_name_and_say_when_to_come_back(cluster, start):
    await start("old name=a requests-per-minute=3\nnew requests-per-minute=3 name=a\nother\n")
    replies = [await ask(cluster, key, stream=key == "old") for key in ("old", "new", "old", "new", "other")]
    assert [status for status, *_ in replies] == [200, 200, 200, 429, 200]
    assert [headers.get("x-ratelimit-remaining-requests") for _, headers, _ in replies] == ["2", "1", "0", "0", None]
    _, headers, body = replies[3]
    assert [headers[name] for name in ("Retry-After", "x-ratelimit-limit-requests")] == ["20", "3"]
    assert headers["x-ratelimit-reset-requests"] == "60s" and "3 requests a minute" in body
    async with rpc.channel(cluster.router.address, None) as channel:
        call = stubs.InferenceServiceStub(channel).Generate(
            pb.GenerateRequest(text="x"), metadata=[("x-api-key", "old")]
        )
        with pytest.raises(Exception, match="RESOURCE_EXHAUSTED") as caught:
            await call.read()
    assert errors.from_rpc(caught.value).retry_after_seconds == 20
    cluster.now += 20
    assert [(await ask(cluster, "new"))[0] for _ in range(2)] == [200, 429]


async def test_tokens_count_as_the_workers_counted_them_and_show_by_tenant(cluster, start):
    await start("k name=a tokens-per-minute=40\n")
    assert (await ask(cluster, "k", model="none"))[0] == 404
    assert [(await ask(cluster, "k"))[0] for _ in range(4)] == [200, 200, 200, 429]
    _, headers, _ = await ask(cluster, "k")
    assert (headers["Retry-After"], headers["x-ratelimit-remaining-tokens"]) == ("9", "0")
    tokens = [
        cluster.router.metric("pdserve_tenant_tokens_total", tenant="a", kind=k) for k in ("prompt", "completion")
    ]
    assert tokens == [30, 15]
    assert cluster.router.metric("pdserve_tenant_requests_total", tenant="a", outcome="overloaded") == 2


async def test_a_burst_cannot_spend_the_same_tokens_many_times(cluster, start):
    await start("k tokens-per-minute=1000\n", step_ms=100)
    replies = await asyncio.gather(*(ask(cluster, "k", prompt="x" * 2000) for _ in range(20)))
    assert [status for status, *_ in replies].count(200) <= 2


async def test_open_requests_are_limited_and_the_limit_is_reloaded(cluster, start):
    await start("k open-requests=1\n")
    gate = asyncio.Event()
    reached = cluster.decode.at("step", gate.wait)
    first = asyncio.create_task(ask(cluster, "k"))
    await reached.wait()
    status, headers, body = await ask(cluster, "k")
    assert (status, headers["Retry-After"]) == (429, "1") and "1 open requests" in body
    cluster.file.write_text("k open-requests=2\n")
    await until(lambda: cluster.router.router.keys.check({"x-api-key": "k"}).terms.open_requests == 2)
    assert (await ask(cluster, "k"))[0] == 200
    gate.set()
    assert (await first)[0] == 200


@pytest.mark.parametrize(
    ("best", "asked", "given"), [(None, -5, 0), (None, 3, 3), (-2, -2, -2), (-2, 0, 0), (4, 0, 4), (4, 9, 9)]
)
def test_the_priority_against_other_keys(best, asked, given):
    assert quotas.priority(keys.Key("", "", keys.Terms(best_priority=best)), asked, has_rivals=True) == given


async def test_a_better_priority_than_the_key_may_have_is_refused(cluster, start):
    await start("k best-priority=-1\n")
    assert (await ask(cluster, "k", priority=-1))[0] == 200
    status, _, body = await ask(cluster, "k", priority=-2)
    assert status == 429 and "no priority below -1" in body
    with pytest.raises(ServeError) as caught:
        quotas.priority(keys.Key("", "", keys.Terms(best_priority=4)), 3, has_rivals=False)
    assert (caught.value.kind, caught.value.param) == (Kind.OVERLOADED, "priority")


@pytest.mark.parametrize(
    "terms", ["rpm=5", "open-requests=0", "open-requests=1k", "open-requests", "name=a name=b", "tokens-per-minute=-1"]
)
def test_a_limit_that_cannot_be_read_is_never_ignored(terms):
    with pytest.raises(SetupError, match=r"line 2 .* requests-per-minute=N"):
        keys.parse(f"one\ntwo {terms}\n", "keys")
