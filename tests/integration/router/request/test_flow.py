"""A request's way through the router and the workers."""

import asyncio
import logging

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from pdserve.client import Client, Kind, ServeError, chat, pb
from pdserve.transport.net import free_port
from pdserve_proto.v1 import worker_pb2 as wb
from tests.support.cluster import text, until


async def test_events_are_the_prompt_then_deltas_then_a_summary(pair):
    events = [event async for event in pair.client.generate(text("say: hi", n=2))]
    kinds = [event.WhichOneof("event") for event in events]
    assert (kinds[0], set(kinds[1:-1]), kinds[-1]) == ("prompt", {"delta"}, "summary")
    last = [event.delta for event in events if event.delta.finish_reason]
    assert [(delta.usage.prompt_tokens, delta.usage.completion_tokens) for delta in last] == [(7, 3), (7, 3)]
    summary = events[-1].summary
    assert (summary.usage.prompt_tokens, summary.usage.completion_tokens) == (7, 6)
    assert [leg.worker_id for leg in summary.legs] == [pair.prefill.id, pair.decode.id]


async def test_the_caller_has_prefills_token_before_decode_has_the_request(pair):
    gate = asyncio.Event()
    pair.decode.at("submit", gate.wait)
    events = pair.client.generate(text("say: hi"))
    await anext(events)
    assert (await anext(events)).delta.text == "h"
    gate.set()
    assert "".join([event.delta.text async for event in events]) == "i"


async def test_decode_gets_the_identity_and_no_media_bytes(pair, monkeypatch):
    sent, worker = [], next(iter(pair.router.router.pool.groups.values())).decode[0]
    real = worker.decode
    monkeypatch.setattr(worker, "decode", lambda request, *rest: sent.append(request) or real(request, *rest))
    a, b = [await pair.client.complete(chat("Hi", images=[b"PIXELS" + end], n=2)) for end in (b"a", b"b")]
    assert a.text != b.text
    assert [leg.media_processed for leg in a.summary.legs] == [1, 0]
    assert sent[0].continuation.media_identity and b"PIXELS" not in sent[0].SerializeToString()


@pytest.mark.parametrize(("role", "method", "verb"), [("prefill", "identify", "built"), ("decode", "restore", "used")])
async def test_an_identity_that_fails_costs_one_warning(pair, monkeypatch, caplog, role, method, verb):
    request = chat("Hi", images=[b"picture"])
    request.request_id = "r-1"
    expected = await pair.client.complete(request)
    worker = getattr(pair, role)
    monkeypatch.setattr(worker.engine.renderer, method, lambda *_: {}["boom"])
    answer = await pair.client.complete(request)
    assert answer.choices[0].token_ids == expected.choices[0].token_ids
    assert answer.summary.legs[-1].media_processed == 1
    (warning,) = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert f"'r-1' could not be {verb} (KeyError); decode will reprocess the media" in warning.getMessage()
    assert warning.exc_info[0] is KeyError
    assert worker.metric("pdserve_identities_total", outcome="dropped") == 1


async def test_the_identity_builder_does_not_swallow_cancellation(pair, monkeypatch):
    def cancelled(_):
        raise asyncio.CancelledError

    monkeypatch.setattr(pair.prefill.engine.renderer, "identify", cancelled)
    prefill, _ = await pair.direct()
    with pytest.raises(grpc.RpcError):
        await prefill.Prefill(pair.prefill_request(chat("Hi", images=[b"picture"])), timeout=0.5)
    assert pair.prefill.engine.cache.outcomes["free"] == 1
    assert not pair.prefill.metric("pdserve_identities_total", outcome="dropped")


async def test_one_message_carries_a_whole_engine_step(cluster):
    await cluster.start(step_ms=20)
    _, decode = await cluster.direct()
    starts = [wb.DecodeManyRequest(call_id=n, start={"request": text(max_tokens=20)}) for n in range(16)]
    steps = [[e.call_id for e in step.events if e.HasField("delta")] async for step in decode.DecodeMany(iter(starts))]
    assert sum(map(len, steps)) == 16 * 20
    assert max(len(set(step)) for step in steps) == 16


async def test_a_deadline_reaches_the_engine(pair):
    pair.decode.hang("step", skip=3)
    with pytest.raises(ServeError) as caught:
        await pair.client.complete(text(), timeout=0.3)
    assert caught.value.kind is Kind.DEADLINE_EXCEEDED
    await until(lambda: pair.router.metric("pdserve_requests_total"))
    assert pair.router.metric("pdserve_requests_total", outcome="deadline_exceeded") == 1


async def test_malformed_protobuf_is_the_callers_mistake_on_every_kind_of_call(pair):
    garbage = b"\xff\xff\xff"
    calls = [
        (pair.router, lambda channel: channel.unary_stream("/pdserve.v1.InferenceService/Generate")(garbage).read()),
        (pair.prefill, lambda channel: channel.unary_unary("/pdserve.v1.PrefillService/Prefill")(garbage)),
        (pair.decode, lambda c: c.stream_stream("/pdserve.v1.DecodeService/DecodeMany")(iter([garbage])).read()),
    ]
    for node, call in calls:
        async with grpc.aio.insecure_channel(node.address) as channel:
            with pytest.raises(grpc.RpcError, match="not a valid protobuf") as caught:
                await call(channel)
        assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("where", ["worker", "router"])
async def test_a_connection_error_of_ours_is_logged_and_is_no_hang_up(pair, monkeypatch, caplog, where):
    async def fail(*_):
        raise ConnectionResetError

    if where == "worker":
        pair.prefill.at("render", fail, times=8)
    else:
        monkeypatch.setattr(pair.router.router.pool.connections[0].worker, "prefill", fail)
    assert (await pair.refusal({"prompt": "x"}))["code"] == 500
    with pytest.raises(ServeError, match="internal error"):
        await pair.client.complete(text())
    assert [record.exc_info[0] for record in caplog.records if record.exc_info] == [ConnectionResetError] * (
        8 if where == "worker" else 2
    )
    assert pair.router.metric("pdserve_requests_total", outcome="internal") == 2


async def test_a_test_cannot_read_a_metric_that_does_not_exist(pair):
    await pair.client.complete(text())
    assert pair.router.metric("pdserve_resumes_total", cause="preempted") == 0
    for name, labels in (("pdserve_request_total", {}), ("pdserve_requests_total", {"result": "ok"})):
        with pytest.raises(LookupError):
            pair.router.metric(name, **labels)


async def test_the_router_waits_for_workers_that_start_later(cluster):
    port = free_port()
    await cluster.start(prefills=0, prefill=[f"127.0.0.1:{port}"], warm_up=True)
    async with cluster.session.get(cluster.router.url + "/ready") as response:
        assert (response.status, await response.text()) == (503, "no prefill worker that pairs with a decode worker\n")
    waiting = asyncio.create_task(cluster.client.complete(text("say: hi")))
    await until(lambda: cluster.router.router.open_requests)
    await cluster.worker("prefill", port=port)
    assert (await waiting).text == "hi"
    await until(lambda: not cluster.router.router.unready())
    assert cluster.prefill.engine.cache.outcomes["read"] == 2, "the request, and the pair's warm-up"


async def test_a_reflection_client_lists_the_services_and_calls_generate(pair):
    def call():
        with grpc.insecure_channel(pair.router.address) as channel:
            database = ProtoReflectionDescriptorDatabase(channel)
            method = (
                descriptor_pool.DescriptorPool(database).FindServiceByName("pdserve.v1.InferenceService").methods[0]
            )
            request, response = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
            generate = channel.unary_stream(
                f"/pdserve.v1.InferenceService/{method.name}", request.SerializeToString, response.FromString
            )
            return database.get_services(), "".join(event.delta.text for event in generate(request(text="say: hi")))

    services, answer = await asyncio.to_thread(call)
    assert {"pdserve.v1.InferenceService", "grpc.health.v1.Health"} <= set(services)
    assert answer == "hi"


async def test_every_process_serves_grpc_health(pair):
    for node in (pair.prefill, pair.decode, pair.router):
        async with grpc.aio.insecure_channel(node.address) as channel, asyncio.timeout(10):
            async for response in health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest()):
                if response.status == response.SERVING:
                    break
            else:
                pytest.fail(f"{node.address} never served")


async def test_the_blocking_client_cancels_when_its_stream_is_closed(pair):
    pair.decode.hang("step", skip=5)

    def use():
        with Client(pair.router.address) as client:
            assert client.complete(text("say: hi")).choices[0].finish_reason == pb.FINISH_REASON_STOP
            events = client.generate(text())
            next(events)
            events.close()
            with pytest.raises(ServeError, match="does not exist") as caught:
                client.complete(pb.GenerateRequest(text="x", model="other"))
            return caught.value

    error = await asyncio.to_thread(use)
    assert (error.kind, error.param) == (Kind.MODEL_NOT_FOUND, "model")


async def test_metrics_count_requests_and_tokens(pair):
    await pair.client.complete(text("say: hi"))
    async with pair.session.get(pair.router.url + "/metrics") as response:
        exposed = await response.text()
    assert 'pdserve_requests_total{outcome="ok"} 1.0' in exposed
    assert 'pdserve_tokens_total{kind="completion"} 3.0' in exposed
    assert pair.router.metric("pdserve_between_tokens_seconds_count") in (1, 2)  # Decode may join its two tokens.
    assert pair.decode.metric("pdserve_handoffs_total", outcome="consumed") == 1
