"""Fails a call that has stopped advancing, although its worker still answers. `progress.py` says what advancing is."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from pdserve_engine import progress
from pdserve_engine.errors import Kind, ServeError

_LOOKS = 10


@dataclass
class _Watch:
    timeout: asyncio.Timeout
    reading: object = (0, [])
    idle_looks: int = 0


class Watchdog:
    """Counts its own looks at each call and not seconds, so that a freeze of the whole worker fails no call."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._calls: dict[progress.Progress, _Watch] = {}

    @contextlib.asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        token = progress.CURRENT.set(call := progress.Progress())
        try:
            async with asyncio.timeout(None) as timeout:
                self._calls[call] = _Watch(timeout)
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            problem = f"the worker made no progress on the request for {self._seconds:g} s (--progress-timeout)"
            raise ServeError(Kind.STALLED, problem) from None
        finally:
            del self._calls[call]
            progress.CURRENT.reset(token)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._seconds / _LOOKS)
            for call, watch in self._calls.items():
                before, watch.reading = watch.reading, call.reading()
                watch.idle_looks = watch.idle_looks + 1 if watch.reading == before else 0
                if watch.idle_looks == _LOOKS + 1:
                    watch.timeout.reschedule(0)
