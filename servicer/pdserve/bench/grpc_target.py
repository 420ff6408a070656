"""Streams requests from a router's gRPC."""

import binascii
import time

import grpc
import msgspec
from grpc_health.v1 import health_pb2, health_pb2_grpc

from pdserve import errors, rpc
from pdserve.bench.target import Body, RequestFailed, Trace
from pdserve.openai import requests, schema
from pdserve.text import line
from pdserve.tls import Tls
from pdserve_engine.errors import ServeError, SetupError
from pdserve_proto.v1 import inference_pb2 as pb

_HEALTH_SECONDS = 10


def to_request(body: Body) -> pb.GenerateRequest:
    """The same request as the OpenAI front would make of it, but with inline media as bytes."""
    data = msgspec.json.encode(body)
    try:
        if "messages" in body:
            request = requests.from_chat(requests.read_body(data, None, schema.ChatBody), "")[0]
        else:
            request = requests.from_completion(requests.read_body(data, None, schema.CompletionBody), "")[0]
        for part in (part for message in request.chat.messages for part in message.parts):
            for media in (part.image, part.video, part.audio):
                head, _, content = media.url.partition(";base64,")
                if head.startswith("data:") and content:
                    media.data = binascii.a2b_base64(content)
    except (ServeError, ValueError) as error:
        raise SetupError(f"a request cannot be sent over gRPC: {line(str(error))}") from None
    return request


class GrpcTarget:
    def __init__(self, address: str, api_key: str | None = None, tls: Tls | None = None) -> None:
        self._address = address
        self._channel = rpc.channel(address, tls)
        self._metadata = (("authorization", f"Bearer {api_key}"),) if api_key else ()
        # With no serializer, the call takes the bytes that `encode` made.
        self._generate: grpc.aio.UnaryStreamMultiCallable[bytes, pb.GenerateResponse] = self._channel.unary_stream(
            "/pdserve.v1.InferenceService/Generate", response_deserializer=pb.GenerateResponse.FromString
        )

    async def model(self) -> str:
        """Empty, which to a router means whichever model it serves."""
        try:
            check = health_pb2_grpc.HealthStub(self._channel).Check
            await check(health_pb2.HealthCheckRequest(), timeout=_HEALTH_SECONDS)
        except grpc.RpcError:
            hint = "start one with `pdserve up`, or check --grpc and the TLS flags"
            raise SetupError(f"cannot reach a router at {self._address}: {hint}") from None
        return ""

    def encode(self, body: Body) -> bytes:
        return to_request(body).SerializeToString()

    async def send(self, payload: bytes, trace: Trace) -> None:
        call, usage = self._generate(payload, metadata=self._metadata), None
        try:
            async for event in call:
                if event.delta.token_ids:
                    trace.chunks.append(time.perf_counter())
                elif event.HasField("summary"):
                    usage = event.summary.usage
        except grpc.RpcError as error:
            raise RequestFailed(f"gRPC {error.code().name}", errors.from_rpc(error).message) from None
        finally:
            call.cancel()
        if usage is None:
            raise RequestFailed("stream cut short", "it ended before its summary")
        trace.prompt_tokens, trace.cached_tokens = usage.prompt_tokens, usage.cached_tokens
        trace.output_tokens = usage.completion_tokens

    async def close(self) -> None:
        await self._channel.close()
