"""Drops a caller that has stopped reading."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from pdserve.router.request.outbox import Outbox
from pdserve_engine.errors import Kind, ServeError

_LOOKS = 4


class _Watch:
    """One timer for the request, where a timeout on each write would cost one per token. It counts its own looks and
    not the clock, so that a stall of the router does not pass for the caller's."""

    def __init__(self, outbox: Outbox, seconds: float, timeout: asyncio.Timeout) -> None:
        self._outbox = outbox
        self._seconds = seconds / _LOOKS
        self._timeout = timeout
        self._progress: tuple[float | None, int] = (None, 0)
        self._idle_looks = 0
        self._timer = asyncio.get_running_loop().call_later(self._seconds, self._look)

    def _look(self) -> None:
        loop, outbox = asyncio.get_running_loop(), self._outbox
        before, self._progress = self._progress, (outbox.busy_since, outbox.unread_bytes())
        self._idle_looks = self._idle_looks + 1 if outbox.busy_since is not None and self._progress == before else 0
        if self._idle_looks == _LOOKS:
            self._timeout.reschedule(loop.time())
        else:
            self._timer = loop.call_later(self._seconds, self._look)

    def close(self) -> None:
        self._timer.cancel()


@contextlib.asynccontextmanager
async def dropped_after(seconds: float, outbox: Outbox) -> AsyncIterator[None]:
    """Fails the block once the outbox's caller has read nothing for that long."""
    try:
        async with asyncio.timeout(None) as timeout:
            with contextlib.closing(_Watch(outbox, seconds, timeout)):
                yield
    except TimeoutError:
        raise ServeError(Kind.SLOW_CALLER, f"the caller read nothing for {seconds:g} s") from None
