"""Tells a JPEG that lacks only its end marker from one that has lost a part of its picture."""

import io
import re
from typing import Any

from PIL import Image

END = b"\xff\xd9"
_GREY = (128, 128, 128)
# The decoder reads a few bytes past the data. These two fillers differ in every bit, and neither is a marker.
_FILLERS = (b"\x55" * 16, b"\xaa" * 16)
_SCAN = re.compile(rb"\xff\xda\x00(?:\x08\x01..|\x0a\x02.{4}|\x0c\x03.{6}|\x0e\x04.{8})(...)", re.DOTALL)


def may_be_padded(picture: Any) -> bool:
    """Whether a corner is the grey that the decoder paints after an early end marker. Rotation may move it."""
    corners = ((0, 0), (-1, 0), (0, -1), (-1, -1))
    return isinstance(picture, Image.Image) and any(picture.getpixel(corner) == _GREY for corner in corners)


def is_whole(data: bytes) -> bool:
    """Whether the pixels are the same whatever follows the data."""
    data, pixels = data.removesuffix(END).removesuffix(END[:1]), []
    for filler in _FILLERS:
        with Image.open(io.BytesIO(data)) as header:
            progressive, channels = "progressive" in header.info, len(header.getbands())
        if progressive and _coefficients(data) < 64 * channels:
            return False
        # A progressive picture is drawn only at the marker. Any other fails without one if it needs more data.
        with Image.open(io.BytesIO(data + filler + END * progressive)) as picture:
            try:
                pixels.append(picture.tobytes())
            except OSError:
                return False
    return pixels[0] == pixels[1]


def _coefficients(data: bytes) -> int:
    """How many coefficients the progressive scans bring to their last bit. A scan of all 64 is a thumbnail's."""
    scans = ((scan[0][4], *scan[1]) for scan in _SCAN.finditer(data))
    return sum(count * (last - first + 1) for count, first, last, bits in scans if not bits & 15 and last - first < 63)
