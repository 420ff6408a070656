"""A prompt's media items, what has been made of each so far, and the form in which the engine gets them."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence, Set
from typing import Any

from vllm.multimodal.inputs import MultiModalKwargsItems

from pdserve_engine.memory import Processed
from pdserve_engine.vllm.compat.core import embeddings
from pdserve_engine.vllm.compat.processor import ItemOutput, Place
from pdserve_engine.vllm.media.identity import EngineMedia

Ranges = Mapping[str, Sequence[Any]]
"""Where each item lies in the prompt, by modality."""


class Items:
    def __init__(
        self,
        hashes: Mapping[str, Sequence[str]],
        files: Iterable[list[Place]],
        make_whole: Callable[[Set[str]], Awaitable[None]],
    ) -> None:
        """`files` has each file's places. `make_whole` finds the given keys again, with their tensors."""
        self.hashes = hashes
        self.names = hashes
        """The items' hashes in the engine."""
        self.keys: dict[Place, str] = {}
        """Each item's key in the media memory."""
        self.units: dict[str, list[Place]] = {}
        """The places that are processed as one, by their key: a video goes with its own sound."""
        self.found: dict[str, Processed] = {}
        self._make_whole = make_whole
        for places in files:
            key = " ".join(map(self.hash, places))
            self.units.setdefault(key, places)
            self.keys |= dict.fromkeys(places, key)

    def hash(self, place: Place) -> str:
        return self.hashes[place[0]][place[1]]

    def outputs(self) -> dict[str, ItemOutput]:
        """The items that have been found, by their hashes."""
        return {
            name: ItemOutput(found.tensors.value[name] if found.tensors else None, item.updates)
            for found in self.found.values()
            for name, item in found.identity.value.items()
        }

    def has_embeddings(self) -> bool:
        return any(embeddings.FIELD in (output.fields or ()) for output in self.outputs().values())

    def for_engine(self, ranges: Ranges, length: int, computed: int) -> EngineMedia:
        """The items in `ranges`. Those before the first new one go as identities, since the engine may have their KV.

        So do those within the first `computed` tokens, but for the last: its end may lie in a block that is not full.
        """
        places = self._places(ranges)
        new = (ranges[kind][n].offset for kind, n in places if not self.found[self.keys[kind, n]].remembered)
        ends = (end for end in self._ends(ranges).values() if end <= computed)
        return self._media(ranges, max(min(new, default=length), max(ends, default=0) - 1))

    def _places(self, ranges: Ranges) -> list[Place]:
        return sorted(place for place in self.keys if place[1] < len(ranges.get(place[0], ())))

    def _ends(self, ranges: Ranges) -> dict[Place, int]:
        return {(kind, n): ranges[kind][n].offset + ranges[kind][n].length for kind, n in self._places(ranges)}

    def _media(self, ranges: Ranges, cached: int) -> EngineMedia:
        """Items within the first `cached` tokens go without their tensors."""
        ends, bare, encoded = self._ends(ranges), set(), set()
        items: dict[str, list[Any]] = {kind: [] for kind in ranges}
        for place, end in ends.items():
            found = self.found[self.keys[place]]
            if found.tensors and end > cached:
                items[place[0]].append(item := found.tensors.value[self.hash(place)])
                encoded |= {place} if embeddings.FIELD in item else set()
            else:
                items[place[0]].append(found.identity.value[self.hash(place)].fields)
                bare.add(place)

        async def complete(computed: int) -> EngineMedia:
            start = min(cached, computed)
            needed = (self.keys[place] for place, end in ends.items() if end > start)
            await self._make_whole({key for key in needed if not self.found[key].tensors})
            return self._media(ranges, start)

        names = {kind: self.names[kind][: len(some)] for kind, some in items.items()}
        return EngineMedia(MultiModalKwargsItems(items), names, ranges, frozenset(bare), complete, frozenset(encoded))
