"""What a worker remembers of the media that it has processed."""

import asyncio
from collections.abc import Awaitable, Callable
from operator import attrgetter
from typing import Any, TypeVar

from cachetools import LRUCache
from msgspec import Struct

from pdserve_engine import limits, progress
from pdserve_engine.budget import Budget

K = TypeVar("K")
V = TypeVar("V")

# Each kind of thing has its own share of the memory, so that large ones cannot push out small ones.
SHARES = {"tensors": 0.70, "files": 0.25, "identities": 0.04, "names": 0.01}
# A processed pixel takes about half the memory of one that is being processed, and most processors keep few of them.
_PROCESSED_PER_DECODED = 4
# One part in this many of a budget is its reserve for small items.
_RESERVE_PARTS = 5


class Shelf(LRUCache[K, V]):
    """An LRU cache with one kind's share of the memory. Values have a `size` in bytes; too large a one is not kept."""

    def __init__(self, kind: str, memory_bytes: int) -> None:
        super().__init__(int(memory_bytes * SHARES[kind]), attrgetter("size"))
        self.kind = kind

    def keep(self, key: K, value: V) -> None:
        self.pop(key, None)
        if self.getsizeof(value) <= self.maxsize:
            self[key] = value


class Sized(Struct, frozen=True):
    """A value, with the bytes that it counts for."""

    value: Any
    size: int


class Processed(Struct, frozen=True):
    """One processed media item, in the engine's own forms."""

    identity: Sized
    """The small part of the item, which is enough to place it in a prompt and to reuse its KV."""
    tensors: Sized | None
    """The tensors that the item's KV is computed from. None once they have been evicted."""
    remembered: bool = False
    """Whether an earlier request had this item, so that the engine may have its KV."""


class MediaMemory:
    """Processed items, by a key that covers their content and the processor's options."""

    def __init__(self, size: int, pixels: int = limits.WORKER_PIXELS) -> None:
        self.size = size
        self.decoded = Budget(pixels, pixels // _RESERVE_PARTS)
        """The pixels of the items that are being decoded or processed."""
        self.processed = Budget(pixels * _PROCESSED_PER_DECODED, pixels * _PROCESSED_PER_DECODED // _RESERVE_PARTS)
        """The pixels of the new items that open requests hold as tensors, whether or not those are remembered."""
        self.on_video: Callable[[str], None] = lambda way: None
        """A callback that is told, on any thread, whether a video was decoded `sparse` or `whole`."""
        self.on_stored: Callable[[str, bool], None] = lambda kind, found: None
        """A callback that is told whether the folder had an item's `identity`, or its `embeddings`."""
        self.identities: Shelf[str, Sized] = Shelf("identities", size)
        self.tensors: Shelf[str, Sized] = Shelf("tensors", size)
        self._making: dict[str, asyncio.Future[Processed | None]] = {}

    def find(self, key: str, whole: bool) -> Processed | None:
        """Returns a remembered item, or None. With `whole`, an item whose tensors were evicted does not count."""
        identity, tensors = self.identities.get(key), self.tensors.get(key)
        return Processed(identity, tensors, remembered=True) if identity and (tensors or not whole) else None

    def clear(self) -> None:
        self.identities.clear()
        self.tensors.clear()

    async def get(self, key: str, whole: bool, process: Callable[[], Awaitable[Processed]]) -> Processed:
        """Requests that want one item at the same time share one `process`. If that fails, the next tries its own."""
        while not (item := self.find(key, whole)):
            if key not in self._making:
                return await self._make(key, process)
            with progress.waiting():
                if item := await asyncio.shield(self._making[key]):
                    break
        return item

    async def _make(self, key: str, process: Callable[[], Awaitable[Processed]]) -> Processed:
        item, self._making[key] = None, asyncio.get_running_loop().create_future()
        try:
            item = await process()
        finally:
            self._making.pop(key).set_result(item)
        assert item.tensors
        self.identities.keep(key, item.identity)
        self.tensors.keep(key, item.tensors)
        return item
