"""A typed client of the router, async and blocking.

    with Client() as client:
        print(client.complete(chat("What is this?", images=[Path("cat.jpg")])).text)

Requests and events are the messages of `pdserve_proto.v1.inference_pb2`. Failures are raised as `ServeError`.
"""

from collections.abc import AsyncGenerator, Generator, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import grpc

from pdserve import deltas, errors, rpc
from pdserve.tls import Tls
from pdserve_engine.errors import Kind, ServeError
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import inference_pb2_grpc, router_pb2, router_pb2_grpc

__all__ = ["Answer", "AsyncClient", "Client", "Kind", "ServeError", "Tls", "chat", "pb"]

DEFAULT_ADDRESS = "127.0.0.1:50051"

Source = str | bytes | Path
"""A URL, a file's bytes, or a file to read."""


def _media(source: Source) -> pb.Media:
    if isinstance(source, str):
        return pb.Media(url=source)
    return pb.Media(data=source.read_bytes() if isinstance(source, Path) else source)


def chat(
    text: str,
    *,
    images: Iterable[Source] = (),
    videos: Iterable[Source] = (),
    audio: Iterable[Source] = (),
    system: str | None = None,
    **sampling: Any,
) -> pb.GenerateRequest:
    """A one-turn chat request. Other keywords are fields of `SamplingOptions`."""
    parts = [
        *(pb.Part(image=_media(source)) for source in images),
        *(pb.Part(video=_media(source)) for source in videos),
        *(pb.Part(audio=_media(source)) for source in audio),
        pb.Part(text=text),
    ]
    messages = [] if system is None else [pb.Message(role="system", parts=[pb.Part(text=system)])]
    messages.append(pb.Message(role="user", parts=parts))
    return pb.GenerateRequest(chat=pb.Chat(messages=messages), sampling=pb.SamplingOptions(**sampling))


@dataclass(frozen=True)
class Answer:
    prompt: pb.PromptInfo
    choices: Sequence[pb.ChoiceDelta]
    """Each choice's deltas, joined."""
    summary: pb.Summary

    @property
    def text(self) -> str:
        """The first choice's."""
        return self.choices[0].text

    @classmethod
    def from_events(cls, events: Sequence[pb.GenerateResponse]) -> Self:
        choices: dict[int, list[pb.ChoiceDelta]] = {}
        for event in events:
            if event.HasField("delta"):
                choices.setdefault(event.delta.index, []).append(event.delta)
        return cls(events[0].prompt, [deltas.join(choices[i]) for i in sorted(choices)], events[-1].summary)


def _authorization(api_key: str | None) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {api_key}"),) if api_key else ()


class AsyncClient:
    def __init__(self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: Tls | None = None):
        self._channel = rpc.channel(address, tls)
        self._stub = inference_pb2_grpc.InferenceServiceStub(self._channel)
        self._metadata = _authorization(api_key)

    async def generate(
        self, request: pb.GenerateRequest, *, timeout: float | None = None
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        """Streams the events. Closing the generator cancels the request."""
        call = self._stub.Generate(request, timeout=timeout, metadata=self._metadata)
        try:
            async for event in call:
                yield event
        except grpc.RpcError as error:
            raise errors.from_rpc(error) from None
        finally:
            call.cancel()

    async def complete(self, request: pb.GenerateRequest, *, timeout: float | None = None) -> Answer:
        return Answer.from_events([event async for event in self.generate(request, timeout=timeout)])

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Client:
    def __init__(self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: Tls | None = None):
        options = rpc.channel_options(tls)
        if tls:
            self._channel = grpc.secure_channel(address, tls.channel_credentials(), options)
        else:
            self._channel = grpc.insecure_channel(address, options)
        self._stub = inference_pb2_grpc.InferenceServiceStub(self._channel)
        self._metadata = _authorization(api_key)

    def generate(
        self, request: pb.GenerateRequest, *, timeout: float | None = None
    ) -> Generator[pb.GenerateResponse, None, None]:
        """Streams the events. Closing the generator cancels the request."""
        call = self._stub.Generate(request, timeout=timeout, metadata=self._metadata)
        try:
            yield from call
        except grpc.RpcError as error:
            raise errors.from_rpc(error) from None
        finally:
            call.cancel()

    def complete(self, request: pb.GenerateRequest, *, timeout: float | None = None) -> Answer:
        return Answer.from_events(list(self.generate(request, timeout=timeout)))

    def workers(self, *, timeout: float | None = 10) -> list[router_pb2.Member]:
        """What the router knows of each worker."""
        stub = router_pb2_grpc.RouterServiceStub(self._channel)
        try:
            reply = stub.ListWorkers(router_pb2.ListWorkersRequest(), timeout=timeout, metadata=self._metadata)
        except grpc.RpcError as error:
            raise errors.from_rpc(error) from None
        return list(reply.members)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
