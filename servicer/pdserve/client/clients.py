"""The blocking and the async client."""

import asyncio
import contextlib
import re
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Generic, Self, TypeVar

import grpc
from opentelemetry import propagate

from pdserve.client import many
from pdserve.client.answer import Answer
from pdserve.client.requests import checked
from pdserve.client.retries import RETRIES_FOR_MANY, RETRIES_FOR_ONE, Deadline, Retries
from pdserve.contract import errors
from pdserve.transport import rpc
from pdserve.transport.tls import Tls
from pdserve_engine.errors import ServeError
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import inference_pb2_grpc, router_pb2, router_pb2_grpc

DEFAULT_ADDRESS = "127.0.0.1:50051"

T = TypeVar("T")
Metadata = Mapping[str, str | bytes] | Iterable[tuple[str, str | bytes]]
"""Headers to send, such as `x-request-id`."""
_Headers = tuple[tuple[str, str | bytes], ...]


def _checked_metadata(metadata: Metadata) -> list[tuple[str, str | bytes]]:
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
        max_retries: int | None = None,
    ):
        """`max_retries` is how often a failed request is sent again. None means 2, and 10 in `complete_many`."""
        if max_retries is not None and (not isinstance(max_retries, int) or max_retries < 0):
            raise ValueError("max_retries must be a whole number of at least 0")
        self._key = [("authorization", f"Bearer {api_key}")] if api_key else []
        self._own = _checked_metadata(metadata)
        self._max_retries = max_retries
        self._address, self._tls = address, tls
        self._channel: _Channel = self._open(address, tls)
        self._stub = inference_pb2_grpc.InferenceServiceStub(self._channel)
        self._router = router_pb2_grpc.RouterServiceStub(self._channel)
        self._closed = threading.Event()

    def _retries(self, timeout: float | None, among_many: bool = False) -> Retries:
        usual = RETRIES_FOR_MANY if among_many else RETRIES_FOR_ONE
        return Retries(usual if self._max_retries is None else self._max_retries, Deadline(timeout), among_many)

    def _headers(self, metadata: Metadata) -> _Headers:
        """One call's metadata. Under one name, the call's beats the client's, and both beat the current trace."""
        propagate.inject(trace := dict[str, str]())
        pairs = _checked_metadata(metadata)
        for weaker in (self._own, self._key, trace.items()):
            taken = {name for name, _ in pairs}
            pairs += [pair for pair in weaker if pair[0] not in taken]
        return tuple(pairs)


def _whole(request: pb.GenerateRequest) -> pb.GenerateRequest:
    (whole := pb.GenerateRequest()).CopyFrom(checked(request))
    whole.whole = True
    return whole


def _to_tokenize(prompt: str | pb.GenerateRequest) -> pb.TokenizeRequest:
    return pb.TokenizeRequest(request=pb.GenerateRequest(text=prompt) if isinstance(prompt, str) else prompt)


@contextmanager
def _typed_failures() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise errors.from_rpc(error) from None


@contextmanager
def _cancelling(call: Any) -> Iterator[Any]:
    """Ends a streaming call with the block."""
    try:
        with _typed_failures():
            yield call
    finally:
        call.cancel()


def _with_timeout(method: Any, request: Any, headers: _Headers) -> Callable[[float | None], Any]:
    return lambda seconds: method(request, timeout=seconds, metadata=headers)


def _answer(call: Any) -> Answer:
    with _cancelling(call):
        return Answer.from_events(list(call))


class AsyncClient(_BaseClient[grpc.aio.Channel]):
    """Calls a router from asyncio. Each method does what the one of `Client` does."""

    _open = staticmethod(rpc.channel)

    async def generate(
        self, request: pb.GenerateRequest, *, timeout: float | None = None, metadata: Metadata = ()
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        request, headers = checked(request), self._headers(metadata)

        async def begin(seconds: float | None) -> tuple[Any, pb.GenerateResponse]:
            call = self._stub.Generate(request, timeout=seconds, metadata=headers)
            return call, await anext(aiter(call))

        call, first = await self._retried(begin, self._retries(timeout))
        with _cancelling(call):
            yield first
            async for event in call:
                yield event

    async def complete(
        self, request: pb.GenerateRequest, *, timeout: float | None = None, metadata: Metadata = ()
    ) -> Answer:
        return await self._complete(_whole(request), self._headers(metadata), self._retries(timeout))

    async def complete_many(
        self,
        requests: Iterable[pb.GenerateRequest],
        *,
        concurrency: int = many.CONCURRENCY,
        progress: bool = False,
        on_result: many.OnResult | None = None,
        timeout: float | None = None,
        metadata: Metadata = (),
    ) -> list[Answer | ServeError]:
        results, headers = many.Results(requests, concurrency, progress, on_result), self._headers(metadata)

        async def complete(item: tuple[int, pb.GenerateRequest]) -> many.Result:
            try:
                return await self._complete(_whole(item[1]), headers, self._retries(timeout, among_many=True))
            except ServeError as error:
                return error

        with results.progress:
            await many.in_tasks(results.to_send(), complete, results.add, concurrency)
        return results.in_order()

    async def prepare(
        self, request: pb.GenerateRequest, *, timeout: float | None = None, metadata: Metadata = ()
    ) -> pb.PrepareResponse:
        call = _with_timeout(self._stub.Prepare, pb.PrepareRequest(request=checked(request)), self._headers(metadata))
        reply: pb.PrepareResponse = await self._retried(call, self._retries(timeout))
        return reply

    async def tokenize(
        self, prompt: str | pb.GenerateRequest, *, timeout: float | None = None, metadata: Metadata = ()
    ) -> list[int]:
        call = _with_timeout(self._stub.Tokenize, _to_tokenize(prompt), self._headers(metadata))
        return list((await self._retried(call, self._retries(timeout))).token_ids)

    async def detokenize(
        self, token_ids: Iterable[int], *, model: str = "", timeout: float | None = None, metadata: Metadata = ()
    ) -> str:
        request = pb.DetokenizeRequest(model=model, token_ids=token_ids)
        call = _with_timeout(self._stub.Detokenize, request, self._headers(metadata))
        return str((await self._retried(call, self._retries(timeout))).text)

    async def _complete(self, request: pb.GenerateRequest, headers: _Headers, retries: Retries) -> Answer:
        async def attempt(seconds: float | None) -> Answer:
            with _cancelling(self._stub.Generate(request, timeout=seconds, metadata=headers)) as call:
                return Answer.from_events([event async for event in call])

        return await self._retried(attempt, retries)

    async def _retried(self, attempt: Callable[[float | None], Awaitable[T]], retries: Retries) -> T:
        while True:
            try:
                with _typed_failures():
                    return await attempt(retries.deadline.seconds_left())
            except ServeError as error:
                await asyncio.sleep(retries.pause_after(error))
                if self._closed.is_set():
                    raise

    async def close(self) -> None:
        self._closed.set()
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Client(_BaseClient[grpc.Channel]):
    """Calls a router, and blocks. A `timeout` covers all of a request's attempts."""

    _open = staticmethod(rpc.blocking_channel)

    def generate(
        self, request: pb.GenerateRequest, *, timeout: float | None = None, metadata: Metadata = ()
    ) -> Generator[pb.GenerateResponse, None, None]:
        """Streams the events, and retries only until the first has come. Closing the generator cancels the request."""
        request, headers = checked(request), self._headers(metadata)

        def begin(seconds: float | None) -> tuple[Any, pb.GenerateResponse]:
            call = self._stub.Generate(request, timeout=seconds, metadata=headers)
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(call.cancel)
                first = next(call)
                on_failure.pop_all()
            return call, first

        call, first = self._retried(begin, self._retries(timeout))
        with _cancelling(call):
            yield first
            yield from call

    def complete(self, request: pb.GenerateRequest, *, timeout: float | None = None, metadata: Metadata = ()) -> Answer:
        """The whole answer. One that breaks off is asked for again, since the caller has seen none of it."""
        return self._complete(_whole(request), self._headers(metadata), self._retries(timeout))

    def complete_many(
        self,
        requests: Iterable[pb.GenerateRequest],
        *,
        concurrency: int = many.CONCURRENCY,
        progress: bool = False,
        on_result: many.OnResult | None = None,
        timeout: float | None = None,
        metadata: Metadata = (),
    ) -> list[Answer | ServeError]:
        """Each request's answer or error, in the requests' order. `timeout` is for one request, from its turn on."""
        results, headers = many.Results(requests, concurrency, progress, on_result), self._headers(metadata)

        def complete(item: tuple[int, pb.GenerateRequest]) -> many.Result:
            try:
                return own._complete(_whole(item[1]), headers, self._retries(timeout, among_many=True))
            except ServeError as error:
                return error

        # The calls get a channel of their own, since closing it is what ends their threads after Ctrl-C.
        with results.progress, ThreadPoolExecutor(concurrency) as pool, Client(self._address, tls=self._tls) as own:
            many.in_threads(results.to_send(), complete, results.add, concurrency, pool)
        return results.in_order()

    def prepare(
        self, request: pb.GenerateRequest, *, timeout: float | None = None, metadata: Metadata = ()
    ) -> pb.PrepareResponse:
        """Has a chat's beginning computed ahead of its question, and returns its media's ids once that is done."""
        call = _with_timeout(self._stub.Prepare, pb.PrepareRequest(request=checked(request)), self._headers(metadata))
        reply: pb.PrepareResponse = self._retried(call, self._retries(timeout))
        return reply

    def tokenize(
        self, prompt: str | pb.GenerateRequest, *, timeout: float | None = None, metadata: Metadata = ()
    ) -> list[int]:
        """The tokens of some text, or those that `generate` would give the model for a request."""
        call = _with_timeout(self._stub.Tokenize, _to_tokenize(prompt), self._headers(metadata))
        return list(self._retried(call, self._retries(timeout)).token_ids)

    def detokenize(
        self, token_ids: Iterable[int], *, model: str = "", timeout: float | None = None, metadata: Metadata = ()
    ) -> str:
        request = pb.DetokenizeRequest(model=model, token_ids=token_ids)
        call = _with_timeout(self._stub.Detokenize, request, self._headers(metadata))
        return str(self._retried(call, self._retries(timeout)).text)

    def probe(
        self, request: router_pb2.ProbeRequest, *, timeout: float | None = None, metadata: Metadata = ()
    ) -> Answer:
        """Completes a request on the workers that it names."""
        probe = router_pb2.ProbeRequest(request=pb.GenerateRequest(whole=True))
        probe.MergeFrom(request)
        return _answer(self._router.Probe(probe, timeout=timeout, metadata=self._headers(metadata)))

    def status(self, *, timeout: float | None = 10, metadata: Metadata = ()) -> router_pb2.ListWorkersResponse:
        """The router's own state, and what it knows of each worker."""
        request, headers = router_pb2.ListWorkersRequest(), self._headers(metadata)
        with _typed_failures():
            reply: router_pb2.ListWorkersResponse = self._router.ListWorkers(request, timeout=timeout, metadata=headers)
        return reply

    def workers(self, *, timeout: float | None = 10, metadata: Metadata = ()) -> list[router_pb2.Member]:
        """What the router knows of each worker."""
        return list(self.status(timeout=timeout, metadata=metadata).members)

    def _complete(self, request: pb.GenerateRequest, headers: _Headers, retries: Retries) -> Answer:
        call = _with_timeout(self._stub.Generate, request, headers)
        return self._retried(lambda seconds: _answer(call(seconds)), retries)

    def _retried(self, attempt: Callable[[float | None], T], retries: Retries) -> T:
        while True:
            try:
                with _typed_failures():
                    return attempt(retries.deadline.seconds_left())
            except ServeError as error:
                if self._closed.wait(retries.pause_after(error)):
                    raise

    def close(self) -> None:
        self._closed.set()
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
