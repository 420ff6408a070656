"""A stream that stands open to a prefill worker. Starting a call for each prompt takes gRPC most of a millisecond."""

import asyncio
from typing import Any

import grpc

from pdserve_proto.v1 import worker_pb2 as wb

# Less than proxies commonly allow an idle stream, so that none ends it just as a request sets out.
_LIFE_SECONDS = 30


class PrefillLink:
    """Carries one call at a time, so that no prompt waits behind another."""

    def __init__(self, stub: Any) -> None:
        self._stub = stub
        self._stream: Any = None
        self._opened_at = 0.0
        self._busy = False

    @property
    def free(self) -> bool:
        return not (self._busy or self._stream is None or self._stream.done())

    def keep_open(self, now: float) -> None:
        """Call it often. It replaces a stream that has ended or is old."""
        if not self._busy and (not self.free or now - self._opened_at > _LIFE_SECONDS):
            self.close()
            self._stream, self._opened_at = self._stub.PrefillInTurn(), now

    async def ask(self, request: wb.PrefillRequest) -> wb.PrefillResponse | None:
        """Only while it is `free`. Returns None if the stream ended before the worker had the request."""
        self._busy = True
        try:
            try:
                await self._stream.write(request)
            except (grpc.RpcError, asyncio.InvalidStateError):
                return None  # gRPC calls a failed write INTERNAL, whatever its cause.
            response = await self._stream.read()
            return None if response is grpc.aio.EOF else response
        except BaseException:
            self.close()
            raise
        finally:
            self._busy = False

    def close(self) -> None:
        """Cancels the call that is running, if any."""
        if self._stream:
            self._stream.cancel()
