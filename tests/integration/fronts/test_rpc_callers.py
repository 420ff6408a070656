"""What RPC callers get beside answers: standard error details, metadata, and their trace carried on."""

import asyncio

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2
from opentelemetry import trace

from pdserve.client import AsyncClient, Client, Kind, ServeError
from pdserve.contract import errors
from pdserve.router.keys import NOBODY
from pdserve.transport import rpc
from pdserve_engine.errors import invalid
from pdserve_proto.v1 import inference_pb2_grpc
from tests.support.cluster import text, until


async def failure(cluster, request):
    """The call's error, and the details of its `google.rpc.Status` by type."""
    async with grpc.aio.insecure_channel(cluster.router.address, rpc.channel_options(None)) as channel:
        with pytest.raises(grpc.RpcError) as caught:
            async for _ in inference_pb2_grpc.InferenceServiceStub(channel).Generate(request):
                pass
    error = caught.value
    status = status_pb2.Status.FromString(error.trailing_metadata()["grpc-status-details-bin"])
    # Standard clients refuse details that disagree with the call.
    assert (status.code, status.message) == (error.code().value[0], error.details())
    names = [each.TypeName().removeprefix("google.rpc.") for each in status.details]
    details = zip(names, status.details, strict=True)
    return error, {name: getattr(error_details_pb2, name).FromString(each.value) for name, each in details}


async def test_a_mistake_names_its_field_in_both_trailers(pair):
    error, details = await failure(pair, text(n=1000))
    assert (details["ErrorInfo"].reason, details["ErrorInfo"].domain) == ("INVALID_REQUEST", "pdserve")
    assert details["BadRequest"].field_violations[0].field == errors.from_rpc(error).param != ""
    assert "RetryInfo" not in details


async def test_overload_says_when_to_retry(cluster):
    await cluster.start(max_requests=1)
    reached, first = cluster.decode.hang("step"), asyncio.create_task(cluster.client.complete(text()))
    await reached.wait()
    error, details = await failure(cluster, text())
    first.cancel()
    assert error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED and details["RetryInfo"].retry_delay.seconds >= 1


@pytest.mark.parametrize("front", ["grpc", "http"])
async def test_a_request_that_kills_workers_is_not_to_be_retried(cluster, front):
    await cluster.start(decodes=3)
    for worker in cluster.decodes:
        worker.at("submit", lambda worker=worker: setattr(worker.engine, "state", "dead") or asyncio.Event().wait())
    if front == "grpc":
        error, details = await failure(cluster, text())
        assert "RetryInfo" not in details and not errors.from_rpc(error).retryable
        assert error.trailing_metadata()["grpc-retry-pushback-ms"] == "-1"
    else:
        async with cluster.post({"prompt": "Hello"}) as response:
            assert (response.status, response.headers["x-should-retry"]) == (503, "false")
            assert "Retry-After" not in response.headers


async def test_the_largest_error_still_fits_the_trailers(pair, monkeypatch):
    def refuse(_):
        raise ServeError(Kind.MEDIA_UNKNOWN, "é" * 5000, "é" * 5000, media_ids=[f"{n:0100}" for n in range(100)])

    monkeypatch.setattr("pdserve.contract.validation.check", refuse)
    error, details = await failure(pair, text())
    assert errors.from_rpc(error).message == "é" * 600 and details["ErrorInfo"].reason == "MEDIA_UNKNOWN"


async def test_both_clients_send_their_metadata_and_the_current_trace(pair, monkeypatch):
    seen = []
    monkeypatch.setattr(pair.router.router.keys, "check", lambda headers: seen.append(headers) or NOBODY)
    settings = {"api_key": "k", "metadata": {"X-Team": "a", "x-request-id": "the client's"}}
    own = {"metadata": [("x-request-id", "the call's"), ("blob-bin", b"\xff")]}
    span = trace.NonRecordingSpan(trace.SpanContext(0xABC, 0xDEF, False, trace.TraceFlags(1)))
    with trace.use_span(span), Client(pair.router.address, **settings) as blocking:
        await asyncio.to_thread(blocking.complete, text(), **own)
        await asyncio.to_thread(blocking.status, **own)
        async with AsyncClient(pair.router.address, **settings) as client:
            await client.complete(text(), **own)
            await client.tokenize("x", **own)
    wanted = {"x-team": "a", "authorization": "Bearer k", "traceparent": f"00-{0xABC:032x}-{0xDEF:016x}-01"}
    assert [headers.items() >= (wanted | dict(own["metadata"])).items() for headers in seen] == [True] * 4
    await pair.client.complete(text())
    assert "traceparent" not in seen[-1]


@pytest.mark.parametrize("metadata", [{"a b": "c"}, {"a": "é"}, {"a": b"b"}, {"a-bin": "b"}])
def test_metadata_that_grpc_cannot_carry_is_named(metadata):
    with pytest.raises(ValueError, match="gRPC cannot carry"):
        Client(metadata=metadata)


async def test_every_token_before_a_failure_reaches_the_caller_ahead_of_it(cluster):
    await cluster.start(step_ms=2)
    for steps in range(1, 9):
        cluster.decode.at("step", invalid("late"), skip=steps)
        tokens = []
        with pytest.raises(ServeError, match="late"):
            async for event in cluster.client.generate(text()):
                tokens += event.delta.token_ids
        assert len(tokens) == 1 + steps


async def test_a_caller_that_stops_reading_is_dropped(cluster):
    await cluster.start(caller_timeout_seconds=0.3)
    request = text(max_tokens=60000, n=8)
    request.output.logprobs = 20
    # Without these probes, gRPC takes little more than the caller has read.
    async with grpc.aio.insecure_channel(cluster.router.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        call = inference_pb2_grpc.InferenceServiceStub(channel).Generate(request)
        await until(lambda: cluster.router.metric("pdserve_requests_total", outcome="slow_caller"))
        call.cancel()
    await cluster.settled()
