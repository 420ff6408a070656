"""Gives vLLM's renderer media that has already been fetched, and refuses what would not fit in memory."""

import asyncio
import base64
import io
import re
import threading
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import av
from PIL import Image
from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY, AudioMediaIO, MediaConnector
from vllm.multimodal.media.connector import global_thread_pool

from pdserve_engine import limits
from pdserve_engine.errors import ServeError, invalid
from pdserve_engine.types import LoadedMedia

_SCHEME = "pdserve:"
# The most that vLLM's video loaders sample by default.
_SAMPLED_PER_SECOND, _FEWEST_SAMPLED, _MOST_SAMPLED = 2, 32, 768


class RequestMedia:
    """One request's media. vLLM builds the connector itself, so this reaches it through `CURRENT`."""

    def __init__(self, items: Sequence[LoadedMedia]) -> None:
        self._items = items
        self._pixels = 0
        self._lock = threading.Lock()

    def part(self, index: int) -> dict[str, Any]:
        """A chat part. Its `uuid` makes vLLM's hash a content hash, whatever its cache settings."""
        item = self._items[index]
        key = f"{item.modality}_url"
        return {"type": key, key: {"url": f"{_SCHEME}{index}"}, "uuid": item.digest}

    def decode(self, index: int, media_io: Any) -> Any:
        item = self._items[index]
        try:
            pixels = _pixels(item)
            if not isinstance(media_io, AudioMediaIO):  # Some models also read a video's sound.
                with self._lock:
                    self._pixels += pixels
                    limits.at_most(self._pixels, limits.REQUEST_PIXELS, "the request's pixel count")
            if item.frame_list:
                return media_io.load_base64("video/jpeg", item.data.decode())
            return media_io.load_bytes(item.data)
        except ServeError as error:
            problem = error.message
        except Exception as error:  # noqa: BLE001  Decoders raise all kinds for a corrupt file.
            problem = "it is corrupt or in an unknown format: " + re.sub(r" ?<[^>]*>", "", str(error))
        raise invalid(f"media item {index + 1} ({item.modality}): {problem}", "messages")


CURRENT: ContextVar[RequestMedia] = ContextVar("media")


def _pixels(item: LoadedMedia) -> int:
    """How many pixels decoding would produce, from the headers alone."""
    if item.modality == "image":
        return _picture_pixels(item.data)
    if item.frame_list:
        frames = item.data.split(b",", _MOST_SAMPLED)[:_MOST_SAMPLED]
        return sum(_picture_pixels(base64.b64decode(frame)) for frame in frames)
    # A playlist names other files or URLs, which FFmpeg would open. With no protocol allowed, it fails here.
    with av.open(io.BytesIO(item.data), "r", options={"protocol_whitelist": "none"}) as container:
        if item.modality == "audio":
            return 0
        if not container.streams.video:
            raise invalid("it has no video stream")
        stream = container.streams.video[0]
        seconds = (container.duration or 0) / av.time_base
        count = stream.frames or int(seconds * (stream.average_rate or 0)) or _MOST_SAMPLED
        limits.at_most(count, limits.VIDEO_FRAMES, "its frame count")
        sampled = min(count, _MOST_SAMPLED, max(_FEWEST_SAMPLED, int(seconds * _SAMPLED_PER_SECOND)))
        return int(stream.width * stream.height * sampled)


def _picture_pixels(data: bytes) -> int:
    try:
        with Image.open(io.BytesIO(data)) as picture:
            pixels = picture.width * picture.height
    except Image.DecompressionBombError:
        raise invalid(f"its pixel count is over the limit of {limits.PICTURE_PIXELS:,}") from None
    limits.at_most(pixels, limits.PICTURE_PIXELS, "its pixel count")
    return pixels


@MEDIA_CONNECTOR_REGISTRY.register("pdserve")
class _Connector(MediaConnector):  # type: ignore[misc]
    async def load_from_url_async(self, url: str, media_io: Any, **_: Any) -> Any:
        index = int(url.removeprefix(_SCHEME))
        return await asyncio.wrap_future(global_thread_pool.submit(CURRENT.get().decode, index, media_io))
