"""Pictures are read as viewers read them, and one that has lost content is refused."""

import base64
import io
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image
from vllm.multimodal.media import ImageMediaIO, VideoMediaIO

from pdserve_engine.errors import ServeError
from pdserve_engine.types import LoadedMedia
from pdserve_engine.vllm.media import decoding, pictures
from scripts.samples import encoded, pattern
from tests.support.rendering.media import heic
from tests.support.rendering.processors import request_media
from tests.unit.engine.vllm.media.test_decoding import decode

PICTURE = pattern(1)
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 128, 3), dtype=np.uint8))
WHITE = [255, 255, 255]


def pixels(data):
    return np.asarray(decode("image", data)[0].media)


def test_heic_is_read_upright_and_with_its_transparency():
    picture = pattern(1, 96, 64)
    assert np.allclose(pixels(heic(picture)), picture, atol=3)
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    assert np.allclose(pixels(heic(picture, exif=exif.tobytes())), np.rot90(picture, -1), atol=3)
    picture.putalpha(0)
    assert (pixels(heic(picture)) == 255).all()


def test_a_worker_that_cannot_read_heic_says_so(monkeypatch, caplog):
    data = heic(pattern(1, 64, 64))
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    pictures._register_heif.cache_clear()
    decoding.warn_of_missing_packages()
    assert "pillow_heif is missing" in caplog.text
    with pytest.raises(ServeError, match=r"lacks a package .*pillow_heif"):
        pixels(data)


JPEGS = {
    "baseline": encoded(NOISE, "JPEG"),
    "tiles": encoded(PICTURE, "JPEG"),
    "grey": encoded(NOISE.convert("L"), "JPEG"),
    "progressive": encoded(NOISE, "JPEG", progressive=True),
    "restarts": encoded(NOISE, "JPEG", restart_marker_rows=1),
}


@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_is_read_without_its_end_marker_but_not_without_its_content(kind):
    data = JPEGS[kind]
    for lost in (1, 2):
        assert np.array_equal(pixels(data[:-lost]), pixels(data))
    last_part = max(data.rfind(b"\xff\xda"), data.rfind(b"\xff\xd4") if kind == "restarts" else 0)
    for kept in {len(data) - 12, len(data) - 100, len(data) * 2 // 3, last_part} - {data.find(b"\xff\xda")}:
        with pytest.raises(ServeError, match=r"cut short|corrupt"):
            pixels(data[:kept])


def test_a_jpeg_that_was_cut_and_then_closed_is_refused_and_a_grey_one_is_not():
    with pytest.raises(ServeError, match="a part of the picture is missing"):
        pixels(JPEGS["baseline"][:3000] + b"\xff\xd9")
    grey = Image.new("RGB", (64, 64), (128, 128, 128))
    for data in (encoded(grey, "JPEG"), encoded(grey, "JPEG", progressive=True), encoded(grey, "JPEG") + b"trailer"):
        assert (pixels(data) == 128).all()


def png(depth, kind, row, width, *chunks, rows=1):
    header = struct.pack(">IIBBBBB", width, rows, depth, kind, 0, 0, 0)
    parts = [b"IHDR" + header, *chunks, b"IDAT" + zlib.compress(b"\0" + row), b"IEND"]
    framed = (struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part)) for part in parts)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_a_png_that_breaks_off_is_refused():
    unknown_filter = png(8, 2, bytes(3) + b"\x09" + bytes(3), 1, rows=2)
    for data in (unknown_filter, encoded(NOISE)[:9000]):
        with pytest.raises(ServeError, match="corrupt"):
            pixels(data)


def shorts(*values):
    return struct.pack(f">{len(values)}H", *values)


def two_pixels(mode, kind, **options):
    picture = Image.fromarray(np.array([[[9, 9, 9, 0], [0, 0, 0, 255]]], np.uint8))
    return encoded(picture.convert(mode), kind, **options)


TRANSPARENT_THEN_BLACK = {
    "rgb": png(8, 2, bytes([9, 0, 0, 0, 0, 0]), 2, b"tRNS" + shorts(9, 0, 0)),
    "16-bit rgb": png(16, 2, shorts(7, 0, 0, 8, 0, 0), 2, b"tRNS" + shorts(7, 0, 0)),
    "grey": png(8, 0, bytes([9, 0]), 2, b"tRNS" + shorts(9)),
    "4-bit grey": png(4, 0, b"\x50", 2, b"tRNS" + shorts(5)),
    "2-bit grey": png(2, 0, b"\x40", 2, b"tRNS" + shorts(1)),
    "palette": png(8, 3, bytes([1, 0]), 2, b"PLTE" + bytes([0, 0, 0, 9, 9, 9]), b"tRNS\xff\0"),
    "16-bit grey and alpha": png(16, 4, shorts(9, 0, 0, 65535), 2),
    "grey and alpha": two_pixels("LA", "PNG"),
    "gif": two_pixels("RGBA", "GIF"),
    "webp": two_pixels("RGBA", "WEBP", lossless=True),
    "tiff": two_pixels("RGBA", "TIFF"),
    "tga": two_pixels("RGBA", "TGA"),
}


@pytest.mark.parametrize("kind", TRANSPARENT_THEN_BLACK)
def test_every_kind_of_transparency_is_white(kind):
    assert pixels(TRANSPARENT_THEN_BLACK[kind]).tolist() == [[WHITE, [0, 0, 0]]]


async def listed(*frames):
    item = LoadedMedia("video", b",".join(map(base64.b64encode, frames)), "", True)
    return (await request_media([item]).load(0, VideoMediaIO(ImageMediaIO()))).media


async def test_a_long_list_of_frames_is_sampled_to_its_end():
    frames, metadata = await listed(*(encoded(Image.new("L", (8, 8), number)) for number in range(80)))
    assert frames[:, 0, 0, 0].tolist() == metadata["frames_indices"] == np.linspace(0, 79, 32, dtype=int).tolist()
    assert metadata["duration"] == 80


async def test_a_list_of_one_frame_is_a_pair():
    frames, _ = await listed(JPEGS["baseline"][:-2])
    assert np.array_equal(frames, [np.asarray(Image.open(io.BytesIO(JPEGS["baseline"])))] * 2)
