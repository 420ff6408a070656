"""Processes those of a prompt's media items that the worker does not remember, side by side.

vLLM's renderer is given a stand-in for each file. Once it has the prompt's tokens it calls `process`, which decodes a
file only if its item is needed.
"""

import asyncio
import logging
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm.multimodal.inputs import MultiModalKwargsItems
from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY, MediaConnector

from pdserve_engine import cache_names, progress
from pdserve_engine.errors import ServeError, invalid
from pdserve_engine.memory import MediaMemory, Processed, Sized
from pdserve_engine.process.tasks import together
from pdserve_engine.requests.bodies import MEDIA_SCHEME
from pdserve_engine.requests.overflow import Overflow
from pdserve_engine.vllm import failures
from pdserve_engine.vllm.compat.processor import Bypassed, ItemOutput, Place, ProcessorCall
from pdserve_engine.vllm.media import identity
from pdserve_engine.vllm.media.decoding import RequestMedia
from pdserve_engine.vllm.media.fit import MARGIN
from pdserve_engine.vllm.media.hearing import Hearing
from pdserve_engine.vllm.media.identity import EngineMedia

logger = logging.getLogger(__name__)

# The bytes that Python spends on an item's objects, and on a token in a list.
_ITEM_BYTES, _TOKEN_BYTES = 4096, 40
# A request's other items wait outside the worker's queues, so that they do not hold up their tenant's other requests.
_ITEMS_AT_ONCE = 16
# Few models keep more pixels than this for a token.
_TOKEN_PIXELS = 32 * 32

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
        context: int | None,
    ) -> None:
        """With `whole`, every item needs its tensors. With `eager`, the renderer cannot take stand-ins for files.

        `context` is the length that the prompt has to fit. With None, the prompt is only counted and keeps no tensors.
        """
        self._files = files
        self._turns = files.turns
        self._context = context
        self._tokens = 0
        """A lower bound on the tokens of the items that this request has processed."""
        self._first_load = asyncio.Lock()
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
        self._at_once = asyncio.Semaphore(_ITEMS_AT_ONCE)
        self._measuring = asyncio.Semaphore(_ITEMS_AT_ONCE)
        self._names: Mapping[str, Sequence[str]] = {}
        """The items' hashes in the engine."""

    async def load(self, number: int, media_io: Any) -> Any:
        self._media_io[number] = media_io
        if not self._eager:
            return _StandIn(number, media_io)
        async with self._first_load:
            if not self._turns.keeps:
                await self._keep_all(number, media_io)
        return await self._files.load(number, media_io)

    async def _keep_all(self, number: int, media_io: Any) -> None:
        """Takes room for a request whose files all stay decoded. One with mixed kinds of media takes all there is."""
        items = self._files.items
        alike = [_StandIn(n, media_io) for n, item in enumerate(items) if item.modality == items[number].modality]
        pixels = max(await self._pixels(alike), self._memory.decoded.size * (len(alike) < len(items)))
        await self._turns.keep(self._processed(pixels), decoded=pixels)

    async def decode_early(self, number: int, use: Callable[[Any], Any]) -> Any:
        """Decodes an item for a tokenizer that needs its size. The pixels are dropped, as it may be remembered."""
        media_io = self._media_io[number]
        async with self._turns.decoding(await self._pixels([_StandIn(number, media_io)])):
            return await self._run(False, use, await self._files.load(number, media_io))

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
        pixels = await self._pixels(self._sources.values())
        await self._turns.keep(self._processed(pixels))
        async with self._turns.decoding(pixels):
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
        new = [places for key, places in self._units.items() if not self._memory.find(key, self._whole)]
        pixels = await self._pixels(self._sources[place] for places in new for place in places)
        await self._turns.keep(self._processed(pixels))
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

    async def _pixels(self, sources: Iterable[Any]) -> int:
        """Measures the sources that are yet to be decoded, and adds up their pixels."""

        async def measure(source: _StandIn) -> int:
            async with self._measuring:
                return (await self._files.measure(source.number, source.media_io)).pixels

        return sum(await together([measure(source) for source in sources if isinstance(source, _StandIn)]))

    def _processed(self, decoded: int) -> int:
        """About how many of the decoded pixels the request keeps as tensors, at most."""
        return min(decoded, (self._context or 0) * _TOKEN_PIXELS)

    async def _run(self, heavy: bool, work: Callable[..., Any], *arguments: Any) -> Any:
        return await self._turns.run(self._turns.pools.processing(heavy), work, *arguments)

    async def _run_light(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Runs quick work. Unless the processor has only one thread, the work does not wait behind any item."""
        only = self._turns.pools.only
        return await (self._turns.run(only, work, *arguments) if only else progress.run_on(None, work, *arguments))

    def _hash(self, place: Place) -> str:
        return self._hashes[place[0]][place[1]]

    async def _get(self, key: str, whole: bool) -> None:
        found = await self._memory.get(key, whole, lambda: self._make(self._units[key]))
        self._found[key] = found if self._context else Processed(found.identity, None, found.remembered)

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
        async with self._at_once, self._turns.decoding(await self._pixels(self._sources[place] for place in places)):
            # Not every model's tokens can be told from the headers. This bounds the tensors of the others' requests.
            if self._context and self._tokens >= self._context * MARGIN:
                raise Overflow(self._tokens, self._context).refusal(exact=False)
            item = await self._process(places)
        self._on_processed()
        return item

    async def _process(self, places: Sequence[Place]) -> Processed:
        heavy, decoded = any(kind == "video" for kind, _ in places), await self._decode(places)
        made: dict[str, ItemOutput] = await self._run(heavy, self._call.process, decoded)
        small = {}
        for place, item in decoded.items():
            public = "" if self._uuids is None else await self._run(heavy, self._call.public_hash, place[0], item, None)
            fields, updates = made[self._hash(place)]
            kept = identity.kept(fields, self._metadata_fields(place[0]))
            small[self._hash(place)] = _Identity(kept, updates, public)
        # An item's updates are alternatives, and a video's may cover its sound.
        lengths = (len(update.content.full) for item in small.values() for update in item.updates)
        self._tokens += min(lengths, default=0)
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


async def decode_early(number: int, use: Callable[[Any], Any]) -> Any:
    return await CURRENT.get().decode_early(number, use)


@MEDIA_CONNECTOR_REGISTRY.register("pdserve")
class _Connector(MediaConnector):  # type: ignore[misc]
    async def load_from_url_async(self, url: str, media_io: Any, **_: Any) -> Any:
        return await CURRENT.get().load(int(url.removeprefix(MEDIA_SCHEME)), media_io)
