"""What the scripted engine runs short of: sequences, blocks, time to compute, and a link's speed."""

import asyncio
import heapq
import itertools
import math
import time

from pdserve_engine.errors import Kind, ServeError

_POLL_SECONDS = 0.005


class Batch:
    """The jobs that run. When blocks run out, the one with the highest priority number is preempted."""

    def __init__(self, sequences: int, blocks: int) -> None:
        self._sequences = sequences
        self._blocks = blocks
        self.running: dict[object, tuple[int, int]] = {}
        """Each job's priority and blocks."""
        self.waiting: dict[object, int] = {}
        self.blocks_used = 0
        self.queued = 0
        """How many jobs have had to wait."""

    def _fits(self, blocks: int) -> bool:
        return not self.running or (len(self.running) < self._sequences and self.blocks_used + blocks <= self._blocks)

    async def join(self, job: object, priority: int, blocks: int, deadline: float) -> bool:
        """Waits for room in the batch. Returns whether the job got it before the deadline."""
        self.queued += bool(self.waiting or not self._fits(blocks))
        self.waiting[job] = priority
        try:
            while not (self._fits(blocks) and priority == min(self.waiting.values())):
                if time.monotonic() > deadline:
                    return False
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            del self.waiting[job]
        self.running[job] = (priority, blocks)
        self.blocks_used += blocks
        return True

    def grow(self, job: object) -> None:
        """Gives the job another block. Raises if it has been preempted, now or earlier."""
        while job in self.running and self.blocks_used >= self._blocks and len(self.running) > 1:
            self.leave(max(self.running, key=self.running.__getitem__))
        if job not in self.running:
            raise ServeError(Kind.PREEMPTED, "the KV cache had no room for the request")
        priority, blocks = self.running[job]
        self.running[job] = (priority, blocks + 1)
        self.blocks_used += 1

    def leave(self, job: object) -> None:
        self.blocks_used -= self.running.pop(job, (0, 0))[1]


class Core:
    """Computes one prompt at a time. As in vLLM, the one with the lowest priority number is next."""

    def __init__(self) -> None:
        self.busy_until = 0.0
        self._numbers = itertools.count()
        self._waiting: list[tuple[int, int, float, asyncio.Future[None]]] = []
        self._running = False

    async def compute(self, priority: int, seconds: float) -> None:
        done = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (priority, next(self._numbers), seconds, done))
        if not self._running:
            self._next(None)
        await done

    def _next(self, finished: asyncio.Future[None] | None) -> None:
        if finished and not finished.done():
            finished.set_result(None)
        while self._waiting and self._waiting[0][-1].done():
            heapq.heappop(self._waiting)
        self._running = bool(self._waiting)
        if self._running:
            *_, seconds, done = heapq.heappop(self._waiting)
            self.busy_until = (self.busy_until if finished else time.monotonic()) + seconds
            asyncio.get_running_loop().call_later(self.busy_until - time.monotonic(), self._next, done)


class Link:
    """A network link whose speed is shared equally among the loads on it."""

    def __init__(self, bytes_per_second: float) -> None:
        self._speed = bytes_per_second
        self._loads = 0
        self.most_loads = 0
        self.bytes_moved = 0.0

    async def move(self, size: int) -> None:
        left = 0.0 if math.isinf(self._speed) else size
        self.bytes_moved += size - left
        self._loads += 1
        self.most_loads = max(self.most_loads, self._loads)
        try:
            while left:
                before = time.monotonic()
                await asyncio.sleep(_POLL_SECONDS)
                moved = min(left, (time.monotonic() - before) * self._speed / self._loads)
                left -= moved
                self.bytes_moved += moved
        finally:
            self._loads -= 1
