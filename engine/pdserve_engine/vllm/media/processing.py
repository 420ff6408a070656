"""Processes those of a prompt's media items that the worker does not remember, side by side.

vLLM's renderer is given a stand-in for each file. Once it has the prompt's tokens it calls `process`, which decodes a
file only if its item is needed.
"""

import asyncio
import logging
import weakref
from collections.abc import Callable, Mapping, Sequence, Set
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm.multimodal.inputs import MultiModalKwargsItems
from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY, MediaConnector

from pdserve_engine import cache_names
from pdserve_engine.errors import ServeError, invalid
from pdserve_engine.memory import MediaMemory, Processed, Sized
from pdserve_engine.process.tasks import together
from pdserve_engine.requests.bodies import MEDIA_SCHEME
from pdserve_engine.vllm import failures
from pdserve_engine.vllm.compat.processor import Bypassed, ItemOutput, Place, ProcessorCall
from pdserve_engine.vllm.media import identity
from pdserve_engine.vllm.media.decoding import RequestMedia, on_a_thread
from pdserve_engine.vllm.media.hearing import Hearing
from pdserve_engine.vllm.media.identity import EngineMedia

logger = logging.getLogger(__name__)

# The bytes that Python spends on an item's objects, and on a token in a list.
_ITEM_BYTES, _TOKEN_BYTES = 4096, 40
# A request's other items wait undecoded, so that they neither fill the memory nor hold up other requests' items.
_ITEMS_AT_ONCE = 16

_HEARING: weakref.WeakKeyDictionary[Any, Hearing] = weakref.WeakKeyDictionary()
"""What each model is known to hear, keyed by its processor."""


@dataclass(frozen=True)
class _StandIn:
    """Stands in for a decoded file."""

    number: int
    media_io: Any


class _Identity(NamedTuple):
    """What is remembered of an item for longer than its tensors."""

    fields: Any
    updates: Sequence[Any]
    public_hash: str
    """Plain vLLM's hash of the item's content. It is empty unless the worker publishes KV events."""


class Processing:
    def __init__(
        self,
        files: RequestMedia,
        memory: MediaMemory,
        metadata_fields: Callable[[str], Set[str]],
        on_processed: Callable[[], None],
        whole: bool,
        eager: bool,
        uuids: Sequence[str] | None,
    ) -> None:
        """With `whole`, every item needs its tensors. With `eager`, the renderer cannot take stand-ins for files."""
        self._files = files
        self._memory = memory
        self._metadata_fields = metadata_fields
        self._on_processed = on_processed
        self._whole = whole
        self._eager = eager
        self._uuids = uuids
        """The caller's id of each file, or "". None unless KV events must name the items as plain vLLM would."""
        self._media_io: dict[int, Any] = {}
        self._sources: dict[Place, Any] = {}
        self._hashes: Mapping[str, Sequence[str]] = {}
        self._keys: dict[Place, str] = {}
        self._units: dict[str, list[Place]] = {}
        """The places that are processed as one, by their key in the memory: a video goes with its own sound."""
        self._found: dict[str, Processed] = {}
        self._turns = asyncio.Semaphore(_ITEMS_AT_ONCE)
        self._names: Mapping[str, Sequence[str]] = {}
        """The items' hashes in the engine."""

    async def load(self, number: int, media_io: Any) -> Any:
        self._media_io[number] = media_io
        return await self._files.load(number, media_io) if self._eager else _StandIn(number, media_io)

    async def decode_early(self, number: int) -> Any:
        """Decodes an item for a tokenizer that needs its size. The pixels are dropped, as it may be remembered."""
        return await self._files.load(number, self._media_io[number])

    async def process(self, call: ProcessorCall, data: Mapping[str, Sequence[Any]]) -> Any:
        self._call = call
        self._sources = {(kind, n): source for kind, sources in data.items() for n, source in enumerate(sources)}
        try:
            return await self._with_memory()
        except ServeError:
            raise
        except Exception as error:  # noqa: BLE001  No request fails for the memory. A caller's mistake is raised again.
            failure = error
        self._found.clear()
        heavy = any(item.modality == "video" for item in self._files.items)
        result = await self._run(heavy, call.process_together, await self._decode(list(self._sources)))
        for _ in self._files.items:
            self._on_processed()
        if not isinstance(failure, Bypassed):
            logger.warning("the media memory could not be used, so all items were processed", exc_info=failure)
        return result

    async def _with_memory(self) -> Any:
        self._hashes = await self._run_light(self._call.hashes)
        by_file: dict[Any, list[Place]] = {}
        for place, source in self._sources.items():
            by_file.setdefault(source.number if isinstance(source, _StandIn) else place, []).append(place)
        for places in by_file.values():
            key = " ".join(map(self._hash, places))
            self._units.setdefault(key, places)
            self._keys |= dict.fromkeys(places, key)
        await together([self._get(key, self._whole) for key in self._units])
        self._names = (
            self._hashes if self._uuids is None else await self._run_light(self._with_public_names, self._uuids)
        )
        items = {
            digest: ItemOutput(found.tensors.value[digest] if found.tensors else None, item.updates)
            for found in self._found.values()
            for digest, item in found.identity.value.items()
        }
        return await self._run_light(self._call.assemble, items)

    def _with_public_names(self, uuids: Sequence[str]) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {kind: [] for kind in self._hashes}
        for place, source in self._sources.items():
            own = self._hash(place)
            if isinstance(source, _StandIn) and uuids[source.number]:
                public = self._call.public_hash(place[0], None, uuids[source.number])
            else:
                public = self._found[self._keys[place]].identity.value[own].public_hash
            names[place[0]].append(cache_names.private(public, own))
        return names

    def _run(self, heavy: bool, work: Callable[..., Any], *arguments: Any) -> asyncio.Future[Any]:
        return self._run_light(work, *arguments) if self._call.only_thread else on_a_thread(heavy, work, *arguments)

    def _run_light(self, work: Callable[..., Any], *arguments: Any) -> asyncio.Future[Any]:
        """Runs quick work. Unless the processor has only one thread, the work does not wait behind any item."""
        return asyncio.get_running_loop().run_in_executor(self._call.only_thread, work, *arguments)

    def _hash(self, place: Place) -> str:
        return self._hashes[place[0]][place[1]]

    async def _get(self, key: str, whole: bool) -> None:
        self._found[key] = await self._memory.get(key, whole, lambda: self._make(self._units[key]))

    async def _decode(self, places: Sequence[Place]) -> dict[Place, Any]:
        async def one(place: Place) -> Any:
            source = self._sources[place]
            decoded = await self._files.load(source.number, source.media_io) if isinstance(source, _StandIn) else source
            if place[0] == "audio":
                await self._require_heard(place[1], *decoded)
            return decoded

        return dict(zip(places, await together([one(place) for place in places]), strict=True))

    async def _require_heard(self, number: int, wave: Any, rate: float) -> None:
        hearing, seconds = _HEARING.setdefault(self._call.processor, Hearing()), len(wave) / rate
        if window := await self._run(False, hearing.window, self._call, seconds):
            raise invalid(
                f"recording {number + 1} lasts {seconds:.1f} s, and this model hears only the first {window} s of "
                f"one: send it as several parts of at most {window} s",
                "messages",
            )

    async def _make(self, places: Sequence[Place]) -> Processed:
        heavy = any(kind == "video" for kind, _ in places)
        async with self._turns:
            decoded = await self._decode(places)
            made: dict[str, ItemOutput] = await self._run(heavy, self._call.process, decoded)
            small = {}
            for place, item in decoded.items():
                public = (
                    "" if self._uuids is None else await self._run(heavy, self._call.public_hash, place[0], item, None)
                )
                fields, updates = made[self._hash(place)]
                kept = identity.kept(fields, self._metadata_fields(place[0]))
                small[self._hash(place)] = _Identity(kept, updates, public)
        self._on_processed()
        tensors = {digest: item.fields for digest, item in made.items()}
        tokens = sum(len(update.content.full) for item in small.values() for update in item.updates)
        small_bytes = sum(identity.size(item.fields) for item in small.values()) + _TOKEN_BYTES * tokens
        return Processed(
            Sized(small, _ITEM_BYTES + small_bytes),
            Sized(tensors, _ITEM_BYTES + sum(map(identity.size, tensors.values()))),
        )

    def for_engine(self, engine_input: Any) -> EngineMedia:
        """Sends items before the first new one as identities alone, since the engine may have their KV."""
        hashes, ranges = engine_input["mm_hashes"], engine_input["mm_placeholders"]
        if not self._found:
            return EngineMedia(engine_input["mm_kwargs"], hashes, ranges)
        new = (ranges[kind][n].offset for (kind, n), key in self._keys.items() if not self._found[key].remembered)
        return self._media(ranges, min(new, default=len(engine_input["prompt_token_ids"])))

    def _media(self, ranges: Mapping[str, Sequence[Any]], cached: int) -> EngineMedia:
        """The media for the engine. Items within the first `cached` tokens go without their tensors."""
        ends = {(kind, n): ranges[kind][n].offset + ranges[kind][n].length for kind, n in self._sources}
        items: dict[str, list[Any]] = {kind: [] for kind in self._hashes}
        bare = set()
        for place, end in ends.items():
            found = self._found[self._keys[place]]
            if found.tensors and end > cached:
                items[place[0]].append(found.tensors.value[self._hash(place)])
            else:
                items[place[0]].append(found.identity.value[self._hash(place)].fields)
                bare.add(place)

        async def complete(computed: int) -> EngineMedia:
            start = min(cached, computed)
            lacking = {key for place, key in self._keys.items() if ends[place] > start and not self._found[key].tensors}
            with failures.typed():
                await together([self._get(key, whole=True) for key in lacking])
            return self._media(ranges, start)

        return EngineMedia(MultiModalKwargsItems(items), self._names, ranges, frozenset(bare), complete)


CURRENT: ContextVar[Processing] = ContextVar("processing")
"""The media of the request being rendered. vLLM builds the media connector itself, so it takes no arguments of ours."""


async def process(call: ProcessorCall, data: Mapping[str, Sequence[Any]]) -> Any:
    return await CURRENT.get().process(call, data)


async def decode_early(number: int) -> Any:
    return await CURRENT.get().decode_early(number)


@MEDIA_CONNECTOR_REGISTRY.register("pdserve")
class _Connector(MediaConnector):  # type: ignore[misc]
    async def load_from_url_async(self, url: str, media_io: Any, **_: Any) -> Any:
        return await CURRENT.get().load(int(url.removeprefix(MEDIA_SCHEME)), media_io)
