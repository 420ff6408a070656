"""Reads a media file's size from its headers, and rewrites the files that vLLM would misread."""

import base64
import io
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
import numpy as np
from PIL import ExifTags, Image, ImageOps

from pdserve_engine import limits
from pdserve_engine.errors import invalid
from pdserve_engine.types import LoadedMedia

# The most that vLLM's video loaders sample by default.
_SAMPLED_PER_SECOND, _FEWEST_SAMPLED, _MOST_SAMPLED = 2, 32, 768
_USUAL_RATE = Fraction(25)


@dataclass(frozen=True)
class Extent:
    """How large an item is. A picture is one frame, and a recording has only seconds."""

    width: int = 0
    height: int = 0
    frames: int = 1
    seconds: float = 0


@dataclass(frozen=True)
class File:
    """An item that is ready for vLLM's decoders."""

    data: bytes
    extent: Extent
    pixels: int = 0
    """How many decoding will produce, at most."""


def read(item: LoadedMedia, sound_only: bool) -> File:
    if sound_only:
        with _open(item.data) as container:
            return File(item.data, Extent(seconds=_seconds(container)))
    if item.modality == "image":
        return _picture(item.data)
    return _frame_list(item.data) if item.frame_list else _video(item.data)


def _picture(data: bytes) -> File:
    try:
        with Image.open(io.BytesIO(data)) as picture:
            pixels = picture.width * picture.height
            limits.at_most(pixels, limits.PICTURE_PIXELS, "its pixel count")
            extent = Extent(*picture.size)
            # Pillow narrows deep colour as it reads it, but clips deep grey.
            return File(_in_eight_bits(picture) if picture.mode[0] in "IF" else data, extent, pixels)
    except Image.DecompressionBombError:
        raise invalid(f"its pixel count is over the limit of {limits.PICTURE_PIXELS:,}") from None


def _in_eight_bits(picture: Image.Image) -> bytes:
    tags = dict(getattr(picture, "tag_v2", {}))
    (bits, *_) = tags.get(ExifTags.Base.BitsPerSample, (16,))
    values = np.asarray(ImageOps.exif_transpose(picture))
    if picture.mode == "F":
        # No header says what white is, so it is the least of the usual values that the picture nearly keeps to.
        brightest = values.max(initial=0, where=np.isfinite(values))
        white = next((white for white in (1, 255) if brightest < 2 * white), 65535)
        grey = np.rint(np.nan_to_num(values).clip(0, white) * (255 / white)).astype(np.uint8)
    else:
        if bits > 16:  # Such files mostly hold narrower values.
            unsigned = tags.get(ExifTags.Base.SampleFormat, (1,))[0] == 1
            values = values.view(np.uint32) if unsigned else values
            bits = next((bits for bits in (8, 16) if values.max() < 1 << bits), 31 + unsigned)
        grey = (values.clip(0) >> (bits - 8)).astype(np.uint8)
    narrow = Image.fromarray(~grey if tags.get(ExifTags.Base.PhotometricInterpretation) == 0 else grey)
    if "transparency" in picture.info:
        narrow.putalpha(Image.fromarray(values != picture.info["transparency"]))
    narrow.save(buffer := io.BytesIO(), "PNG", compress_level=0)
    return buffer.getvalue()


def _frame_list(data: bytes) -> File:
    texts = data.split(b",", _MOST_SAMPLED)
    pixels, first = 0, None
    for index, text in enumerate(texts[:_MOST_SAMPLED]):
        frame = _picture(sent := base64.b64decode(text))
        pixels, first = pixels + frame.pixels, first or frame.extent
        limits.at_most(pixels, limits.REQUEST_PIXELS, "the request's pixel count")
        if frame.data is not sent:
            texts[index] = base64.b64encode(frame.data)
    assert first
    return File(b",".join(texts), Extent(first.width, first.height, len(texts)), pixels)


def _open(data: bytes) -> Any:
    # A playlist names other files or URLs, which FFmpeg would open. With no protocol allowed, it fails here.
    return av.open(io.BytesIO(data), "r", options={"protocol_whitelist": "none"})


def _seconds(container: Any) -> float:
    return float(max(0, container.duration or 0) / av.time_base)


def _video(data: bytes) -> File:
    with _open(data) as container:
        if not container.streams.video:
            raise invalid("it has no video stream")
        # A writer that cannot seek back leaves the length out, or leaves a placeholder for it.
        if not _seconds(container) or container.streams.video[0].frames > len(data):
            data = _with_duration(container)
        else:
            return _measured(data, container)
    with _open(data) as container:
        return _measured(data, container)


def _measured(data: bytes, container: Any) -> File:
    stream, seconds = container.streams.video[0], _seconds(container)
    count = stream.frames or int(seconds * (stream.average_rate or 0))
    limits.at_most(count, limits.VIDEO_FRAMES, "its frame count")
    sampled = min(count or _MOST_SAMPLED, _MOST_SAMPLED, max(_FEWEST_SAMPLED, int(seconds * _SAMPLED_PER_SECOND)))
    extent = Extent(stream.width, stream.height, count, seconds)
    return File(data, extent, stream.width * stream.height * sampled)


def _with_duration(container: Any) -> bytes:
    """Copies the frames, undecoded, into a file whose headers are whole."""
    source, packets = container.streams.video[0], []
    for packet in container.demux(source):
        if packet.size:
            packets.append(packet)
            limits.at_most(len(packets), limits.VIDEO_FRAMES, "its frame count")
    if not packets:
        raise invalid("it has no frames")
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
        for packet in packets:
            packet.stream, packet.pts = stream, packet.pts - start
            packet.dts = None if packet.dts is None else packet.dts - start
            whole.mux(packet)
    return buffer.getvalue()
