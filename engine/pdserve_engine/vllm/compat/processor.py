"""Runs a model's media processor on some of a prompt's items, through the cache that vLLM lets a caller pass."""

import logging
from collections.abc import Awaitable, Callable, Container, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from vllm.multimodal.parse import parse_mm_uuids
from vllm.multimodal.processing import ProcessorInputs, TimingContext
from vllm.utils.torch_utils import set_default_torch_num_threads

from pdserve_engine.vllm.compat import copies

logger = logging.getLogger(__name__)

_COMPONENTS = ("image_processor", "video_processor", "feature_extractor", "audio_processor")

Place = tuple[str, int]
"""A modality, and an item's number among those of that modality."""


class ItemOutput(NamedTuple):
    fields: Any
    """The item's tensors, or None where they have been left out."""
    updates: Sequence[Any]
    """The changes that the item makes to the prompt's tokens."""


@dataclass
class _Cache:
    """A stand-in for vLLM's cache. It claims to have every item but the `missing` ones, and collects those."""

    modalities: list[str]
    known: Mapping[str, ItemOutput]
    missing: Container[Place] = ()
    made: dict[str, ItemOutput] = field(default_factory=dict)
    used: bool = False

    def is_cached(self, hashes: Sequence[str]) -> list[bool]:
        modality, self.used = self.modalities.pop(0), True
        return [(modality, number) not in self.missing for number in range(len(hashes))]

    def get_and_update_item(self, made: Any, digest: str) -> ItemOutput:
        if made is None:
            return self.known.get(digest, ItemOutput(None, ()))
        return self.made.setdefault(digest, ItemOutput(*made))

    def get_cached_item(self, digest: str) -> None:
        """Does nothing. From 0.35 on, vLLM calls this to keep an item from being evicted."""

    def touch_sender_cache_item(self, digest: str) -> None:
        pass

    def release_sender_touches(self) -> None:
        pass


class Bypassed(Exception):
    """The model processes this prompt's items together, since each depends on the others."""


@dataclass(frozen=True)
class ProcessorCall:
    """One prompt's arguments for the processor. Its methods block."""

    processor: Any
    token_ids: list[int]
    uuids: Mapping[str, Sequence[str | None]]
    processor_options: Mapping[str, Any]
    reading_options: Mapping[str, Any]

    def hashes(self) -> Mapping[str, Sequence[str]]:
        """vLLM's names for the items, which cover every option that affects them."""
        hashes: Mapping[str, Sequence[str]] = self._cached(self.processor._cached_apply_hf_processor, {}, {})[0].hashes
        return hashes

    def public_hash(self, modality: str, decoded: Any, uuid: str | None) -> str:
        """The name that plain vLLM gives an item: from its caller's id if it has one, or else from its content."""
        call = replace(self, uuids={modality: [uuid]})
        hashes = call._cached(self.processor._cached_apply_hf_processor, {(modality, 0): decoded}, {})[0].hashes
        return str(hashes[modality][0])

    def process(self, decoded: Mapping[Place, Any]) -> dict[str, ItemOutput]:
        """Processes only the given items, and returns them by their hashes."""
        return self._cached(self.processor._cached_apply_hf_processor, decoded, {}, decoded)[1].made

    def assemble(self, items: Mapping[str, ItemOutput]) -> Any:
        """The engine's input, from items that have all been processed."""
        return self._cached(self.processor.apply, {}, items)[0]

    def process_together(self, decoded: Mapping[Place, Any]) -> Any:
        """Processes all items in one call, with no cache, and returns the engine's input."""
        with set_default_torch_num_threads():
            return self.processor.apply(self._inputs(decoded), TimingContext(enabled=False))

    def tensors(self, modality: str, decoded: Any) -> list[Any]:
        """What the processor makes of one item that is no part of the prompt."""
        inputs = replace(self, token_ids=[], uuids={modality: ["trial"]})._inputs({(modality, 0): decoded})
        with set_default_torch_num_threads():
            (item,) = self.processor._cached_apply_hf_processor(inputs, TimingContext(enabled=False)).kwargs[modality]
        return list(item.get_data().values())

    def _inputs(self, decoded: Mapping[Place, Any]) -> Any:
        data = {kind: [decoded.get((kind, n)) for n in range(len(names))] for kind, names in self.uuids.items()}
        return ProcessorInputs(
            self.token_ids,
            self.processor.info.parse_mm_data(data),
            parse_mm_uuids(self.uuids),
            hf_processor_mm_kwargs=self.processor_options,
            media_io_kwargs=self.reading_options,
        )

    def _cached(
        self, method: Any, decoded: Mapping[Place, Any], known: Mapping[str, ItemOutput], missing: Container[Place] = ()
    ) -> tuple[Any, _Cache]:
        inputs = self._inputs(decoded)
        cache = inputs.cache = _Cache(list(inputs.mm_data_items), known, missing)
        try:
            with set_default_torch_num_threads():
                result = method(inputs, TimingContext(enabled=False))
        except Exception as error:
            if not cache.used:
                raise Bypassed from error
            raise
        if not cache.used:
            raise Bypassed
        return result, cache


def _inner(processor: Any) -> Any:
    """The Hugging Face processor inside vLLM's, or None."""
    try:
        return processor.info.get_hf_processor()
    except Exception:
        logger.debug("the model has no Hugging Face processor", exc_info=True)
        return None


def _is_thread_safe(processor: Any) -> bool:
    """Only Transformers' own processors are known to be thread-safe. Kimi's aborts the process on a second thread."""
    inner = _inner(processor)
    parts = [inner, *(part for name in _COMPONENTS if (part := getattr(inner, name, None)) is not None)]
    own = all(type(part).__module__.startswith("transformers.") for part in parts)
    return own and type(processor).__module__.startswith("vllm.")


def only_thread(renderer: Any) -> Executor | None:
    """The one thread that the processor must run on, as vLLM's own calls of it do. None if it is thread-safe."""
    return None if renderer.mm_processor and _is_thread_safe(renderer.mm_processor) else renderer._mm_executor


def takes_planes(renderer: Any) -> bool:
    return bool(renderer.mm_processor) and copies.takes_planes(_inner(renderer.mm_processor))


def take_over(renderer: Any, process: Callable[[ProcessorCall, Mapping[str, Sequence[Any]]], Awaitable[Any]]) -> None:
    """Sends media with uuids to `process`. vLLM would run the processor on one thread, a prompt at a time."""
    original = renderer._process_multimodal_async
    copies.take_over()

    async def instead(prompt: list[int], mm_data: Any, **options: Any) -> Any:
        if not options["mm_uuids"]:
            return await original(prompt, mm_data, **options)
        call = ProcessorCall(
            renderer.get_mm_processor(),
            prompt,
            options["mm_uuids"],
            options["mm_processor_kwargs"] or {},
            options["media_io_kwargs"] or {},
        )
        return await process(call, mm_data)

    renderer._process_multimodal_async = instead


def splits_videos(model: Any) -> bool:
    """Whether vLLM cuts this model's videos into items before the processor runs, and so needs them decoded early."""
    return bool(getattr(model.hf_config, "use_unified_vision_chunk", False))
