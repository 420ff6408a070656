"""Which prefixes are thought to be in the workers' RAM and on their disks, and what loading them would cost."""

from collections.abc import Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

from pdserve.router.scheduling.prefix_hashes import PrefixHash, PrefixHashes
from pdserve.router.scheduling.prefix_index import PrefixIndex
from pdserve_proto.v1 import worker_pb2 as wb

K = TypeVar("K", bound=Hashable)

# Until a worker has timed a tier, a token's load is taken to cost this share of computing it.
_UNTIMED_SHARES = {"ram": 0.1, "disk": 0.5}
_MOST_IDLE_FOLDERS = 64


class Stored(NamedTuple):
    """The longest beginning of a prompt in one of a worker's tiers."""

    prefix: PrefixHash
    share: float
    """The time to load a token, as a share of the time to compute it."""


class TierIndex(Generic[K]):
    """A folder is known by its id, so all of its workers share what it has, and it outlives them."""

    def __init__(self) -> None:
        self._index: PrefixIndex[Hashable] = PrefixIndex()
        self._tiers: dict[K, dict[Hashable, float]] = {}
        """Each worker's tiers, fastest first, with the share of each."""
        self._sizes: dict[Hashable, int] = {}

    def update(self, worker: K, tiers: Sequence[wb.Tier], token_seconds: float, emptied: bool) -> None:
        """`token_seconds` is the worker's time to compute a token."""
        own: dict[Hashable, float] = {}
        for tier in tiers:
            key = tier.id or (worker, tier.name)
            own[key] = min(1, tier.token_seconds / token_seconds or _UNTIMED_SHARES.get(tier.name, 1))
            if emptied or self._sizes.get(key) != tier.size_tokens:
                self._sizes[key] = tier.size_tokens
                self._index.add(key, tier.size_tokens)
        if own:
            self._tiers[worker] = own

    def leave(self, worker: K) -> None:
        self._tiers.pop(worker, None)
        idle = [key for key in self._sizes if not any(key in own for own in self._tiers.values())]
        folders = [key for key in idle if isinstance(key, str)]
        for key in {*idle} - {*folders[-_MOST_IDLE_FOLDERS:]}:
            del self._sizes[key]
            self._index.remove(key)

    def note(self, worker: K, values: Sequence[int], new_tokens: int) -> None:
        for key in self._tiers.get(worker, ()):
            self._index.note(key, values, new_tokens)

    def find(self, hashes: PrefixHashes) -> dict[K, tuple[Stored, ...]]:
        if not (self._tiers and (longest := self._index.find(hashes).longest)):
            return {}
        return {
            worker: found
            for worker, own in self._tiers.items()
            if (found := tuple(Stored(longest[key], share) for key, share in own.items() if key in longest))
        }
