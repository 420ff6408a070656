"""Decodes media that has already been fetched, and refuses what would not fit in memory."""

import functools
import importlib.util
import logging
import re
from collections.abc import Callable, Sequence
from typing import Any

from vllm.multimodal.media import AudioMediaIO

from pdserve_engine import limits
from pdserve_engine.errors import ServeError, invalid
from pdserve_engine.types import LoadedMedia
from pdserve_engine.vllm.media import audio, pictures
from pdserve_engine.vllm.media.files import File
from pdserve_engine.vllm.media.fit import Fit
from pdserve_engine.vllm.media.turns import Turns
from pdserve_engine.vllm.media.video import reading

logger = logging.getLogger(__name__)

_ADVICE = "install pdserve with its cuda or cpu extra"
_PACKAGES = {"pillow_heif": "HEIC pictures", "soundfile": "sound", "scipy": "sound", "soxr": "sound"}


def warn_of_missing_packages() -> None:
    for name, purpose in _PACKAGES.items():
        if not importlib.util.find_spec(name):
            logger.warning("the package %s is missing, and is needed for %s: %s", name, purpose, _ADVICE)


class RequestMedia:
    def __init__(
        self, items: Sequence[LoadedMedia], turns: Turns, videos: reading.Options, fit: Fit | None = None
    ) -> None:
        self.items = items
        self.turns = turns
        self._videos = videos
        self._fit = fit
        self._pixels = 0
        self._counted: dict[tuple[int, bool], int] = {}
        self._measured: dict[tuple[int, bool], File] = {}

    async def measure(self, index: int, media_io: Any) -> File:
        """Reads an item's headers, and refuses it if it is too large."""
        item, sound = self.items[index], isinstance(media_io, AudioMediaIO)  # Some models also read a video's sound.
        if (index, sound) not in self._measured:
            reader = audio.read if sound else self._reader(item)
            file = await self._on_a_thread(index, reader, item.data, media_io)
            self._count(index, sound, file.pixels)
            if self._fit and (item.modality == "audio") == sound:
                await self._fit.add(item.modality, file.extent)
            self._measured[index, sound] = file
        return self._measured[index, sound]

    async def load(self, index: int, media_io: Any) -> Any:
        """Decodes an item. The caller holds the room for its pixels."""
        decoded = await self._on_a_thread(index, (await self.measure(index, media_io)).decode)
        if isinstance(media_io, AudioMediaIO):  # Its headers may have promised fewer samples.
            self._count(index, True, len(decoded[0]))
        return decoded

    def _reader(self, item: LoadedMedia) -> Callable[[bytes, Any], File]:
        if item.modality == "image":
            return pictures.read
        if item.frame_list:
            return pictures.read_frames
        return functools.partial(reading.read, options=self._videos)

    def _count(self, index: int, sound: bool, pixels: int) -> None:
        self._pixels += pixels - self._counted.get((index, sound), 0)
        self._counted[index, sound] = pixels
        try:
            limits.at_most(self._pixels, limits.REQUEST_PIXELS, "the request's pixel count")
        except ServeError as error:
            raise self.refusal(index, error.message) from None

    def refusal(self, index: int, problem: str) -> ServeError:
        return invalid(f"media item {index + 1} ({self.items[index].modality}): {problem}", "messages")

    async def _on_a_thread(self, index: int, work: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return await self.turns.run(
                self.turns.pools.decoding(self.items[index].modality == "video"), work, *arguments
            )
        except ServeError as error:
            problem = error.message
        except ImportError as error:
            problem = f"the worker lacks a package that reads it ({error}): {_ADVICE}"
        except Exception as error:  # noqa: BLE001  Decoders raise all kinds for a corrupt file.
            problem = "it is corrupt or in an unknown format: " + re.sub(r" ?<[^>]*>", "", str(error))
        raise self.refusal(index, problem)
