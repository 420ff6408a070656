"""The access log, and the metrics by model."""

import asyncio
import contextlib

import grpc
import pytest

from pdserve.client import AsyncClient, Kind, ServeError, chat, pb
from pdserve.telemetry.logs import Formatter
from tests.support import http
from tests.support.cluster import text, until
from tests.support.records import recorded

GENERATE = "/pdserve.v1.InferenceService/Generate"
LIST_WORKERS = "/pdserve.v1.RouterService/ListWorkers"


@pytest.fixture
def lines():
    """Waits until there are that many, since a caller may have its answer before the line is written."""

    async def exactly(count):
        await until(lambda: len(records) >= count)
        found, records[:] = records[:], []
        assert len(found) == count
        return found

    with recorded("pdserve.access") as records:
        yield exactly


async def test_both_fronts_log_who_asked_for_what_and_how_it_ran(cluster, tmp_path, lines):
    (keys := tmp_path / "keys").write_text("SECRET1 name=billing\nSECRET2\n")
    await cluster.start(api_key_file=keys)
    body = http.streamed({"prompt": "PRIVATE", "max_tokens": 5})
    await cluster.ask(body, headers={"x-api-key": "SECRET1"}, params={"token": "SECRET3"})
    (by_http,) = await lines(1)
    async with AsyncClient(cluster.router.address, api_key="SECRET2") as client:
        await client.complete(text("PRIVATE", max_tokens=5))
    (by_grpc,) = await lines(1)

    assert (by_http.method, by_http.route, by_http.status, by_http.key) == ("POST", "/v1/completions", 200, "billing")
    assert (by_grpc.method, by_grpc.route, by_grpc.status, by_grpc.key[:4]) == ("gRPC", GENERATE, "OK", "key-")
    for line in (by_http, by_grpc):
        assert (line.outcome, line.model, line.peer, line.placement) == ("ok", "m", "127.0.0.1", "split")
        assert (line.prompt_tokens, line.completion_tokens, line.resumes) == (7, 5, 0)
        assert line.queue_seconds <= line.first_token_seconds <= line.seconds
        assert line.placement_reason and line.prefill_seconds > 0 and line.decode_seconds > 0
        assert not any(word in Formatter(as_json=True).format(line) for word in ("SECRET", "PRIVATE"))


STAGES = ("receive", "queue", "fetch", "process", "compute", "kv_load", "generate", "send")


@pytest.mark.parametrize("both_legs", [False, True])
@pytest.mark.parametrize(
    ("point", "stage"),
    [("url", "fetch"), ("media", "process"), ("prefill", "compute"), ("submit", "kv_load"), ("step", "generate")],
)
async def test_a_wait_shows_in_its_stage_and_the_stages_add_up(cluster, lines, both_legs, point, stage):
    async def slow_file(_, writer):
        await asyncio.sleep(0.4 * (point == "url"))
        writer.write(b"HTTP/1.0 200 OK\r\nContent-Length: 7\r\n\r\npicture")
        writer.close()

    await cluster.start(worker={"allowed_media_hosts": ["127.0.0.1"]}, sidecar=both_legs)
    if both_legs and stage in ("compute", "kv_load"):
        point, stage = "submit", "compute"
    for worker in (cluster.prefill, cluster.decode):
        worker.at(point, lambda: asyncio.sleep(0.4), skip=2 * (point == "step"))
    async with await asyncio.start_server(slow_file, "127.0.0.1", 0) as host:
        asked = chat("Hi", images=[f"http://127.0.0.1:{host.sockets[0].getsockname()[1]}/a"], max_tokens=9)
        summary = (await cluster.client.complete(asked)).summary
    (line,) = await lines(1)
    assert min(getattr(each, f"{stage}_seconds") for each in (line, summary.times)) >= 0.39
    assert sum(getattr(line, f"{each}_seconds") for each in STAGES) == pytest.approx(line.seconds, abs=0.02)
    addresses = ["" if both_legs else cluster.prefill.address, cluster.decode.address]
    assert [line.prefill_worker, line.decode_worker] == addresses
    assert [leg.address for leg in summary.legs] == [each for each in addresses if each]


async def test_a_resumed_request_has_one_line(pair, lines):
    pair.decode.at("step", ServeError(Kind.PREEMPTED, "no room"), skip=2)
    await pair.ask({"prompt": "x", "max_tokens": 9})
    (line,) = await lines(1)
    assert (line.status, line.resumes, line.resume_causes, line.completion_tokens) == (200, 1, "preempted", 9)


async def test_a_decode_worker_that_dies_during_prefill_is_lost_and_not_draining(cluster, lines):
    await cluster.start(decodes=2)
    release = asyncio.Event()
    reached, asking = cluster.prefill.at("prefill", release.wait), asyncio.create_task(cluster.ask({"prompt": "x"}))
    await until(reached.is_set)
    reserved = {member.address for member in cluster.router.router.pool.connections if member.worker.own.choices}
    (chosen,) = (each for each in cluster.decodes if each.address in reserved)
    await chosen.kill()
    await until(lambda: chosen.id not in cluster.router.serving())
    release.set()
    await asking
    (line,) = await lines(1)
    assert (line.outcome, line.resume_causes) == ("ok", "worker_lost")


@pytest.mark.parametrize("method", [GENERATE, LIST_WORKERS])
async def test_a_malformed_message_has_its_line(pair, lines, method):
    async with grpc.aio.insecure_channel(pair.router.address) as channel:
        with pytest.raises(grpc.RpcError):
            await channel.unary_unary(method)(b"\xff\xff", metadata=[("x-request-id", "mine")])
    (line,) = await lines(1)
    assert (line.route, line.status, line.peer, line.request_id) == (method, "INVALID_ARGUMENT", "127.0.0.1", "mine")


async def test_a_request_that_needs_no_worker_is_logged_with_its_id(pair, lines):
    for method, path in (("GET", "/none"), ("OPTIONS", "/v1/completions"), ("GET", "/version")):
        (await pair.session.request(method, pair.router.url + path, headers={"x-request-id": path})).release()
        assert (await lines(1))[0].request_id == path
    async with grpc.aio.insecure_channel(pair.router.address) as channel:
        await channel.unary_unary(LIST_WORKERS)(b"", metadata=[("x-request-id", "mine")])
    assert (await lines(1))[0].request_id == "mine"


async def test_a_warning_has_the_id_of_its_requests_line(pair, lines):
    with recorded("pdserve.fronts.http.unknown_names") as warnings:
        (await pair.session.get(pair.router.url + "/none")).release()
        (line,) = await lines(1)
    assert line.request_id and [warning.request_id for warning in warnings] == [line.request_id]


async def test_refusals_are_logged_and_callers_text_is_no_label(pair, lines):
    forged = 'x"\nforged' * 100
    await pair.refusal({"prompt": "x", "model": forged})
    (line,) = await lines(1)
    assert (line.status, line.outcome, line.model) == (404, "model_not_found", forged[:200])
    assert Formatter(as_json=False).format(line).isprintable()
    with pytest.raises(ServeError):
        await pair.client.complete(pb.GenerateRequest(text="x", model=forged))
    assert (await lines(1))[0].status == "NOT_FOUND"
    assert pair.router.metric("pdserve_model_requests_total", model="unknown", outcome="model_not_found") == 2
    assert pair.router.metric("pdserve_model_requests_total") == 2


async def test_a_caller_that_hangs_up_is_logged(pair, lines):
    for call, status in ((pair.ask({"prompt": "x"}), 499), (pair.client.complete(text()), "CANCELLED")):
        reached, asking = pair.decode.hang("step"), asyncio.create_task(call)
        await until(reached.is_set)
        asking.cancel()
        (line,) = await lines(1)
        assert (line.status, line.outcome) == (status, "cancelled")


@pytest.mark.parametrize(
    ("settings", "logged"),
    [
        ({}, [("/version", 200), ("/none", 404)]),
        ({"unlogged_routes": {"/version"}}, [("/none", 404)]),
        ({"access_log": False}, []),
    ],
)
async def test_probes_are_never_logged_and_other_routes_can_be_left_out(cluster, lines, settings, logged):
    await cluster.start(**settings)
    for path in ("/health", "/ready", "/metrics", "/ping", "/version", "/none"):
        (await cluster.session.get(cluster.router.url + path)).release()
    assert [(line.route, line.status) for line in await lines(len(logged))] == logged


async def test_each_model_has_its_own_series_even_once_its_workers_are_gone(cluster, lines):
    for model in ("a", "b"):
        for role in ("prefill", "decode"):
            await cluster.worker(role, model=model)
    router = await cluster.add_router(worker_wait_seconds=0)
    await cluster.joined(*cluster.prefills, *cluster.decodes)
    for asked, tokens in (({}, 2), ({"model": "b"}, 3), ({"model": "b"}, 4)):
        await cluster.ask(http.streamed({"prompt": "x", "max_tokens": tokens, **asked}))
    for workers in (cluster.prefills, cluster.decodes):
        await workers[1].kill()
    await until(lambda: len(router.serving()) == 2)
    assert (await cluster.refusal({"prompt": "x", "model": "b"}))["code"] == 503
    await lines(4)

    for model, requests, tokens in (("a", 1, 2), ("b", 2, 7)):
        assert router.metric("pdserve_model_requests_total", model=model, outcome="ok") == requests
        assert router.metric("pdserve_model_tokens_total", model=model, kind="completion") == tokens
        for name in ("request", "first_token", "queue"):
            assert router.metric(f"pdserve_model_{name}_seconds_count", model=model) == requests
    assert router.metric("pdserve_model_requests_total", model="b", outcome="unavailable") == 1


@pytest.mark.parametrize(
    "rest",
    [
        b"Authorization: Bearer SECRET\n\r\n\r\n",
        b"Authorization : Bearer SECRET\r\n\r\n",
        b"x-api-key: " + b"SECRET" * 2000 + b"\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\nSECRET\r\n",
    ],
    ids=["line end in a key", "space before the colon", "long header", "bad chunk"],
)
async def test_a_request_that_is_not_valid_http_is_logged_without_its_bytes(pair, rest):
    with recorded("aiohttp.server") as theirs, recorded("pdserve.telemetry.probes") as ours:
        reader, writer = await asyncio.open_connection("127.0.0.1", int(pair.router.url.rpartition(":")[2]))
        with contextlib.closing(writer):
            writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n" + rest)
            assert b" 400 " in await asyncio.wait_for(reader.readline(), 60)
    (record,) = theirs + ours
    assert record.levelname == "INFO" and "SECRET" not in Formatter(as_json=True).format(record)
