"""What the readers of pictures, video and sound share. Each measures a file first, and decodes it only when asked."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import av

from pdserve_engine.errors import invalid

# A file may be this much shorter than its header says, since some writers miscount a header.
_SLACK_BYTES = 64
# A writer that cannot seek back puts a size from here up in place of the true one.
_PLACEHOLDER_BYTES = 1_000_000_000
_MOST_BOXES = 65536
_EBML, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"


@dataclass(frozen=True)
class Extent:
    """How large an item is. A video has the frames that the processor is sure to keep, and a recording only seconds."""

    width: int = 0
    height: int = 0
    frames: int = 1
    seconds: float = 0


@dataclass(frozen=True)
class File:
    """An item that has been measured."""

    extent: Extent
    pixels: int
    """The pixels that decoding will produce. A sample of sound takes about as much memory, and counts as one."""
    decode: Callable[[], Any]
    """Decodes the file, and returns what vLLM's own reader would. It blocks."""


def open_container(data: bytes) -> Any:
    # A playlist names other files or URLs, which FFmpeg would open. With no protocol allowed, it fails here.
    return av.open(io.BytesIO(data), "r", options={"protocol_whitelist": "none"}, metadata_errors="ignore")


def seconds(container: Any) -> float:
    return float(max(0, container.duration or 0) / av.time_base)


def require_whole(data: bytes) -> None:
    """Refuses a video or a recording that was cut short. Decoders would read it as a shorter one, in silence."""
    if len(data) + _SLACK_BYTES < (size := _declared_size(data)) < _PLACEHOLDER_BYTES:
        raise invalid(f"it is cut short: its header promises {size:,} bytes, and it has {len(data):,}")


def _declared_size(data: bytes) -> int:
    """The size that a WAV, AVI, AIFF, Matroska or MP4 file's header promises, or 0 if it promises none."""
    if data[:4] in (b"RIFF", b"FORM"):
        return 8 + int.from_bytes(data[4:8], "little" if data[:4] == b"RIFF" else "big")
    if data[:4] == _EBML and (start := data.find(_SEGMENT, 0, 256) + 4) > 4:
        width = 9 - data[start].bit_length()
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(data[start : start + width]) & unknown
        return 0 if size == unknown else start + width + size
    end = frames_end = 0
    for _ in range(_MOST_BOXES * (data[4:8] == b"ftyp")):
        size, kind = int.from_bytes(data[end : end + 4]), data[end + 4 : end + 8]
        size = int.from_bytes(data[end + 8 : end + 16]) if size == 1 else size
        if size < 8:
            break
        end += size
        frames_end = end if kind == b"mdat" else frames_end
    return frames_end
