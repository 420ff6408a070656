"""Keeps long work from holding the event loop."""

import asyncio
import time
import weakref
from collections import deque

_SLICE_SECONDS = 0.005


class _TimeSlice:
    """The time slice of the loop's current pass, and the tasks that wait for a later one."""

    def __init__(self) -> None:
        self.began: float | None = None
        self.waiting: deque[asyncio.Future[None]] = deque()

    def begin(self) -> None:
        self.began = time.monotonic()
        asyncio.get_running_loop().call_soon(self._next_pass)

    def _next_pass(self) -> None:
        self.began = None
        while self.waiting and self.waiting[0].done():
            self.waiting.popleft()
        if self.waiting:
            self.waiting.popleft().set_result(None)
            self.begin()


_SLICES: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _TimeSlice] = weakref.WeakKeyDictionary()


async def pace() -> None:
    """Await it before each piece of long work. All such work shares one slice of time in each pass of the loop.

    `asyncio.sleep(0)` would not do: a pass would then take as long as a piece of every task.
    """
    loop = asyncio.get_running_loop()
    current = _SLICES.get(loop) or _SLICES.setdefault(loop, _TimeSlice())
    if current.began is None:
        current.begin()
    elif time.monotonic() - current.began > _SLICE_SECONDS:
        current.waiting.append(turn := loop.create_future())
        await turn
