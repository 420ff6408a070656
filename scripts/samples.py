"""Media made on the spot, for the demo, the tests and the chaos run."""

import base64
import contextlib
import io
import os
import wave
from typing import Any

import av
import numpy as np
import psutil
from PIL import Image, ImageDraw


def encoded(image: Image.Image, kind: str = "PNG", **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def circle(colour: str) -> bytes:
    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).ellipse((96, 96, 416, 416), fill=colour)
    return encoded(image)


def pattern(seed: int, width: int = 320, height: int = 192) -> Image.Image:
    """Coloured tiles, different for each seed."""
    tiles = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), dtype=np.uint8)
    return Image.fromarray(tiles).resize((width, height), Image.Resampling.NEAREST)


def picture(seed: int, width: int = 320, height: int = 192) -> bytes:
    return encoded(pattern(seed, width, height))


class Pipe(io.BytesIO):
    """A buffer that cannot seek, so that a media writer cannot go back to fill in a duration."""

    def seekable(self) -> bool:
        return False


def start_encoding(file: av.container.OutputContainer) -> None:
    """As root, the AV1 encoder gives its threads and its caller real-time priority, and never takes it back."""
    file.start_encoding()
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            if os.sched_getscheduler(thread.id) == os.SCHED_FIFO:
                os.sched_setscheduler(thread.id, os.SCHED_OTHER, os.sched_param(0))


def video(
    seed: int,
    frames: int = 8,
    width: int = 128,
    height: int = 96,
    *,
    container: str = "mp4",
    codec: str = "mpeg4",
    piped: bool = False,
) -> bytes:
    buffer = Pipe() if piped else io.BytesIO()
    with av.open(buffer, "w", format=container) as file:
        stream: Any = file.add_stream(codec, rate=2)
        stream.width, stream.height = width, height
        start_encoding(file)
        for number in range(frames):
            file.mux(stream.encode(av.VideoFrame.from_image(pattern(seed * 1000 + number, width, height))))
        file.mux(stream.encode())
    return buffer.getvalue()


def tone(hertz: float, seconds: float = 1, rate: int = 16000) -> bytes:
    wave_form = np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((wave_form * 20000).astype("<i2").tobytes())
    return buffer.getvalue()


def part(modality: str, source: bytes | str, mime: str = "application/octet-stream") -> dict[str, Any]:
    """An OpenAI chat part."""
    url = source if isinstance(source, str) else f"data:{mime};base64,{base64.b64encode(source).decode()}"
    return {"type": f"{modality}_url", f"{modality}_url": {"url": url}}


def user(text: str, *parts: dict[str, Any]) -> list[dict[str, Any]]:
    """The messages of a one-turn chat."""
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}]


def interleaved(*pieces: str | dict[str, Any]) -> list[dict[str, Any]]:
    """The messages of a one-turn chat, with its texts and parts in the order given."""
    content = [{"type": "text", "text": each} if isinstance(each, str) else each for each in pieces]
    return [{"role": "user", "content": content}]
