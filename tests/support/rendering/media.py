"""Files in the forms that phones, screen recorders and sound editors write."""

import io
from fractions import Fraction

import av
import numpy as np
import pillow_heif

from scripts import samples

RATE = 48000
TONE = (0.3 * np.sin(2 * np.pi * 440 * np.arange(2 * RATE) / RATE)).astype(np.float32)
# Two seconds of motion, a slide that stands for six, and two more of motion.
SLIDE = [*range(0, 2001, 100), *range(8000, 10000, 100)]


def recording(times, end, container="mp4", codec="libx264", piped=False, sound=0, numbers=None, rate=10):
    """Frames at these milliseconds. A frame's brightness is five times its number."""
    buffer, tick = samples.Pipe() if piped else io.BytesIO(), Fraction(1, 1000)
    ends = dict(zip(times, [*times[1:], end], strict=True))
    with av.open(buffer, "w", format=container) as file:
        stream = file.add_stream(codec, rate=rate)
        stream.width, stream.height = 64, 48
        if codec != "mpeg2video":  # It has only a few fixed rates.
            stream.codec_context.time_base = tick
        audio = file.add_stream("aac", rate=8000, layout="mono") if sound else None
        samples.start_encoding(file)
        for number, time in [*zip(numbers or range(len(times)), times, strict=True), (0, None)]:
            frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), 5 * number, np.uint8))
            frame.pts, frame.time_base = time, tick
            for packet in stream.encode(None if time is None else frame):
                if packet.time_base == tick:
                    packet.duration = ends[packet.pts] - packet.pts
                file.mux(packet)
        if audio:
            frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), np.float32), "fltp", "mono")
            frame.rate, frame.pts = 8000, 0
            file.mux(audio.encode(frame) + audio.encode())
    return buffer.getvalue()


def heic(picture, **options):
    pillow_heif.from_pillow(picture).save(buffer := io.BytesIO(), quality=-1, chroma=444, **options)
    return buffer.getvalue()


def saved(container, codec, layout="stereo", wave=TONE, piped=False, options=None, **settings):
    """The first channel has the sound, and the others have none."""
    channels = np.zeros((av.AudioLayout(layout).nb_channels, len(wave)), np.float32)
    channels[0] = wave
    with av.open(buffer := samples.Pipe() if piped else io.BytesIO(), "w", container, options) as file:
        stream = file.add_stream(codec, rate=RATE, layout=layout, options=settings)
        frame = av.AudioFrame.from_ndarray(channels.T.reshape(1, -1).copy(), "flt", layout)
        frame.rate, frame.pts = RATE, 0
        file.mux(stream.encode(frame) + stream.encode())
    return buffer.getvalue()


def footage(seed, codec, options=None, frames=60, size=(96, 64), layout="yuv420p", container="mp4", tags=None, **later):
    """A pan over noise, so that every frame differs and depends on others. `later` is for `rewritten`."""
    (width, height), rng = size, np.random.default_rng(seed)
    scene = rng.integers(0, 256, (height // 4 + 1, width // 4 + frames, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    with av.open(buffer := io.BytesIO(), "w", format=container) as file:
        stream = file.add_stream(codec, rate=10, options=options)
        stream.width, stream.height, stream.pix_fmt, stream.thread_count = width, height, layout, 1
        for name, value in (tags or {}).items():
            setattr(stream.codec_context, name, value)
        samples.start_encoding(file)
        for number in range(frames):
            pixels = scene[:height, 2 * number : 2 * number + width] * (number > 0)  # Many videos open in black.
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
            frame.pts = number
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return rewritten(buffer.getvalue(), container, **later) if later else buffer.getvalue()


def rewritten(data, container="mp4", rotation=0, hidden=0, change=lambda packets: packets):
    """The same packets in a new file. In an MP4, an edit list hides the first `hidden` frames."""
    with av.open(io.BytesIO(data)) as source, av.open(buffer := io.BytesIO(), "w", format=container) as file:
        original = source.streams.video[0]
        stream = file.add_stream_from_template(original, opaque=True)
        if rotation:
            stream.set_display_rotation(rotation)
        shift = round(hidden / original.average_rate / original.time_base)
        for packet in change([packet for packet in source.demux(original) if packet.size]):
            packet.stream, packet.pts = stream, packet.pts - shift
            packet.dts = None if packet.dts is None else packet.dts - shift
            file.mux(packet)
    return buffer.getvalue()
