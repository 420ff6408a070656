"""Decodes media that has already been fetched, and refuses what would not fit in memory."""

import asyncio
import os
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vllm.multimodal.media import AudioMediaIO

from pdserve_engine import limits
from pdserve_engine.errors import ServeError, invalid
from pdserve_engine.types import LoadedMedia
from pdserve_engine.vllm import media_files
from pdserve_engine.vllm.compat import front
from pdserve_engine.vllm.media_fit import Fit

# Enough to let text go first, and not so much that busy cores starve a video.
_VIDEO_NICENESS = 5
_MOST_VIDEO_THREADS = 8

# Videos have threads of their own, which give way, so that neither text nor a picture waits behind one.
_VIDEO_THREADS = ThreadPoolExecutor(
    min(_MOST_VIDEO_THREADS, len(os.sched_getaffinity(0))), "video", initializer=os.nice, initargs=(_VIDEO_NICENESS,)
)


def on_a_thread(heavy: bool, work: Callable[..., Any], *arguments: Any) -> asyncio.Future[Any]:
    return asyncio.wrap_future((_VIDEO_THREADS if heavy else front.media_threads()).submit(work, *arguments))


class RequestMedia:
    """One request's files."""

    def __init__(self, items: Sequence[LoadedMedia], fit: Fit | None = None) -> None:
        self.items = items
        self._fit = fit
        self._pixels: dict[tuple[int, bool], int] = {}
        self._lock = threading.Lock()

    async def load(self, index: int, media_io: Any) -> Any:
        item, sound = self.items[index], isinstance(media_io, AudioMediaIO)  # Some models also read a video's sound.
        again = (index, sound) in self._pixels
        file = await self._on_a_thread(index, self._read, index, sound)
        if self._fit and not again and (item.modality == "audio") == sound:
            await self._fit.add(item.modality, file.extent, media_io)
        if item.frame_list:
            return await self._on_a_thread(index, lambda: media_io.load_base64("video/jpeg", file.data.decode()))
        return await self._on_a_thread(index, media_io.load_bytes, file.data)

    def _read(self, index: int, sound: bool) -> media_files.File:
        file = media_files.read(self.items[index], sound_only=sound)
        with self._lock:
            self._pixels[index, sound] = file.pixels
            limits.at_most(sum(self._pixels.values()), limits.REQUEST_PIXELS, "the request's pixel count")
        return file

    async def _on_a_thread(self, index: int, work: Callable[..., Any], *arguments: Any) -> Any:
        modality = self.items[index].modality
        try:
            return await on_a_thread(modality == "video", work, *arguments)
        except ServeError as error:
            problem = error.message
        except Exception as error:  # noqa: BLE001  Decoders raise all kinds for a corrupt file.
            problem = "it is corrupt or in an unknown format: " + re.sub(r" ?<[^>]*>", "", str(error))
        raise invalid(f"media item {index + 1} ({modality}): {problem}", "messages")
