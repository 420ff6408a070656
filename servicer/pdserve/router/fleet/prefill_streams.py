"""The streams that stand open to a prefill worker. Starting a call for each prompt takes gRPC most of a millisecond."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

import grpc

from pdserve.runtime import clock
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb

# Less than proxies commonly allow an idle stream, so that none ends it just as a request sets out.
_LIFE_SECONDS = 30
_MOST_IDLE = 64

OnAhead = Callable[[wb.Continuation], None]
"""Takes the plan and the ids of a long prompt while it is computed. The response that a call returns has them too."""


class PrefillStreams:
    """Each stream carries one call at a time, so that no prompt waits behind another."""

    def __init__(self, stub: Any) -> None:
        self._stub = stub
        self._idle: deque[tuple[Any, float]] = deque()
        """Each stream, and when it was opened."""

    def _open(self) -> tuple[Any, float]:
        return self._stub.PrefillInTurn(), clock.now()

    def keep_one_open(self) -> None:
        """Call it often. It also closes idle streams that are old."""
        for _ in range(len(self._idle)):
            self._put_back(*self._idle.popleft())
        if not self._idle:
            self._idle.append(self._open())

    def _put_back(self, stream: Any, opened_at: float) -> None:
        if stream.done() or clock.now() - opened_at > _LIFE_SECONDS or len(self._idle) >= _MOST_IDLE:
            stream.cancel()
        else:
            self._idle.append((stream, opened_at))

    async def call(self, request: wb.PrefillRequest, on_ahead: OnAhead) -> wb.PrefillResponse | None:
        """None if not even a new stream could carry the request. Cancelling this cancels the worker's call."""
        while self._idle:
            if response := await self._call_on(*self._idle.pop(), request, on_ahead):
                return response
        return await self._call_on(*self._open(), request, on_ahead)

    async def _call_on(
        self, stream: Any, opened_at: float, request: wb.PrefillRequest, on_ahead: OnAhead
    ) -> wb.PrefillResponse | None:
        """None if the stream ended before the worker had the request."""
        try:
            try:
                await stream.write(request)
            except (grpc.RpcError, asyncio.InvalidStateError):
                return None  # gRPC calls a failed write INTERNAL, whatever its cause.
            response = await stream.read()
            if response is not grpc.aio.EOF and response.HasField("ahead"):
                on_ahead(ahead := response.ahead)
                if (response := await stream.read()) is not grpc.aio.EOF:
                    response.continuation.MergeFrom(ahead)
                    response.prompt.MergeFrom(pb.PromptInfo(token_ids=ahead.prompt_token_ids))
        except BaseException:
            stream.cancel()
            raise
        self._put_back(stream, opened_at)
        return None if response is grpc.aio.EOF else response

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[0].cancel()
