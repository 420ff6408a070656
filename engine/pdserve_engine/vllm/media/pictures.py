"""Reads pictures and lists of frames as viewers do, by rewriting those that vLLM would refuse or misread."""

import base64
import copy
import functools
import io
from typing import Any

import av
import numpy as np
from PIL import ExifTags, Image, ImageOps
from vllm.multimodal.image import ALLOWED_IMAGE_FORMATS

from pdserve_engine import limits
from pdserve_engine.errors import invalid
from pdserve_engine.vllm.compat import decoders
from pdserve_engine.vllm.media import jpeg
from pdserve_engine.vllm.media.files import Extent, File

_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")
_PNG_DEPTH_BYTE = 24

# Pillow's own limit is below what a phone's camera gives.
Image.MAX_IMAGE_PIXELS = limits.PICTURE_PIXELS
decoders.report_broken_pictures()


def read(data: bytes, media_io: Any) -> File:
    with _open(data) as picture:
        extent = Extent(*picture.size)
    limits.at_most(pixels := extent.width * extent.height, limits.PICTURE_PIXELS, "its pixel count")
    return File(extent, pixels, lambda: _decode(data, media_io))


def read_frames(data: bytes, media_io: Any) -> File:
    """Reads a video that comes as base64 pictures, with commas between them."""
    limits.at_most(count := data.count(b",") + 1, limits.VIDEO_FRAMES, "its frame count")
    texts, media_io, image_io = data.split(b","), copy.copy(media_io), media_io.image_io
    if 0 < media_io.num_frames < count:  # vLLM would keep the first frames, and drop the rest of the video.
        numbers = media_io.kwargs.get("frames_indices") or range(count)
        if len(numbers) != count:
            raise invalid(f"it has {count} frames, and frames_indices has {len(numbers)} entries")
        chosen = np.linspace(0, count - 1, media_io.num_frames, dtype=int)
        texts = [texts[place] for place in chosen]
        media_io.kwargs = {"total_num_frames": count, **media_io.kwargs, "frames_indices": [numbers[n] for n in chosen]}
    elif count == 1:  # Models take frames in pairs.
        texts *= 2
        numbers = media_io.kwargs.get("frames_indices") or [0]
        total = max(2, media_io.kwargs.get("total_num_frames", 0))
        media_io.kwargs = {**media_io.kwargs, "frames_indices": [*numbers] * 2, "total_num_frames": total}
    pixels = 0
    for text in texts:
        frame = read(base64.b64decode(text), image_io)
        limits.at_most(pixels := pixels + frame.pixels, limits.REQUEST_PIXELS, "the request's pixel count")
    media_io.image_io = copy.copy(image_io)
    media_io.image_io.load_bytes = lambda frame: _decode(frame, image_io)
    extent = Extent(frame.extent.width, frame.extent.height)  # The processor may sample a list for itself.
    return File(extent, pixels, lambda: media_io.load_base64("video/jpeg", b",".join(texts).decode()))


@functools.cache
def _register_heif() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener()


def _open(data: bytes) -> Image.Image:
    formats = list(ALLOWED_IMAGE_FORMATS)
    if data[4:8] == b"ftyp" and any(brand in data[8 : int.from_bytes(data[:4])] for brand in _HEIC_BRANDS):
        _register_heif()
        formats = ["HEIF"]
    try:
        return Image.open(io.BytesIO(data), formats=formats)
    except Image.DecompressionBombError:
        raise invalid(f"its pixel count is over the limit of {limits.PICTURE_PIXELS:,}") from None


def _decode(data: bytes, media_io: Any) -> Any:
    with _open(data) as picture:
        if picture.format in ("JPEG", "MPO"):
            return _decode_jpeg(data, media_io)
        if plain := _plain(picture, data):
            plain.save(buffer := io.BytesIO(), "PNG", compress_level=0, icc_profile=None)
            data = buffer.getvalue()
    return media_io.load_bytes(data)


def _decode_jpeg(data: bytes, media_io: Any) -> Any:
    try:
        loaded = media_io.load_bytes(data)
    except ValueError as error:
        if not isinstance(error.__cause__, OSError):  # The picture is over one of vLLM's limits.
            raise
        if jpeg.is_whole(data):
            return media_io.load_bytes(data + jpeg.END)
    else:
        if not jpeg.may_be_padded(loaded.media) or jpeg.is_whole(data):
            return loaded
    raise invalid("it is cut short or damaged, and a part of the picture is missing")


def _plain(picture: Image.Image, data: bytes) -> Image.Image | None:
    """The same picture in a form that vLLM reads correctly, or None if it is in such a form already."""
    if picture.mode[0] in "IF":  # Pillow narrows deep colour as it reads it, but clips deep grey.
        return _in_eight_bits(picture)
    if picture.format == "PNG" and picture.mode in ("L", "RGB") and "transparency" in picture.info:
        return ImageOps.exif_transpose(_with_alpha(picture, data))
    # vLLM finds a palette's transparency only where the file lists it apart from the colours.
    in_palette = picture.mode == "P" and picture.has_transparency_data and "transparency" not in picture.info
    if picture.format == "HEIF" or in_palette:
        return ImageOps.exif_transpose(picture).convert("RGBA" if picture.has_transparency_data else "RGB")
    return None


def _with_alpha(picture: Image.Image, data: bytes) -> Image.Image:
    """Turns a PNG's transparent colour into alpha. The file names it at its own depth, but Pillow reads 8 bits."""
    picture.load()
    colour, depth, values = picture.info.pop("transparency"), data[_PNG_DEPTH_BYTE], np.asarray(picture)
    if depth == 16:
        (frame, *_) = av.CodecContext.create("png", "r").decode(av.Packet(data))
        opaque = frame.to_ndarray()[..., 3] != 0
    elif picture.mode == "L":
        opaque = values != colour * 255 // (2**depth - 1)
    else:
        opaque = (values != colour).any(axis=-1)
    picture.putalpha(Image.fromarray(opaque))
    return picture


def _in_eight_bits(picture: Image.Image) -> Image.Image:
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
    return narrow
