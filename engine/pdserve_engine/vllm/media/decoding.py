"""Decodes media that has already been fetched, and refuses what would not fit in memory."""

import asyncio
import importlib.util
import logging
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vllm.multimodal.media import AudioMediaIO

from pdserve_engine import limits
from pdserve_engine.errors import ServeError, invalid
from pdserve_engine.types import LoadedMedia
from pdserve_engine.vllm.compat import front
from pdserve_engine.vllm.media import audio, pictures, video
from pdserve_engine.vllm.media.fit import Fit

logger = logging.getLogger(__name__)

_READERS = {"image": pictures.read, "video": video.read}
_ADVICE = "install pdserve with its cuda or cpu extra"
_PACKAGES = {"pillow_heif": "HEIC pictures", "soundfile": "sound", "scipy": "sound", "soxr": "sound"}
# Video threads are nice enough to let text go first, but not so nice that busy cores starve a video.
_VIDEO_NICENESS = 5
_MOST_VIDEO_THREADS = 8

# Videos have threads of their own, which give way, so that neither text nor a picture waits behind one.
_VIDEO_THREADS = ThreadPoolExecutor(
    min(_MOST_VIDEO_THREADS, len(os.sched_getaffinity(0))), "video", initializer=os.nice, initargs=(_VIDEO_NICENESS,)
)


def warn_of_missing_packages() -> None:
    for name, purpose in _PACKAGES.items():
        if not importlib.util.find_spec(name):
            logger.warning("the package %s is missing, and is needed for %s: %s", name, purpose, _ADVICE)


def on_a_thread(heavy: bool, work: Callable[..., Any], *arguments: Any) -> asyncio.Future[Any]:
    return asyncio.wrap_future((_VIDEO_THREADS if heavy else front.media_threads()).submit(work, *arguments))


class RequestMedia:
    def __init__(self, items: Sequence[LoadedMedia], fit: Fit | None = None) -> None:
        self.items = items
        self._fit = fit
        self._pixels = 0
        self._counted: dict[tuple[int, bool], int] = {}

    async def load(self, index: int, media_io: Any) -> Any:
        item, sound = self.items[index], isinstance(media_io, AudioMediaIO)  # Some models also read a video's sound.
        again = (index, sound) in self._counted
        reader = audio.read if sound else pictures.read_frames if item.frame_list else _READERS[item.modality]
        file = await self._on_a_thread(index, reader, item.data, media_io)
        self._count(index, sound, file.pixels)
        if self._fit and not again and (item.modality == "audio") == sound:
            await self._fit.add(item.modality, file.extent, media_io)
        decoded = await self._on_a_thread(index, file.decode)
        if sound:  # A sample takes about as much memory as a pixel.
            self._count(index, sound, len(decoded[0]))
        return decoded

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
            return await on_a_thread(self.items[index].modality == "video", work, *arguments)
        except ServeError as error:
            problem = error.message
        except ImportError as error:
            problem = f"the worker lacks a package that reads it ({error}): {_ADVICE}"
        except Exception as error:  # noqa: BLE001  Decoders raise all kinds for a corrupt file.
            problem = "it is corrupt or in an unknown format: " + re.sub(r" ?<[^>]*>", "", str(error))
        raise self.refusal(index, problem)
