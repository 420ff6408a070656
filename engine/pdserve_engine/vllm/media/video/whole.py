"""Decodes a video from its first frame on. It takes any codec, and bears with some damage."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import av
import numpy as np

from pdserve_engine.errors import invalid
from pdserve_engine.vllm.media.files import open_container
from pdserve_engine.vllm.media.video.pixels import Converter
from pdserve_engine.vllm.media.video.timeline import Timeline, has_alpha, packets

_MOST_BROKEN = 2
# FFmpeg's own decoders for these leave the transparency out.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


def frames(data: bytes, timeline: Timeline, numbers: Sequence[int], background: tuple[int, int, int]) -> Any:
    """What is on the screen in each of these frames of the timeline."""
    with open_container(data) as container:
        stream = container.streams.video[0]
        converter = Converter((stream.width, stream.height), background if has_alpha(stream) else None)
        sample = last = None
        for place, frame in enumerate(_on_screen(container, timeline, numbers)):
            if frame is not last:
                last, pixels = frame, converter.rgb(frame)
            if sample is None:
                sample = np.empty((len(numbers), *pixels.shape), np.uint8)
            sample[place] = pixels
    return sample


def _on_screen(container: Any, timeline: Timeline, numbers: Sequence[int]) -> Iterator[Any]:
    shown, done = None, 0
    for due, frame in enumerate(_decoded(container)):
        if timeline.start is not None:
            due = timeline.due(frame.pts)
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
    if decoder.name in _ALPHA_DECODERS and has_alpha(stream):
        decoder = av.CodecContext.create(_ALPHA_DECODERS[decoder.name], "r")
    decoder.thread_type = "AUTO"
    begun, broken = False, 0
    for packet in itertools.chain(packets(container), [None]):
        try:
            decoded = decoder.decode(packet)
        except av.InvalidDataError:
            # A stream may have been joined before a key frame, and left in the middle of a frame.
            if (broken := broken + begun) > _MOST_BROKEN:
                raise
        else:
            begun = begun or bool(decoded)
            yield from decoded
