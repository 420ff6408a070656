"""The scripted engine's KV: a prefix cache, held blocks with a lease, and a side channel that settles them."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Iterator

from pdserve_engine.config import EngineConfig
from pdserve_engine.types import Job, Transfer

BLOCK_SIZE = 16
HELD, LATE, GONE = b"held", b"late", b"gone"
_MOST_CACHED_BLOCKS = 1 << 18


def _start(job: Job) -> int:
    """A scripted prompt has all of its media at its start."""
    return hash((job.prompt.plan.cache_salt, job.prompt.plan.adapter, job.prompt.media))


def _prefixes(job: Job) -> Iterator[tuple[int, int]]:
    """The length and the hash of each of the job's beginnings that can be cached."""
    token_ids = job.token_ids
    yield 0, (prefix := _start(job))
    for end in range(BLOCK_SIZE, len(token_ids), BLOCK_SIZE):
        yield end, (prefix := hash((prefix, *token_ids[end - BLOCK_SIZE : end])))


class ScriptedCache:
    def __init__(self, config: EngineConfig, blocks: int) -> None:
        self._config = config
        self._most_cached = min(blocks, _MOST_CACHED_BLOCKS)
        self._server: asyncio.Server | None = None
        self._prefixes: set[int] = set()
        self._held: dict[str, tuple[int, asyncio.TimerHandle]] = {}
        self.outcomes: Counter[str] = Counter()
        """How often KV was held ("hold"), settled in each way, or settled "again"."""

    @property
    def blocks_held(self) -> int:
        return sum(blocks for blocks, _ in self._held.values())

    def remember(self, job: Job) -> int:
        """Caches the job's prompt, and returns how much of it was cached before."""
        if len(self._prefixes) > self._most_cached:
            self._prefixes.clear()
        cached = 0
        for end, prefix in _prefixes(job):
            if prefix in self._prefixes:
                cached = end
            self._prefixes.add(prefix)
        return cached

    def has(self, job: Job, tokens: int) -> bool:
        return all(prefix in self._prefixes for end, prefix in _prefixes(job) if end <= tokens)

    def has_media(self, job: Job) -> bool:
        return _start(job) in self._prefixes

    def forget(self) -> None:
        self._prefixes.clear()

    def hold(self, key: str, tokens: int) -> None:
        lease = asyncio.get_running_loop().call_later(self._config.lease_seconds, self.settle, key, "expire")
        self._held[key] = (-(-tokens // BLOCK_SIZE), lease)
        self.outcomes["hold"] += 1

    def settle(self, key: str, outcome: str) -> bool:
        held = self._held.pop(key, None)
        if held:
            held[1].cancel()
        self.outcomes[outcome if held else "again"] += 1
        return held is not None

    async def listen(self) -> None:
        self._server = await asyncio.start_server(self._answer, self._config.kv_host, self._config.kv_port)

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            outcome, key, expires = (await reader.readline()).decode().split()
            if outcome == "read" and time.perf_counter() > float(expires):
                self.settle(key, "release")
                writer.write(LATE)
            else:
                writer.write(HELD if self.settle(key, outcome) else GONE)

    def close(self) -> None:
        if self._server:
            self._server.close()
        for _, lease in self._held.values():
            lease.cancel()


async def ask(outcome: str, transfer: Transfer) -> bytes:
    """Settles KV on the engine that holds it, which judges by its own clock whether a read is late."""
    try:
        reader, writer = await asyncio.open_connection(transfer.params["host"], transfer.params["port"])
        with contextlib.closing(writer):
            writer.write(f"{outcome} {transfer.params['key']} {transfer.held_since + transfer.seconds}\n".encode())
            return await reader.read()
    except OSError:
        return GONE
