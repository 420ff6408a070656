"""Works out when a video shows which frame. vLLM goes by a frame's number, which is right only at a constant rate."""

import bisect
import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import av
import numpy as np
from vllm.multimodal.video import VideoSourceMetadata

from pdserve_engine import limits
from pdserve_engine.errors import invalid
from pdserve_engine.vllm.media import files

_USUAL_RATE = Fraction(25)
_SLOWEST_RATE, _FASTEST_RATE = 2, 60
# A video whose frames drift less than this from a constant rate, as with a camera's jitter, keeps vLLM's frames.
_DRIFT_SECONDS = 0.25
# Containers round a frame's time to a millisecond.
_ROUNDING_SECONDS = 0.001


@dataclass(frozen=True)
class Timeline:
    """A video as a screen with a constant rate would show it."""

    frames: int
    rate: float
    start: float | None = None
    """The first frame's time. None if the file's own frames are the screen's."""
    ticks: Sequence[int] = field(default=(), repr=False)
    """The times of the file's own frames, in order and in the stream's units. Empty if they cannot be relied on."""
    tick: float = 0
    """The seconds in one such unit."""
    steady: bool = False
    """No frame is hidden, and none is half a frame or more from where the rate puts it."""

    @property
    def source(self) -> VideoSourceMetadata:
        return VideoSourceMetadata(self.frames, self.rate, self.frames / self.rate)

    def due(self, ticks: int) -> int:
        """The first frame of the screen that shows the file's frame of this time."""
        return math.ceil((ticks * self.tick - (self.start or 0) - _ROUNDING_SECONDS) * self.rate)

    def shown(self, number: int) -> int:
        """The time of the file's frame that is on the screen in this frame."""
        after = number + 1 if self.start is None else bisect.bisect(self.ticks, number, key=self.due)
        return self.ticks[min(max(after, 1), len(self.ticks)) - 1]


def has_alpha(stream: Any) -> bool:
    """Whether the video has transparency to fill in. A GIF has none, since FFmpeg makes those pixels white."""
    marked = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    components = stream.format.components if stream.format and stream.codec_context.name != "gif" else ()
    return marked or any(component.is_alpha for component in components)


def packets(container: Any) -> Iterator[Any]:
    count = 0
    for packet in container.demux(container.streams.video[0]):
        if packet.size:
            limits.at_most(count := count + 1, limits.VIDEO_FRAMES, "its frame count")
            yield packet
    if not count:
        raise invalid("it has no frames")


def of(container: Any) -> Timeline:
    """Works out the timeline from the times of the frames, without decoding any."""
    stream = container.streams.video[0]
    rate, tick = float(stream.average_rate or stream.guessed_rate or _USUAL_RATE), float(stream.time_base)
    stored = [(each.pts, each.duration or 0, each.is_discard) for each in packets(container)]
    shown = [(time, duration) for time, duration, hidden in stored if not hidden]
    ticks = {time for time, _ in shown}
    if None in ticks or len(ticks) < len(shown):  # The frames have no times, or their clock starts over.
        return Timeline(len(shown), rate)
    times = np.sort(np.fromiter(ticks, float)) * tick
    start, end = float(times[0]), sum(max(shown)) * tick
    length = files.seconds(container)
    if len(container.streams) == 1:  # Otherwise the length may be that of the sound.
        end = max(end, length)
    drift = np.append(times, end) - start - np.arange(len(times) + 1) / rate
    if len(times) > 1 and abs(drift[:-1]).max() <= _DRIFT_SECONDS and drift[-1] <= _DRIFT_SECONDS:
        steady = len(shown) == len(stored) and abs(drift[:-1]).max() * rate < 0.5
        return Timeline(len(times), rate, None, sorted(ticks), tick, steady)
    # Loaders and processors need two frames or more, which a second at the slowest rate has.
    seconds = max(max(end, length) - start, 1)
    usual = 1 / np.median(np.diff(times)) if len(times) > 1 else 0
    rate = max(_SLOWEST_RATE, round(min(usual, _FASTEST_RATE, limits.VIDEO_FRAMES // seconds)))
    return Timeline(round(seconds * rate), rate, start, sorted(ticks), tick)


def with_duration(container: Any) -> bytes:
    """Copies the frames, undecoded, into a file whose headers are whole."""
    source, stored = container.streams.video[0], list(packets(container))
    if any(packet.pts is None for packet in stored):  # A bare stream, which has only a rate.
        rate = source.guessed_rate or _USUAL_RATE
        for number, packet in enumerate(stored):
            packet.pts = packet.dts = round(number / rate / source.time_base)
    else:
        span = (max(each.pts for each in stored) - min(each.pts for each in stored)) * source.time_base
        rate = source.average_rate or ((len(stored) - 1) / span if span else _USUAL_RATE)
    start, buffer = min(packet.pts for packet in stored), io.BytesIO()
    with av.open(buffer, "w", format="matroska") as whole:
        stream = whole.add_stream_from_template(source, opaque=True)
        stream.codec_context.framerate = rate
        stream.metadata["alpha_mode"] = str(int(has_alpha(source)))
        for packet in stored:
            packet.stream, packet.pts = stream, packet.pts - start
            packet.dts = None if packet.dts is None else packet.dts - start
            whole.mux(packet)
    return buffer.getvalue()
