"""The bounded buffer between the workers' streams and one caller."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from pdserve.contract import deltas
from pdserve.runtime.time_slice import pace
from pdserve_engine import limits
from pdserve_engine.errors import invalid
from pdserve_proto.v1 import inference_pb2 as pb

_DELTAS_AT_ONCE, _BYTES_AT_ONCE = 1024, 1 << 18

Batch = list[tuple[int, pb.ChoiceDelta]]
"""Deltas, each with the number of its prompt."""


class Outbox:
    """A caller that keeps up gets each delta as it comes. One that is behind gets them merged."""

    def __init__(self, prompts: int, streamed: bool) -> None:
        self.streamed = streamed
        self.busy_since: float | None = None
        """When the caller last read anything, unless it is waiting for a batch."""
        self.unread_bytes: Callable[[], int] = lambda: 0
        """What is on its way to the caller. For as long as it changes, the caller is reading."""
        self.has_room = asyncio.Event()
        """Cleared while the caller is so far behind that generating should stop."""
        self.has_room.set()
        self.shortcut: Callable[[int, deltas.AnyDelta], bool] | None = None
        """Tried while the caller is waiting, to save waking its task. Returns whether it sent the delta."""
        self.gather_seconds = 0.0
        """The time between batches, for a stream whose caller reads the answer only at its end."""
        self._due_at = 0.0
        self._unfinished = prompts
        self._ready: dict[tuple[int, int], pb.ChoiceDelta] = {}
        # Kept as bytes: a parsed delta keeps its whole engine step in memory.
        self._behind: dict[tuple[int, int], deque[bytes]] = {}
        self._behind_bytes = 0
        self._error: Exception | None = None
        self._started = False
        self._waiter: asyncio.Future[None] | None = None

    def put(self, number: int, index: int, delta: deltas.AnyDelta) -> None:
        if self._error:  # Other prompts must not keep the caller from reaching it.
            return
        if self.shortcut and self._waiter and not self._waiter.done() and self.shortcut(number, delta):
            return
        key, delta = (number, index), deltas.as_proto(delta)
        if self.streamed and key not in self._ready and key not in self._behind:
            self._ready[key] = delta
        else:
            self._put_behind(key, delta)
        if self.streamed and (self._behind_bytes >= _BYTES_AT_ONCE or time.monotonic() >= self._due_at):
            self._wake()

    def _put_behind(self, key: tuple[int, int], delta: pb.ChoiceDelta) -> None:
        self._behind.setdefault(key, deque()).append(data := delta.SerializeToString())
        self._behind_bytes += len(data)
        if self._behind_bytes > limits.UNSENT_BYTES:
            if not self.streamed:
                raise invalid(f"the unsent answer is over the limit of {limits.UNSENT_BYTES:,} bytes; stream it")
            self.has_room.clear()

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
        """What there is so far, or if not streamed the whole answer. Empty at the end."""
        self.busy_since = None
        while not (self._has_more() or self._error) and self._unfinished:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        # A caller that has had nothing yet can still get the error as its status.
        if self._error and not (self._started and self._has_more()):
            raise self._error
        self._started = True
        batch = self._take_some() if self.streamed else await self._take_all()
        self.busy_since = time.monotonic()
        self._due_at = self.busy_since + self.gather_seconds
        return batch

    def _has_more(self) -> bool:
        return self.streamed and bool(self._ready or self._behind)

    def _take_some(self) -> Batch:
        """A bounded part, so that neither joining it nor the message that it makes grows with the backlog."""
        ready, self._ready = {key: [delta] for key, delta in self._ready.items()}, {}
        count = size = 0
        for key in list(self._behind):
            if count >= _DELTAS_AT_ONCE or size >= _BYTES_AT_ONCE:
                break
            later, taken = self._behind.pop(key), ready.get(key, [])
            while later and count < _DELTAS_AT_ONCE and size < _BYTES_AT_ONCE:
                count, size = count + 1, size + len(later[0])
                taken.append(pb.ChoiceDelta.FromString(later.popleft()))
            ready[key] = deltas.join_in_order(taken)
            if later:  # It goes to the back, so that choices take turns.
                self._behind[key] = later
        self._behind_bytes -= size
        if size and self._behind_bytes <= limits.UNSENT_BYTES // 2:
            self.has_room.set()
        return [(key[0], delta) for key, joined in ready.items() for delta in joined]

    async def _take_all(self) -> Batch:
        batch, count = [], 0
        for key in sorted(self._behind):
            later, parts = self._behind.pop(key), []
            while later:
                if count >= _DELTAS_AT_ONCE:
                    await pace()
                some = [pb.ChoiceDelta.FromString(later.popleft()) for _ in range(min(len(later), _DELTAS_AT_ONCE))]
                parts.append(deltas.join(some))
                count += len(some)
            batch.append((key[0], parts[0] if len(parts) == 1 else deltas.join(parts)))
        return batch
