"""Processes those of a prompt's media items that the worker does not remember, side by side.

vLLM's renderer is given a stand-in for each file. Once it has the prompt's tokens it calls `process`, which decodes a
file only if its item is needed.
"""

import asyncio
import logging
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY, MediaConnector

from pdserve_engine import cache_names, progress
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_engine.memory import MediaMemory, Processed
from pdserve_engine.process.tasks import Background, together
from pdserve_engine.protocol import Aids
from pdserve_engine.requests.bodies import MEDIA_SCHEME
from pdserve_engine.requests.overflow import Overflow
from pdserve_engine.vllm import failures
from pdserve_engine.vllm.compat.processor import Bypassed, ItemOutput, Place, ProcessorCall
from pdserve_engine.vllm.media import beginning, identity, packing
from pdserve_engine.vllm.media.decoding import RequestMedia
from pdserve_engine.vllm.media.fit import MARGIN
from pdserve_engine.vllm.media.hearing import Hearing
from pdserve_engine.vllm.media.identity import EngineMedia
from pdserve_engine.vllm.media.items import Items
from pdserve_engine.vllm.media.stored import Stored

logger = logging.getLogger(__name__)

# A request's other items wait outside the worker's queues, so that they do not hold up their tenant's other requests.
_ITEMS_AT_ONCE = 16
# With no more items than cores at work, the first ones are ready soonest.
_PROCESSED_AT_ONCE = max(2, min(_ITEMS_AT_ONCE, len(os.sched_getaffinity(0))))
# Few models keep more pixels than this for a token.
_TOKEN_PIXELS = 32 * 32

_HEARING: weakref.WeakKeyDictionary[Any, Hearing] = weakref.WeakKeyDictionary()
"""What each model is known to hear, keyed by its processor."""


class Begun(ServeError):
    """Ends a rendering that has only the first of its files, once it has done what it can."""

    def __init__(self) -> None:
        super().__init__(Kind.MEDIA_NEEDED, "the rest of the media is still being fetched")


@dataclass(frozen=True)
class Setup:
    """What all of a worker's renderings share."""

    memory: MediaMemory
    stored: Stored | None
    metadata_fields: Callable[[str], Set[str]]
    eager: bool
    """The renderer cannot take stand-ins for files."""


@dataclass(frozen=True)
class _StandIn:
    """Stands in for a decoded file."""

    number: int
    media_io: Any


class Processing:
    def __init__(
        self,
        setup: Setup,
        files: RequestMedia,
        on_processed: Callable[[], None],
        aids: Aids,
        whole: bool,
        uuids: Sequence[str] | None,
        context: int | None,
    ) -> None:
        """With `whole`, every item needs the processor's own tensors. A file with no data is still being fetched.

        `context` is the length that the prompt has to fit. With None, the prompt is only counted and keeps no tensors.
        """
        self.items: Items | None = None
        """None unless the items have gone through the memory."""
        self._files = files
        self._turns = files.turns
        self._context = context
        self._tokens = 0
        """A lower bound on the tokens of the items that this request has processed."""
        self._first_load = asyncio.Lock()
        self._setup = setup
        self._memory = setup.memory
        self._on_processed = on_processed
        self._aids = aids
        self._whole = whole
        self._uuids = uuids
        """The caller's id of each file, or "". None unless KV events must name the items as plain vLLM would."""
        self._media_io: dict[int, Any] = {}
        self._sources: dict[Place, Any] = {}
        self._at_once = asyncio.Semaphore(_PROCESSED_AT_ONCE)
        self._measuring = asyncio.Semaphore(_ITEMS_AT_ONCE)

    async def load(self, number: int, media_io: Any) -> Any:
        self._media_io[number] = media_io
        if not self._setup.eager:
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
        self.items = None
        if not all(item.data for item in self._files.items):
            raise Begun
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
        by_file: dict[Any, list[Place]] = {}
        for place, source in self._sources.items():
            by_file.setdefault(source.number if isinstance(source, _StandIn) else place, []).append(place)

        async def make_whole(keys: Set[str]) -> None:
            with failures.typed():
                await together([self._get(items, key, whole=True) for key in keys])

        self.items = items = Items(await self._run_light(self._call.hashes), by_file.values(), make_whole)
        await self._get_all(items)
        if self._whole and items.has_embeddings():
            raise Bypassed
        if self._uuids is not None:
            items.names = await self._run_light(self._with_public_names, items, self._uuids)
        return await self._run_light(self._call.assemble, items.outputs())

    def _is_here(self, place: Place) -> bool:
        source = self._sources[place]
        return not isinstance(source, _StandIn) or bool(self._files.items[source.number].data)

    async def _get_all(self, items: Items) -> None:
        keys = [key for key, places in items.units.items() if self._is_here(places[0])]
        if stored := self._setup.stored:
            await together([self._recall(stored, key) for key in keys if not self._memory.find(key, False)])
        new = [items.units[key] for key in keys if not self._memory.find(key, self._whole)]
        pixels = await self._pixels(self._sources[place] for places in new for place in places)
        await self._turns.keep(self._processed(pixels))
        early = self._aids.early if self._uuids is None else None
        start = early and beginning.Beginning(early, self._call, items, self._run_light)

        async def get(key: str) -> None:
            await self._get(items, key, self._whole)
            if start and not items.found[key].remembered:
                start.advanced.set()

        async with Background() as tasks:
            if start and new:
                tasks.spawn(start.follow())
            await together([get(key) for key in keys])
        beginning.note_samples(self._call, items)
        if len(keys) < len(items.units):
            await (start.compute() if start else asyncio.sleep(0))
            raise Begun

    async def _recall(self, stored: Stored, key: str) -> None:
        if found := await stored.identities(key):
            self._memory.identities.keep(key, packing.sized(found))
        self._memory.on_stored("identity", bool(found))

    def _with_public_names(self, items: Items, uuids: Sequence[str]) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {kind: [] for kind in items.hashes}
        for place, source in self._sources.items():
            own = items.hash(place)
            if isinstance(source, _StandIn) and uuids[source.number]:
                public = self._call.public_hash(place[0], None, uuids[source.number])
            else:
                public = items.found[items.keys[place]].identity.value[own].public_hash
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

    async def _get(self, items: Items, key: str, whole: bool) -> None:
        found = await self._memory.get(key, whole, lambda: self._make(items, key))
        items.found[key] = found if self._context else Processed(found.identity, None, found.remembered)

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

    async def _make(self, items: Items, key: str) -> Processed:
        """Takes the first of these that has the item: the folder, an encoder, and the processor here."""
        stored, known = self._setup.stored, self._memory.find(key, False)
        if stored and known and not self._whole:
            item = await stored.encoded(known.identity.value)
            self._memory.on_stored("embeddings", bool(item))
            if item:
                return item
        pixels = await self._pixels(self._sources[place] for place in items.units[key])
        if not (item := await self._from_an_encoder(items, key, pixels)):
            async with self._at_once, self._turns.decoding(pixels):
                self._require_room()
                item = await self._process(items, items.units[key])
            self._on_processed()
        # An item's updates are alternatives, and a video's may cover its sound.
        lengths = (len(update.content.full) for each in item.identity.value.values() for update in each.updates)
        self._tokens += min(lengths, default=0)
        if stored:
            stored.keep(key, item.identity.value)
        return item

    def _require_room(self) -> None:
        """Not every model's tokens can be told from the headers. This bounds the tensors of the others' requests."""
        if self._context and self._tokens >= self._context * MARGIN:
            raise Overflow(self._tokens, self._context).refusal(exact=False)

    async def _from_an_encoder(self, items: Items, key: str, pixels: int) -> Processed | None:
        source = self._sources[items.units[key][0]]
        if not (self._aids.encode and isinstance(source, _StandIn)):
            return None
        async with self._measuring:
            self._require_room()
            reply = await self._aids.encode(self._files.items[source.number], pixels)
        if not reply:
            return None
        # An item's hash covers its file and every option that affects it.
        if (made := packing.unpack(reply.identity)).keys() != set(key.split()):
            logger.warning("an encoder has processed an item in another way, so it is processed again here")
            return None
        if self._uuids is not None and not all(each.public_hash for each in made.values()):
            made = {name: each._replace(public_hash=name) for name, each in made.items()}
        if self._setup.stored:
            self._setup.stored.keep_embeddings(reply.embeddings)
        return packing.encoded(made, reply.embeddings)

    async def _process(self, items: Items, places: Sequence[Place]) -> Processed:
        heavy, decoded = any(kind == "video" for kind, _ in places), await self._decode(places)
        made: dict[str, ItemOutput] = await self._run(heavy, self._call.process, decoded)
        small = {}
        for place, item in decoded.items():
            public = "" if self._uuids is None else await self._run(heavy, self._call.public_hash, place[0], item, None)
            fields, updates = made[items.hash(place)]
            kept = identity.kept(fields, self._setup.metadata_fields(place[0]))
            small[items.hash(place)] = packing.Identity(kept, updates, public)
        return packing.processed(small, {name: item.fields for name, item in made.items()})

    def for_engine(self, engine_input: Any) -> EngineMedia:
        ranges, early = engine_input["mm_placeholders"], self._aids.early
        if not self.items:
            return EngineMedia(engine_input["mm_kwargs"], engine_input["mm_hashes"], ranges)
        return self.items.for_engine(ranges, len(engine_input["prompt_token_ids"]), early.tokens if early else 0)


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
