"""Synthetic pictures and video. Each differs from the last, so no cache has seen it."""

import base64
import io
import random
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image

Size = tuple[int, int]

# Noise blown up by this much compresses about as a photograph does. Raw noise would be several times the size.
_GRAIN = 12
_FRAMES_PER_SECOND = 2
_PAN_PIXELS = 4


def scene(size: Size, rng: random.Random) -> "Image":
    from PIL import Image

    width, height = (max(2, side // _GRAIN) for side in size)
    return Image.frombytes("RGB", (width, height), rng.randbytes(3 * width * height)).resize(size)


def _url(kind: str, file: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(file.getbuffer()).decode()}"


def picture(size: Size, rng: random.Random) -> str:
    """A JPEG, as a data URL."""
    scene(size, rng).save(file := io.BytesIO(), "JPEG", quality=85)
    return _url("image/jpeg", file)


def video(size: Size, frames: int, rng: random.Random) -> str:
    """An H.264 MP4 that pans across a scene, as a data URL."""
    import av
    from PIL import ImageChops

    view, file = scene(size, rng), io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=_FRAMES_PER_SECOND, options={"preset": "ultrafast"})
        (stream.width, stream.height), stream.pix_fmt = size, "yuv420p"
        for number in range(frames):
            frame = av.VideoFrame.from_image(ImageChops.offset(view, _PAN_PIXELS * number, 0))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return _url("video/mp4", file)
