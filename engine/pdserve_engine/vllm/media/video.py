"""Reads videos as players do. vLLM samples by a frame's number, which is right only where the rate is constant."""

import copy
import io
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
import numpy as np
from PIL import Image
from vllm.multimodal.image import rgba_to_rgb
from vllm.multimodal.video import VIDEO_LOADER_REGISTRY, VideoSourceMetadata
from vllm.multimodal.video_decoders import incompatible_backend_options

from pdserve_engine import limits
from pdserve_engine.errors import invalid
from pdserve_engine.vllm.compat import decoders
from pdserve_engine.vllm.media import files
from pdserve_engine.vllm.media.files import Extent, File, open_container

# Few of vLLM's loaders take more frames than this.
_MOST_SAMPLED = 768
_USUAL_RATE = Fraction(25)
_SLOWEST_RATE, _FASTEST_RATE = 2, 60
# A video whose frames drift less than this from a constant rate, as with a camera's jitter, keeps vLLM's frames.
_DRIFT_SECONDS = 0.25
# Containers round a frame's time to a millisecond.
_ROUNDING_SECONDS = 0.001
_MOST_BROKEN = 2
# vLLM seeks to the end and back before it reads, and in these formats OpenCV then misses the first frames.
_UNINDEXED = ("mpegts", "mpeg")
# FFmpeg's own decoders for these leave the transparency out.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}

decoders.allow_trial_loads()


@dataclass(frozen=True)
class _Timeline:
    """A video as a screen with a constant rate would show it."""

    frames: int
    rate: float
    start: float | None = None
    """The first frame's time. None if the file's own frames are the screen's."""

    @property
    def source(self) -> VideoSourceMetadata:
        return VideoSourceMetadata(self.frames, self.rate, self.frames / self.rate)


def read(data: bytes, media_io: Any) -> File:
    files.require_whole(data)
    with open_container(data) as container:
        if not container.streams.video:
            raise invalid("it has no video stream")
        # A writer that cannot seek back leaves the length out, or leaves a placeholder for it.
        if not files.seconds(container) or container.streams.video[0].frames > len(data):
            data = _with_duration(container)
    with open_container(data) as container:
        stream = container.streams.video[0]
        timeline, size, alpha = _timeline(container), (stream.width, stream.height), _has_alpha(stream)
        suits_opencv = timeline.start is None and not alpha and container.format.name not in _UNINDEXED
    limits.at_most(timeline.frames, limits.VIDEO_FRAMES, "its frame count")
    sampled = len(set(decoders.sampled(_for_opencv(media_io), timeline.source) or ()))
    # Given every frame, the processor may sample for itself.
    extent = Extent(*size, sampled if 0 < sampled < timeline.frames else 1)

    def decode() -> Any:
        if suits_opencv:
            loaded = media_io.load_bytes(data)
            if len(loaded.media[0]):  # OpenCV gives no frames for a codec that it lacks, such as AV1.
                return loaded
        return _by_time(data, timeline, media_io)

    return File(extent, math.prod(size) * (sampled or min(timeline.frames, _MOST_SAMPLED)), decode)


def _has_alpha(stream: Any) -> bool:
    """Whether the video has transparency to fill in. A GIF has none, since FFmpeg makes those pixels white."""
    marked = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    components = stream.format.components if stream.format and stream.codec_context.name != "gif" else ()
    return marked or any(component.is_alpha for component in components)


def _packets(container: Any) -> Iterator[Any]:
    count = 0
    for packet in container.demux(container.streams.video[0]):
        if packet.size:
            limits.at_most(count := count + 1, limits.VIDEO_FRAMES, "its frame count")
            yield packet
    if not count:
        raise invalid("it has no frames")


def _timeline(container: Any) -> _Timeline:
    """Works out the timeline from the times of the frames, without decoding any."""
    stream = container.streams.video[0]
    rate, tick = float(stream.average_rate or stream.guessed_rate or _USUAL_RATE), float(stream.time_base)
    shown = [(each.pts, each.duration or 0) for each in _packets(container) if not each.is_discard]
    ticks = {time for time, _ in shown}
    if None in ticks or len(ticks) < len(shown):  # The frames have no times, or their clock starts over.
        return _Timeline(len(shown), rate)
    times = np.sort(np.fromiter(ticks, float)) * tick
    start, end = float(times[0]), sum(max(shown)) * tick
    length = files.seconds(container)
    if len(container.streams) == 1:  # Otherwise the length may be that of the sound.
        end = max(end, length)
    drift = np.append(times, end) - start - np.arange(len(times) + 1) / rate
    if len(times) > 1 and abs(drift[:-1]).max() <= _DRIFT_SECONDS and drift[-1] <= _DRIFT_SECONDS:
        return _Timeline(len(times), rate)
    # Loaders and processors need two frames or more, which a second at the slowest rate has.
    seconds = max(max(end, length) - start, 1)
    usual = 1 / np.median(np.diff(times)) if len(times) > 1 else 0
    rate = max(_SLOWEST_RATE, round(min(usual, _FASTEST_RATE, limits.VIDEO_FRAMES // seconds)))
    return _Timeline(round(seconds * rate), rate, start)


def _for_opencv(media_io: Any) -> Any:
    """A copy of the reader that is set to use OpenCV, with which alone a loader lets its frames come from elsewhere."""
    media_io, backend = copy.copy(media_io), media_io.kwargs.get("backend")
    if media_io.video_loader.__class__ is VIDEO_LOADER_REGISTRY.load("pynvvideocodec").__class__:
        media_io.video_loader, backend = VIDEO_LOADER_REGISTRY.load("opencv"), "pynvvideocodec"
    other = {"backend", *incompatible_backend_options(backend, "opencv")}
    media_io.kwargs = {name: value for name, value in media_io.kwargs.items() if name not in other}
    return media_io


def _by_time(data: bytes, timeline: _Timeline, media_io: Any) -> Any:
    """Samples a video by time. The model's own loader still picks the moments, as frame numbers on the timeline."""
    media_io, background = _for_opencv(media_io), media_io.image_io.rgba_background_color
    media_io.video_loader = decoders.with_frames(
        media_io.video_loader, timeline.source, lambda numbers: _frames(data, timeline, numbers, background)
    )
    return media_io.load_bytes(data)


def _frames(data: bytes, timeline: _Timeline, numbers: Sequence[int], background: tuple[int, int, int]) -> Any:
    """What is on the screen in each of these frames of the timeline."""
    with open_container(data) as container:
        stream = container.streams.video[0]
        size, alpha = (stream.width, stream.height), _has_alpha(stream)
        limits.at_most(len(numbers) * math.prod(size), limits.REQUEST_PIXELS, "the request's pixel count")
        frames = last = None
        for place, frame in enumerate(_on_screen(container, timeline, numbers)):
            if frame is not last:
                last, pixels = frame, _pixels(frame, size, background if alpha else None)
            if frames is None:
                frames = np.empty((len(numbers), *pixels.shape), np.uint8)
            frames[place] = pixels
    return frames


def _on_screen(container: Any, timeline: _Timeline, numbers: Sequence[int]) -> Iterator[Any]:
    shown, done = None, 0
    for due, frame in enumerate(_decoded(container)):
        if timeline.start is not None:
            time = frame.pts * float(container.streams.video[0].time_base)
            due = math.ceil((time - timeline.start - _ROUNDING_SECONDS) * timeline.rate)
        while shown and numbers[done] < due:
            yield shown
            if (done := done + 1) == len(numbers):
                return
        shown = frame
    if not shown:
        raise invalid("none of its frames can be decoded")
    yield from [shown] * (len(numbers) - done)


def _decoded(container: Any) -> Iterator[Any]:
    stream = container.streams.video[0]
    decoder = stream.codec_context
    if decoder.name in _ALPHA_DECODERS and _has_alpha(stream):
        decoder = av.CodecContext.create(_ALPHA_DECODERS[decoder.name], "r")
    decoder.thread_type = "AUTO"
    begun, broken = False, 0
    for packet in itertools.chain(_packets(container), [None]):
        try:
            frames = decoder.decode(packet)
        except av.InvalidDataError:
            # A stream may have been joined before a key frame, and left in the middle of a frame.
            if (broken := broken + begun) > _MOST_BROKEN:
                raise
        else:
            begun = begun or bool(frames)
            yield from frames


def _pixels(frame: Any, size: tuple[int, int], background: tuple[int, int, int] | None) -> Any:
    """Converts a frame to RGB, with the settings that give exactly OpenCV's pixels."""
    options = {"width": size[0], "height": size[1], "interpolation": "BICUBIC"}
    pixels = frame.to_ndarray(format="bgr24", **options)[..., ::-1]
    if background:
        alpha = frame.to_ndarray(format="rgba", **options)[..., 3]
        pixels = np.asarray(rgba_to_rgb(Image.fromarray(np.dstack([pixels, alpha])), background))
    return np.rot90(pixels, round(frame.rotation / 90))


def _with_duration(container: Any) -> bytes:
    """Copies the frames, undecoded, into a file whose headers are whole."""
    source, packets = container.streams.video[0], list(_packets(container))
    if any(packet.pts is None for packet in packets):  # A bare stream, which has only a rate.
        rate = source.guessed_rate or _USUAL_RATE
        for number, packet in enumerate(packets):
            packet.pts = packet.dts = round(number / rate / source.time_base)
    else:
        span = (max(each.pts for each in packets) - min(each.pts for each in packets)) * source.time_base
        rate = source.average_rate or ((len(packets) - 1) / span if span else _USUAL_RATE)
    start, buffer = min(packet.pts for packet in packets), io.BytesIO()
    with av.open(buffer, "w", format="matroska") as whole:
        stream = whole.add_stream_from_template(source, opaque=True)
        stream.codec_context.framerate = rate
        stream.metadata["alpha_mode"] = str(int(_has_alpha(source)))
        for packet in packets:
            packet.stream, packet.pts = stream, packet.pts - start
            packet.dts = None if packet.dts is None else packet.dts - start
            whole.mux(packet)
    return buffer.getvalue()
