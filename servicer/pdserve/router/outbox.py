"""The bounded buffer between the workers' streams and one caller."""

import asyncio
import time
from collections.abc import Callable

from pdserve import deltas
from pdserve_engine import limits
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_proto.v1 import inference_pb2 as pb

Batch = list[tuple[int, pb.ChoiceDelta]]
"""Deltas, each with the number of its prompt."""


class Outbox:
    """A caller that keeps up gets each delta as it comes. One that is behind gets them merged."""

    def __init__(self, prompts: int, streamed: bool) -> None:
        self.streamed = streamed
        self.busy_since: float | None = None
        """When the caller last took a batch, unless it is waiting for one."""
        self.shortcut: Callable[[int, pb.ChoiceDelta], bool] | None = None
        """Tried while the caller is waiting, to save waking its task. Returns whether it sent the delta."""
        self._unfinished = prompts
        self._ready: dict[tuple[int, int], pb.ChoiceDelta] = {}
        # Kept as bytes: a parsed delta keeps its whole engine step in memory.
        self._behind: dict[tuple[int, int], list[bytes]] = {}
        self._behind_bytes = 0
        self._error: Exception | None = None
        self._started = False
        self._waiter: asyncio.Future[None] | None = None

    def put(self, number: int, index: int, delta: pb.ChoiceDelta) -> None:
        if self._error:  # Other prompts must not keep the caller from reaching it.
            return
        if self.shortcut and self._waiter and not self._waiter.done() and self.shortcut(number, delta):
            return
        key = (number, index)
        if self.streamed and key not in self._ready:
            self._ready[key] = delta
            self._wake()
            return
        self._behind.setdefault(key, []).append(data := delta.SerializeToString())
        self._behind_bytes += len(data)
        if self._behind_bytes > limits.UNSENT_BYTES:
            problem = f"the unsent answer is over the limit of {limits.UNSENT_BYTES:,} bytes"
            raise ServeError(Kind.SLOW_CALLER, problem) if self.streamed else invalid(f"{problem}; stream it")

    def discard(self, number: int) -> None:
        for key in [key for key in self._behind if key[0] == number]:
            self._behind_bytes -= sum(map(len, self._behind.pop(key)))

    def finish(self, error: Exception | None = None) -> None:
        """One prompt has ended."""
        self._unfinished -= 1
        self._error = self._error or error
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def take(self) -> Batch:
        """Everything so far, or if not streamed the whole answer. Empty at the end."""
        self.busy_since = None
        while not (self._ready or self._error) and self._unfinished:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        self.busy_since = time.monotonic()
        # A caller that has had nothing yet can still get the error as its status.
        if self._error and not (self._started and self._ready):
            raise self._error
        self._started = True
        ready, self._ready = self._ready, {}
        if self._behind:
            for key, later in sorted(self._behind.items()):
                first = [ready[key]] if key in ready else []
                ready[key] = deltas.join([*first, *map(pb.ChoiceDelta.FromString, later)])
            self._behind, self._behind_bytes = {}, 0
        return [(key[0], delta) for key, delta in ready.items()]
