"""Writes to a gRPC stream without a task that waits for each write."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any

import grpc


class Writes:
    """A stream's writes, one at a time. Waking a task to start a write, and again at its end, makes a token cost a
    router a fifth more. So `start` runs gRPC's coroutine up to its wait, and the next write completes it."""

    def __init__(self, write: Callable[[Any], Coroutine[Any, Any, None]]) -> None:
        self._write = write
        self._open: tuple[Coroutine[Any, Any, None], asyncio.Future[Any]] | None = None
        """The write that is under way, and what it waits for."""

    def _advance(self, writing: Coroutine[Any, Any, None]) -> None:
        self._open = None
        try:
            self._open = (writing, writing.send(None))
        except StopIteration:
            return

    def is_free(self) -> bool:
        """Whether a write can start now. Raises if the last one has failed."""
        while self._open and self._open[1].done():
            self._advance(self._open[0])
        return self._open is None

    def start(self, message: Any) -> None:
        """Starts a write on a stream that is free."""
        self._advance(self._write(message))

    async def flush(self) -> None:
        while not self.is_free():
            assert self._open
            await asyncio.wait([self._open[1]])  # A future that a coroutine has yielded cannot be awaited again.

    async def write(self, message: Any) -> None:
        await self.flush()
        await self._write(message)

    def close(self) -> None:
        """Gives up the write that is under way, and its failure if it has one."""
        with contextlib.suppress(grpc.aio.BaseError):
            self.is_free()
        if self._open:
            (writing, waiting), self._open = self._open, None
            waiting.cancel()
            writing.close()
