"""The blocking and the async client, and the requests and answers that they share."""

import re
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import grpc
from opentelemetry import propagate

from pdserve.contract import deltas, errors
from pdserve.transport import rpc
from pdserve.transport.tls import Tls
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import inference_pb2_grpc, router_pb2, router_pb2_grpc

DEFAULT_ADDRESS = "127.0.0.1:50051"

Source = str | bytes | Path
"""A URL, a file's bytes, or a file to read."""

Metadata = Mapping[str, str | bytes] | Iterable[tuple[str, str | bytes]]
"""Headers to send, such as `x-request-id`."""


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
        """The text of the first choice."""
        return self.choices[0].text

    @classmethod
    def from_events(cls, events: Sequence[pb.GenerateResponse]) -> Self:
        choices: dict[int, list[pb.ChoiceDelta]] = {}
        for event in events:
            if event.HasField("delta"):
                choices.setdefault(event.delta.index, []).append(event.delta)
        return cls(events[0].prompt, [deltas.join(choices[i]) for i in sorted(choices)], events[-1].summary)


def _checked(metadata: Metadata) -> list[tuple[str, str | bytes]]:
    given = metadata.items() if isinstance(metadata, Mapping) else metadata
    pairs = [(name.lower(), value) for name, value in given]
    for name, value in pairs:
        binary = name.endswith("-bin")
        fits = isinstance(value, bytes) if binary else isinstance(value, str) and re.fullmatch("[ -~]*", value)
        if not (fits and re.fullmatch(r"[a-z0-9_.-]+", name)):
            raise ValueError(f"gRPC cannot carry {name!r}: metadata is ASCII, or bytes under a name that ends in -bin")
    return pairs


_Channel = TypeVar("_Channel", grpc.Channel, grpc.aio.Channel)


class _BaseClient(Generic[_Channel]):
    _open: Callable[[str, Tls | None], _Channel]

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: Tls | None = None,
        metadata: Metadata = (),
    ):
        self._channel: _Channel = self._open(address, tls)
        self._stub = inference_pb2_grpc.InferenceServiceStub(self._channel)
        self._router = router_pb2_grpc.RouterServiceStub(self._channel)
        self._key = [("authorization", f"Bearer {api_key}")] if api_key else []
        self._own = _checked(metadata)

    def _headers(self, metadata: Metadata) -> tuple[tuple[str, str | bytes], ...]:
        """One call's metadata. Under one name, the call's beats the client's, and both beat the current trace."""
        propagate.inject(trace := dict[str, str]())
        pairs = _checked(metadata)
        for weaker in (self._own, self._key, trace.items()):
            taken = {name for name, _ in pairs}
            pairs += [pair for pair in weaker if pair[0] not in taken]
        return tuple(pairs)


def _whole(request: pb.GenerateRequest) -> pb.GenerateRequest:
    (copy := pb.GenerateRequest()).CopyFrom(request)
    copy.whole = True
    return copy


def _to_tokenize(prompt: str | pb.GenerateRequest) -> pb.TokenizeRequest:
    return pb.TokenizeRequest(request=pb.GenerateRequest(text=prompt) if isinstance(prompt, str) else prompt)


@contextmanager
def _typed_failures() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise errors.from_rpc(error) from None


class AsyncClient(_BaseClient[grpc.aio.Channel]):
    """Calls a router from asyncio."""

    _open = staticmethod(rpc.channel)

    async def generate(
        self, request: pb.GenerateRequest, *, timeout: float | None = None, metadata: Metadata = ()
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        """Streams the events. Closing the generator cancels the request."""
        call = self._stub.Generate(request, timeout=timeout, metadata=self._headers(metadata))
        try:
            with _typed_failures():
                async for event in call:
                    yield event
        finally:
            call.cancel()

    async def complete(
        self, request: pb.GenerateRequest, *, timeout: float | None = None, metadata: Metadata = ()
    ) -> Answer:
        events = self.generate(_whole(request), timeout=timeout, metadata=metadata)
        return Answer.from_events([event async for event in events])

    async def tokenize(
        self, prompt: str | pb.GenerateRequest, *, timeout: float | None = None, metadata: Metadata = ()
    ) -> list[int]:
        """The tokens of some text, or those that `generate` would give the model for a request."""
        with _typed_failures():
            reply = await self._stub.Tokenize(_to_tokenize(prompt), timeout=timeout, metadata=self._headers(metadata))
        return list(reply.token_ids)

    async def detokenize(
        self, token_ids: Iterable[int], *, model: str = "", timeout: float | None = None, metadata: Metadata = ()
    ) -> str:
        request = pb.DetokenizeRequest(model=model, token_ids=token_ids)
        with _typed_failures():
            return str((await self._stub.Detokenize(request, timeout=timeout, metadata=self._headers(metadata))).text)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _events(call: Any) -> Generator[pb.GenerateResponse, None, None]:
    try:
        with _typed_failures():
            yield from call
    finally:
        call.cancel()


class Client(_BaseClient[grpc.Channel]):
    """Calls a router, and blocks."""

    _open = staticmethod(rpc.blocking_channel)

    def generate(
        self, request: pb.GenerateRequest, *, timeout: float | None = None, metadata: Metadata = ()
    ) -> Generator[pb.GenerateResponse, None, None]:
        """Streams the events. Closing the generator cancels the request."""
        yield from _events(self._stub.Generate(request, timeout=timeout, metadata=self._headers(metadata)))

    def complete(self, request: pb.GenerateRequest, *, timeout: float | None = None, metadata: Metadata = ()) -> Answer:
        return Answer.from_events(list(self.generate(_whole(request), timeout=timeout, metadata=metadata)))

    def tokenize(
        self, prompt: str | pb.GenerateRequest, *, timeout: float | None = None, metadata: Metadata = ()
    ) -> list[int]:
        """The tokens of some text, or those that `generate` would give the model for a request."""
        with _typed_failures():
            reply = self._stub.Tokenize(_to_tokenize(prompt), timeout=timeout, metadata=self._headers(metadata))
        return list(reply.token_ids)

    def detokenize(
        self, token_ids: Iterable[int], *, model: str = "", timeout: float | None = None, metadata: Metadata = ()
    ) -> str:
        request = pb.DetokenizeRequest(model=model, token_ids=token_ids)
        with _typed_failures():
            return str(self._stub.Detokenize(request, timeout=timeout, metadata=self._headers(metadata)).text)

    def probe(
        self, request: router_pb2.ProbeRequest, *, timeout: float | None = None, metadata: Metadata = ()
    ) -> Answer:
        """Completes a request on the workers that it names."""
        probe = router_pb2.ProbeRequest(request=pb.GenerateRequest(whole=True))
        probe.MergeFrom(request)
        call = self._router.Probe(probe, timeout=timeout, metadata=self._headers(metadata))
        return Answer.from_events(list(_events(call)))

    def status(self, *, timeout: float | None = 10, metadata: Metadata = ()) -> router_pb2.ListWorkersResponse:
        """The router's own state, and what it knows of each worker."""
        request, headers = router_pb2.ListWorkersRequest(), self._headers(metadata)
        with _typed_failures():
            reply: router_pb2.ListWorkersResponse = self._router.ListWorkers(request, timeout=timeout, metadata=headers)
        return reply

    def workers(self, *, timeout: float | None = 10, metadata: Metadata = ()) -> list[router_pb2.Member]:
        """What the router knows of each worker."""
        return list(self.status(timeout=timeout, metadata=metadata).members)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
