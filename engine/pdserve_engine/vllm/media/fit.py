"""Refuses media that cannot fit the context, before it is decoded.

The model's own formula gives an item's tokens from its headers. Such formulas can miss a setting, so a refusal is first
confirmed by the real processor, on blank items no larger than it takes to fill the context.
"""

import asyncio
import inspect
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from cachetools import LRUCache
from PIL import Image

from pdserve_engine import progress
from pdserve_engine.requests.overflow import Overflow
from pdserve_engine.vllm.media.files import Extent

logger = logging.getLogger(__name__)

# Only media this far over the context is refused early. Less is cheap to process, and its error has the exact length.
MARGIN = 1.1
_SHRINK = 0.9
_SMALLEST_SIDE = 64
_REMEMBERED = 256
# Sound has no formula. Few encoders give more tokens than this.
_AUDIO_TOKENS_PER_SECOND = 25
_AUDIO_RATE = 16000


def _blank(modality: str, extent: Extent) -> Any:
    if modality == "audio":
        return np.zeros(int(extent.seconds * _AUDIO_RATE), np.float32), _AUDIO_RATE
    if modality == "image":
        return Image.new("RGB", (extent.width, extent.height))
    count = extent.frames
    metadata = {"total_num_frames": count, "fps": 2, "duration": count / 2, "frames_indices": [*range(count)]}
    frames = np.zeros((count, extent.height, extent.width, 3), np.uint8)
    return frames, metadata | {"video_backend": "opencv", "do_sample_frames": False}


class MediaTokens:
    """Says how many tokens an item takes in one model's prompts."""

    def __init__(self, renderer: Any, context: int) -> None:
        self.context = context
        self._renderer = renderer
        self._measured: LRUCache[tuple[str, Extent], int] = LRUCache(_REMEMBERED)

    def estimate(self, modality: str, extent: Extent) -> int:
        """An item's tokens by the model's own formula, or 0 if the model has none that we can call."""
        if modality == "audio":
            return int(extent.seconds * _AUDIO_TOKENS_PER_SECOND)
        info = self._renderer.get_mm_processor().info
        formula = getattr(info, f"get_num_{modality}_tokens", None)
        if formula is None:
            return 0
        processor = info.get_hf_processor()
        known: Mapping[str, Any] = {
            "image_width": extent.width,
            "image_height": extent.height,
            "num_frames": extent.frames,
            "processor": processor,
            "image_processor": getattr(processor, f"{modality}_processor", None),
            "mm_kwargs": {},
        }
        return int(formula(**{name: known[name] for name in inspect.signature(formula).parameters if name in known}))

    async def at_least(self, modality: str, extent: Extent, enough: int) -> int:
        """The processor's tokens for a blank item, which is shrunk as far as it should still give `enough`."""
        enough = min(enough, self.estimate(modality, extent))
        key = modality, self._shrunk(modality, extent, enough)
        if key not in self._measured:
            text = self._renderer.get_mm_processor().dummy_inputs.get_dummy_text({modality: 1})
            ids = self._renderer.get_tokenizer().encode(text, add_special_tokens=False)
            prompt = {"prompt_token_ids": ids, "multi_modal_data": {modality: [_blank(*key)]}}
            with progress.waiting():  # vLLM processes these one at a time.
                rendered = await self._renderer.process_for_engine_async(prompt, 0)
            self._measured[key] = rendered["mm_placeholders"][modality][0].length
        return min(self._measured[key], enough)

    def _shrunk(self, modality: str, extent: Extent, enough: int) -> Extent:
        if modality == "audio":
            return extent  # Its estimate is a guess, and sound is cheap to process.
        while extent.frames > 1:
            if self.estimate(modality, fewer := replace(extent, frames=int(extent.frames * _SHRINK))) < enough:
                break
            extent = fewer
        while min(extent.width, extent.height) * _SHRINK >= _SMALLEST_SIDE:
            smaller = replace(extent, width=int(extent.width * _SHRINK), height=int(extent.height * _SHRINK))
            if self.estimate(modality, smaller) < enough:
                break
            extent = smaller
        return extent


class Fit:
    """Adds up the tokens of one request's media, item by item, and refuses it once they fill the context."""

    def __init__(self, tokens: MediaTokens) -> None:
        self._tokens = tokens
        self._turn = asyncio.Lock()
        self._unconfirmed: list[tuple[str, Extent]] = []
        self._estimated = self._confirmed = 0
        self._gave_up = False

    async def add(self, modality: str, extent: Extent) -> None:
        context = self._tokens.context
        async with self._turn:
            if not self._gave_up and self._confirmed < context:
                try:
                    await self._count(modality, extent)
                except Exception:
                    logger.debug("the media's tokens could not be told from its headers", exc_info=True)
                    self._gave_up = True
        if self._confirmed >= context:
            raise Overflow(self._confirmed, context).refusal(exact=False)

    async def _count(self, modality: str, extent: Extent) -> None:
        limit = int(self._tokens.context * MARGIN)
        if estimate := self._tokens.estimate(modality, extent):
            self._estimated += estimate
            self._unconfirmed.append((modality, extent))
        while self._unconfirmed and self._estimated + self._confirmed >= limit:
            item = self._unconfirmed.pop()
            self._estimated -= self._tokens.estimate(*item)
            self._confirmed += await self._tokens.at_least(*item, limit - self._confirmed)
