"""Which workers are thought to have which prefixes cached. It needs no KV events: it follows what each has computed."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from cachetools import LRUCache

from pdserve.router.scheduling.prefix_hashes import PrefixHash, PrefixHashes

K = TypeVar("K", bound=Hashable)

# This many hashes, over all workers, take about 50 MB.
_MOST_HASHES = 1 << 18
_USES_COUNTED = 4096


@dataclass
class _Cache:
    bit: int
    capacity: int
    written: int = 0
    """The tokens that the worker has ever added to its cache."""
    used_at: OrderedDict[int, int] = field(default_factory=OrderedDict)
    """The value of `written` at each prefix's last use, oldest first."""


@dataclass
class PrefixHits(Generic[K]):
    """What the workers have of one prompt."""

    longest: dict[K, PrefixHash]
    """The longest beginning on each."""
    media: dict[K, int]
    """How many of its items each remembers."""


class PrefixIndex(Generic[K]):
    """As in the engine, a prefix is evicted once a whole cache of newer tokens has been written since its last use."""

    def __init__(self) -> None:
        self._caches: dict[K, _Cache] = {}
        self._by_bit: dict[int, K] = {}
        self._holders: dict[int, int] = {}
        """For each hash, a bit for each worker that has it."""
        self._uses: LRUCache[int, int] = LRUCache(_USES_COUNTED)

    def add(self, worker: K, capacity: int) -> None:
        """Starts with nothing cached, also for a worker that it knows."""
        self.remove(worker)
        bit = next(1 << place for place in range(len(self._by_bit) + 1) if 1 << place not in self._by_bit)
        self._caches[worker], self._by_bit[bit] = _Cache(bit, capacity), worker

    def remove(self, worker: K) -> None:
        if cache := self._caches.pop(worker, None):
            while cache.used_at:
                self._evict(cache)
            del self._by_bit[cache.bit]

    def _evict(self, cache: _Cache) -> None:
        self._drop(cache, next(iter(cache.used_at)))

    def _drop(self, cache: _Cache, value: int) -> None:
        del cache.used_at[value]
        if rest := self._holders[value] & ~cache.bit:
            self._holders[value] = rest
        else:
            del self._holders[value]

    def note(self, worker: K, values: Iterable[int], new_tokens: int) -> None:
        if not (cache := self._caches.get(worker)):
            return
        used_at, holders = cache.used_at, self._holders
        cache.written += new_tokens
        for value in values:
            used_at[value] = cache.written
            used_at.move_to_end(value)
            holders[value] = holders.get(value, 0) | cache.bit
        oldest, most = cache.written - cache.capacity, _MOST_HASHES // len(self._caches)
        while used_at and (len(used_at) > most or next(iter(used_at.values())) < oldest):
            self._evict(cache)

    def lacking(self, worker: K, values: Iterable[int]) -> list[int]:
        cache = self._caches.get(worker)
        return [value for value in values if value not in cache.used_at] if cache else []

    def forget(self, worker: K, values: Iterable[int]) -> None:
        if cache := self._caches.get(worker):
            for value in cache.used_at.keys() & values:
                self._drop(cache, value)

    def _workers(self, bits: int) -> Iterator[K]:
        while bits:
            yield self._by_bit[lowest := bits & -bits]
            bits ^= lowest

    def find(self, hashes: PrefixHashes) -> PrefixHits[K]:
        hits: PrefixHits[K] = PrefixHits({}, {})
        found = 0
        for prefix in () if hashes.scored else reversed(hashes.beginnings):
            if more := self._holders.get(prefix.value, 0) & ~found:
                found |= more
                hits.longest |= dict.fromkeys(self._workers(more), prefix)
        for value in hashes.media:
            for worker in self._workers(self._holders.get(value, 0)):
                hits.media[worker] = hits.media.get(worker, 0) + 1
        return hits

    def used(self, prefix: PrefixHash) -> None:
        """A prompt has gone to a worker that had it cached up to this prefix."""
        self._uses[prefix.value] = self.uses(prefix) + 1

    def uses(self, prefix: PrefixHash) -> int:
        return self._uses.get(prefix.value, 0)
