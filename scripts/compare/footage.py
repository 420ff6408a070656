"""Video as a camera makes it. `pdserve bench` writes only the frames that a model samples, which decode far faster."""

import io
import random
from fractions import Fraction

import av
from PIL import ImageChops

from pdserve.tools.bench.targets.target import Body
from pdserve.tools.bench.workloads import media
from scripts import samples

SECONDS, SIZE, FRAMES_PER_SECOND = 30, (1280, 720), 30

_SHOT_FRAMES = 2 * FRAMES_PER_SECOND
_BITS_PER_SECOND = 2_500_000
_PAN_PIXELS = 3


def video() -> Body:
    """A chat part with a new H.264 MP4. One shot is encoded and then repeated, which is no less work to decode."""
    scene, file = media.scene(SIZE, random.Random()), io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=FRAMES_PER_SECOND, options={"preset": "veryfast"})
        (stream.width, stream.height), stream.pix_fmt, stream.bit_rate = SIZE, "yuv420p", _BITS_PER_SECOND
        frames = (ImageChops.offset(scene, _PAN_PIXELS * number, 0) for number in range(_SHOT_FRAMES))
        shot = [packet for frame in frames for packet in stream.encode(av.VideoFrame.from_image(frame))]
        shot += stream.encode()
        for start in range(0, SECONDS * FRAMES_PER_SECOND, _SHOT_FRAMES):
            for packet in shot:
                copy = av.Packet(bytes(packet))
                copy.stream, copy.is_keyframe = stream, packet.is_keyframe
                copy.time_base, copy.duration = Fraction(1, FRAMES_PER_SECOND), 1
                copy.pts, copy.dts = start + (packet.pts or 0), start + (packet.dts or 0)
                container.mux(copy)
    return samples.part("video", file.getvalue(), "video/mp4")
