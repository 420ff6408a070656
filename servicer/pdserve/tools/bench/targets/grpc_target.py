"""Streams requests from a router's gRPC."""

import time
from collections.abc import Sequence

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from pdserve.contract import errors
from pdserve.runtime.text import line
from pdserve.tools.bench.targets.target import BenchRecord, Body, RequestFailed
from pdserve.tools.bench.targets.typed import to_request
from pdserve.transport import rpc
from pdserve.transport.tls import Tls
from pdserve_engine.errors import SetupError
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import inference_pb2_grpc

_HEALTH_SECONDS = 10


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
        """Checks that the router answers, and returns "", which asks a router for whichever model it serves."""
        try:
            check = health_pb2_grpc.HealthStub(self._channel).Check
            await check(health_pb2.HealthCheckRequest(), timeout=_HEALTH_SECONDS)
        except grpc.RpcError:
            hint = "start one with `pdserve up`, or check --grpc and the TLS flags"
            raise SetupError(f"cannot reach a router at {self._address}: {hint}") from None
        return ""

    async def context_tokens(self, model: str) -> int | None:
        tokenize = inference_pb2_grpc.InferenceServiceStub(self._channel).Tokenize
        request = pb.TokenizeRequest(request=pb.GenerateRequest(model=model, text="a"))
        try:
            reply = await tokenize(request, metadata=self._metadata, timeout=_HEALTH_SECONDS)
        except grpc.RpcError as error:
            cause = f"{error.code().name}: {line(errors.from_rpc(error).message)[:200]}"
            raise SetupError(f"the router at {self._address} did not state the model's context ({cause})") from None
        return int(reply.max_model_len)

    def encode(self, body: Body) -> bytes:
        return to_request(body).SerializeToString()

    def encode_message(self, message: Body) -> bytes:
        messages = to_request({"messages": [message]}).chat.messages
        return pb.Chat(messages=messages).SerializeToString()

    def extended(self, payload: bytes, messages: Sequence[bytes]) -> bytes:
        request = pb.GenerateRequest.FromString(payload)
        for message in messages:
            request.chat.MergeFromString(message)
        return request.SerializeToString()

    async def send(self, payload: bytes, record: BenchRecord) -> None:
        call, usage = self._generate(payload, metadata=self._metadata), None
        try:
            async for event in call:
                if record.answer is not None:
                    record.answer.append(event.delta.text)
                if event.delta.token_ids:
                    record.chunks.append(time.perf_counter())
                elif event.HasField("summary"):
                    usage = event.summary.usage
        except grpc.RpcError as error:
            raise RequestFailed(f"gRPC {error.code().name}", errors.from_rpc(error).message) from None
        finally:
            call.cancel()
        if usage is None:
            raise RequestFailed("stream cut short", "it ended before its summary")
        record.prompt_tokens, record.cached_tokens = usage.prompt_tokens, usage.cached_tokens
        record.output_tokens = usage.completion_tokens

    async def close(self) -> None:
        await self._channel.close()
