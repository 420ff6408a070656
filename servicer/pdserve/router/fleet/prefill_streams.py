"""A stream that stands open to a prefill worker. Starting a call for each prompt takes gRPC most of a millisecond."""

import asyncio
import contextlib
from typing import Any

import grpc

from pdserve_proto.v1 import worker_pb2 as wb

# Less than proxies commonly allow an idle stream, so that none ends it just as a request sets out.
_LIFE_SECONDS = 30


async def _until_open(stream: Any) -> None:
    with contextlib.suppress(grpc.RpcError):  # The stream is then done.
        await stream.wait_for_connection()


class PrefillLink:
    """Carries one call at a time, so that no prompt waits behind another."""

    def __init__(self, stub: Any) -> None:
        self._stub = stub
        self._stream: Any = None
        self._opening: asyncio.Task[None] | None = None
        self._opened_at = 0.0
        self._busy = False

    @property
    def free(self) -> bool:
        """Not while it opens: gRPC never ends a write that waits for that, if the stream is cancelled meanwhile."""
        return bool(self._opening and self._opening.done()) and not (self._busy or self._stream.done())

    def keep_open(self, now: float) -> None:
        """Call it often. It replaces a stream that has ended or is old."""
        if not self._busy and (self._stream is None or self._stream.done() or now - self._opened_at > _LIFE_SECONDS):
            self.close()
            self._stream, self._opened_at = self._stub.PrefillInTurn(), now
            self._opening = asyncio.create_task(_until_open(self._stream))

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
        except BaseException as error:
            self.close()
            if isinstance(error, grpc.aio.AioRpcError) and error.code() is grpc.StatusCode.UNIMPLEMENTED:
                return None  # A proxy passes on only the calls that it knows.
            raise
        finally:
            self._busy = False

    def close(self) -> None:
        """Cancels the call that is running, if any."""
        if self._opening:
            self._opening.cancel()
            self._stream.cancel()
