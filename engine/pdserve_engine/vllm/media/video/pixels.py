"""Turns decoded frames into RGB, and tells whether that gives exactly OpenCV's pixels."""

import functools
import io
from typing import Any, NamedTuple

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image
from vllm.multimodal.image import rgba_to_rgb

from pdserve_engine.vllm.compat import copies, decoders

_TURNS = {1: cv2.ROTATE_90_COUNTERCLOCKWISE, 2: cv2.ROTATE_180, 3: cv2.ROTATE_90_CLOCKWISE}
_TAGS = ("colorspace", "color_range", "color_trc", "color_primaries")
_NOISE_SIDE = 64


class Kind(NamedTuple):
    """All that decides how a frame is converted."""

    layout: str
    width: int
    height: int
    rotation: int
    tags: tuple[int, ...]


def kind(frame: Any) -> Kind:
    tags = tuple(getattr(frame, name) for name in _TAGS)
    return Kind(frame.format.name, frame.width, frame.height, frame.rotation, tags)


class Converter:
    """Converts the frames of one video, on one thread. Transparency is filled with the `background`."""

    def __init__(self, size: tuple[int, int], background: tuple[int, int, int] | None = None) -> None:
        self._reformatter = VideoReformatter()
        self._options = {"width": size[0], "height": size[1], "interpolation": "BICUBIC", "threads": 1}
        self._background = background

    def rgb(self, frame: Any, into: Any = None) -> Any:
        """The upright picture. It is written `into` an array of its shape if one is given, which may lie in planes."""
        turn = _TURNS.get(round(frame.rotation / 90) % 4)
        # OpenCV asks for BGR, and FFmpeg rounds deep colour differently on the way to RGB.
        pixels = self._reformatter.reformat(frame, format="bgr24", **self._options).to_ndarray()
        if self._background:
            alpha = frame.to_ndarray(format="rgba", **self._options)[..., 3]
            pixels = np.asarray(rgba_to_rgb(Image.fromarray(np.dstack([pixels, alpha])), self._background[::-1]))
        upright = pixels if turn is None else cv2.rotate(pixels, turn)
        if into is None or into.flags.c_contiguous:
            return cv2.cvtColor(upright, cv2.COLOR_BGR2RGB, into)
        copies.split(upright, into.transpose(2, 0, 1)[::-1])
        return into


def match_opencv(frame: Any, capture: Any) -> bool:
    """Whether frames like this one, which is a video's first, get the pixels that the capture would give them.

    OpenCV has its own FFmpeg, and its releases differ in which colours they convert. A first frame is often black,
    which would hide that, so noise with the same tags is compared too.
    """
    small = kind(frame)._replace(width=_NOISE_SIDE + frame.width % 2, height=_NOISE_SIDE + frame.height % 2, rotation=0)
    return _noise_matches(small) and _is_next(frame, capture)


def _is_next(frame: Any, capture: Any) -> bool:
    found, theirs = capture.read()
    ours = Converter((frame.width, frame.height)).rgb(frame)
    return bool(found) and np.array_equal(ours, cv2.cvtColor(theirs, cv2.COLOR_BGR2RGB))


@functools.lru_cache(256)
def _noise_matches(like: Kind) -> bool:
    noise = np.random.default_rng(0).integers(0, 256, (like.height, like.width, 3), np.uint8)
    # A "yuvj" layout is the plain one with the full range, which the tags say too.
    frame = av.VideoFrame.from_ndarray(noise).reformat(format=like.layout.replace("yuvj", "yuv"))
    with av.open(file := io.BytesIO(), "w", format="matroska") as container:
        stream = container.add_stream("ffv1", rate=1)
        stream.width, stream.height, stream.pix_fmt = like.width, like.height, frame.format.name
        for name, value in zip(_TAGS, like.tags, strict=True):
            setattr(stream.codec_context, name, value)
            setattr(frame, name, value)
        container.mux(stream.encode(frame) + stream.encode())
    return _is_next(frame, decoders.open_capture(file.getvalue()))
