"""Measures a video, and chooses the way to its frames. The model's own loader always picks them."""

import copy
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
from vllm.multimodal.video import VIDEO_LOADER_REGISTRY
from vllm.multimodal.video_decoders import incompatible_backend_options

from pdserve_engine import limits
from pdserve_engine.errors import invalid
from pdserve_engine.vllm.compat import decoders
from pdserve_engine.vllm.media import files
from pdserve_engine.vllm.media.files import Extent, File, open_container
from pdserve_engine.vllm.media.video import pixels, sparse, timeline, whole
from pdserve_engine.vllm.media.video.runs import require
from pdserve_engine.vllm.media.video.timeline import Timeline

logger = logging.getLogger(__name__)

# Few of vLLM's loaders take more frames than this.
_MOST_SAMPLED = 768
# vLLM seeks to the end and back before it reads, and in these formats OpenCV then misses the first frames.
_UNINDEXED = ("mpegts", "mpeg")
# In these formats, MP4 and WebM among them, every frame has its own time.
_TIMED = ("mov,", "matroska,")

decoders.take_over_videos()


@dataclass(frozen=True)
class Options:
    """What a worker wants of all its videos."""

    planar: bool = False
    """Its processor would copy the frames into planes, so they are better decoded into that layout."""
    on_decoded: Callable[[str], None] = lambda way: None
    """Is told whether a video was decoded `sparse` or `whole`."""


def read(data: bytes, media_io: Any, options: Options) -> File:
    files.require_whole(data)
    with open_container(data) as container:
        if not container.streams.video:
            raise invalid("it has no video stream")
        # A writer that cannot seek back leaves the length out, or leaves a placeholder for it.
        if files.seconds(container) and container.streams.video[0].frames <= len(data):
            return _measure(data, container, media_io, options)
        data = timeline.with_duration(container)
    with open_container(data) as container:
        return _measure(data, container, media_io, options)


def _measure(data: bytes, container: Any, media_io: Any, options: Options) -> File:
    stream, form = container.streams.video[0], container.format.name
    times, size, alpha = timeline.of(container), (stream.width, stream.height), timeline.has_alpha(stream)
    limits.at_most(times.frames, limits.VIDEO_FRAMES, "its frame count")
    suits_opencv = times.start is None and not alpha and form not in _UNINDEXED
    may_skip = bool(times.ticks) and not alpha and form.startswith(_TIMED)

    def decode() -> Any:
        if may_skip:
            try:
                loaded = (_as_opencv_would if suits_opencv else _sparse_by_time)(data, times, media_io, options.planar)
            except Exception:  # No request fails for a shortcut. A caller's mistake is raised again.
                logger.debug("a video is decoded whole", exc_info=True)
            else:
                options.on_decoded("sparse")
                return loaded
        options.on_decoded("whole")
        # OpenCV gives no frames for a codec that it lacks.
        if suits_opencv and len((loaded := media_io.load_bytes(data)).media[0]):
            return loaded
        background = media_io.image_io.rgba_background_color
        return _by_time(data, times, media_io, lambda numbers: whole.frames(data, times, numbers, background))

    sampled = len(set(decoders.sampled(_for_opencv(media_io), times.source) or ()))
    # Given every frame, the processor may sample for itself.
    extent = Extent(*size, sampled if 0 < sampled < times.frames else 1)
    return File(extent, math.prod(size) * (sampled or min(times.frames, _MOST_SAMPLED)), decode)


def _as_opencv_would(data: bytes, times: Timeline, media_io: Any, planar: bool) -> Any:
    """What vLLM's reader gives, from only the packets that its frames need. Raises `Unproven` on any doubt."""

    def read_frames(capture: Any, numbers: Sequence[int]) -> Any:
        def check(first: Any) -> None:
            require(pixels.match_opencv(first, capture), "OpenCV converts its colours in another way")

        # A header may count a frame too many, which vLLM then leaves out.
        found = [number for number in numbers if number < times.frames]
        require(numbers[0] >= 0 and found, "the loader takes none of its frames")
        extra = [0] * (found[0] > 0)  # The check needs the first frame.
        frames = sparse.frames(data, [times.ticks[number] for number in extra + found], planar, check)
        return frames[len(extra) :], found

    def counts_rightly(capture: Any) -> bool:
        count, rate = capture.get(cv2.CAP_PROP_FRAME_COUNT), capture.get(cv2.CAP_PROP_FPS)
        return times.steady and count == times.frames and math.isclose(rate, times.rate)

    require(decoders.reads_in_order(media_io.video_loader), "its loader seeks by time")
    require(media_io.kwargs.get("backend", "opencv") == "opencv", "it has another decoder")
    return decoders.load(media_io, data, read_frames, counts_rightly)


def _sparse_by_time(data: bytes, times: Timeline, media_io: Any, planar: bool) -> Any:
    return _by_time(data, times, media_io, lambda numbers: sparse.frames(data, [*map(times.shown, numbers)], planar))


def _by_time(data: bytes, times: Timeline, media_io: Any, frames: Callable[[Sequence[int]], Any]) -> Any:
    """Samples a video by time. The loader picks the moments, as frame numbers on the timeline."""
    return decoders.load(
        _for_opencv(media_io), data, lambda _, numbers: (frames(numbers), numbers), lambda _: True, times.source
    )


def _for_opencv(media_io: Any) -> Any:
    """A copy of the reader that is set to use OpenCV, with which alone a loader lets its frames come from elsewhere."""
    media_io, backend = copy.copy(media_io), media_io.kwargs.get("backend")
    if media_io.video_loader.__class__ is VIDEO_LOADER_REGISTRY.load("pynvvideocodec").__class__:
        media_io.video_loader, backend = VIDEO_LOADER_REGISTRY.load("opencv"), "pynvvideocodec"
    other = {"backend", *incompatible_backend_options(backend, "opencv")}
    media_io.kwargs = {name: value for name, value in media_io.kwargs.items() if name not in other}
    return media_io
