"""The identities and embeddings in `--kv-cache-dir`, by which a worker answers about media without decoding it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

from pdserve_engine import progress
from pdserve_engine.folder import Folder
from pdserve_engine.memory import Processed
from pdserve_engine.process.threads import Threads
from pdserve_engine.vllm.compat.core import embeddings
from pdserve_engine.vllm.media import packing
from pdserve_engine.vllm.media.packing import Identities

T = TypeVar("T")

_THREADS = 4
# Embeddings take memory while they wait for the disk.
_MOST_WAITING = 32
# How long a request waits for an identity, and for embeddings, which are large.
_IDENTITY_SECONDS, _EMBEDDINGS_SECONDS = 0.5, 3
_CLEAR_SECONDS = 20


def _name(key: str) -> bytes:
    return f"identity {key}".encode()


class Stored:
    """A read that is slow is a miss, and no request waits for a write. The engine writes its own embeddings."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._threads = Threads(_THREADS, "stored-read")
        self._writers = Threads(1, "stored-write")

    async def _within(self, seconds: float, work: Callable[[], T | None]) -> T | None:
        if not self._threads.is_stuck():
            with contextlib.suppress(TimeoutError), progress.excused(seconds):
                return await asyncio.wait_for(asyncio.wrap_future(self._threads.submit(work)), seconds)
        return None

    async def identities(self, key: str) -> Identities | None:
        def read() -> Identities | None:
            return packing.unpack(data) if (data := self._folder.read(_name(key))) else None

        return await self._within(_IDENTITY_SECONDS, read)

    async def encoded(self, items: Identities) -> Processed | None:
        def read() -> Processed | None:
            found = {name: data for name in items if (data := self._folder.read(embeddings.key(name)))}
            return packing.encoded(items, found) if len(found) == len(items) else None

        return await self._within(_EMBEDDINGS_SECONDS, read)

    def keep(self, key: str, items: Identities) -> None:
        def write() -> None:
            with contextlib.suppress(packing.Unpackable):
                self._folder.write(_name(key), packing.pack(items))

        if not self._writers.is_stuck():
            self._writers.submit(write)

    def keep_embeddings(self, packed: Mapping[str, bytearray | memoryview]) -> None:
        """Those that have come from an encoder."""

        def write() -> None:
            for name, data in packed.items():
                self._folder.write(embeddings.key(name), data)

        if self._writers.waiting < _MOST_WAITING:
            self._writers.submit(write)

    async def clear(self, on_ranks: Callable[[], Awaitable[bool]]) -> bool:
        """Returns whether the folder has been emptied in time, here and then on the hosts of the engine's ranks."""
        if not self._writers.is_stuck():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CLEAR_SECONDS):
                    return await asyncio.wrap_future(self._writers.submit(self._folder.clear)) and await on_ranks()
        return False
