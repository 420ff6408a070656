"""What is refused or rewritten before vLLM decodes it."""

import asyncio
import base64
import io

import av
import numpy as np
import pytest
from PIL import ExifTags, Image
from vllm.multimodal.media import AudioMediaIO, ImageMediaIO, VideoMediaIO

from pdserve_engine import limits
from pdserve_engine.errors import ServeError
from pdserve_engine.types import LoadedMedia
from scripts import samples
from tests.support.rendering.processors import request_media

READERS = {"image": ImageMediaIO(), "video": VideoMediaIO(ImageMediaIO()), "audio": AudioMediaIO()}


def decode(modality, *files):
    media = request_media([LoadedMedia(modality, data, "") for data in files])
    return [asyncio.run(media.load(index, READERS[modality])) for index in range(len(files))]


@pytest.mark.parametrize(
    ("modality", "data"), [("video", samples.video(1)), ("audio", samples.tone(440))], ids=["video", "audio"]
)
def test_a_playlist_cannot_read_the_workers_files(tmp_path, monkeypatch, modality, data):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private").write_bytes(data)
    assert decode(modality, data)
    with pytest.raises(ServeError, match="unknown format"):
        decode(modality, b"ffconcat version 1.0\nfile private\n")


def test_the_pixels_of_a_whole_request_are_bounded(monkeypatch):
    monkeypatch.setattr(limits, "REQUEST_PIXELS", 25_000)
    assert len(decode("image", *[samples.picture(1, 100, 100)] * 2)) == 2
    with pytest.raises(ServeError, match=r"item 3 .* pixel count is 30,000; the limit is 25,000"):
        decode("image", *[samples.picture(1, 100, 100)] * 3)
    with pytest.raises(ServeError, match="pixel count is 98,304"):
        decode("video", samples.video(1, frames=8, width=128, height=96))


@pytest.mark.parametrize(
    ("options", "frames"),
    [
        ({}, 32),
        ({"num_frames": -1}, 40),
        ({"video_backend": "qwen3_vl", "fps": 0.5}, 10),
        ({"video_backend": "molmo2", "frame_sample_mode": "fps", "sampling_fps": 1}, 20),
    ],
    ids=str,
)
async def test_a_video_counts_for_the_frames_that_are_sampled(options, frames):
    media = request_media([LoadedMedia("video", samples.video(1, 40), "")])
    file = await media.measure(0, VideoMediaIO(ImageMediaIO(), **options))
    assert file.pixels == frames * 128 * 96 == file.decode().media[0].size // 3


def test_a_videos_frames_are_bounded(monkeypatch):
    monkeypatch.setattr(limits, "VIDEO_FRAMES", 7)
    with pytest.raises(ServeError, match="frame count is 8; the limit is 7"):
        decode("video", samples.video(1, frames=8))


@pytest.mark.parametrize(
    ("container", "codec", "whole"),
    [
        ("webm", "libvpx", "webm"),
        ("webm", "libvpx-vp9", "webm"),
        ("matroska", "libx264", "matroska"),
        ("h264", "libx264", "mp4"),
        ("avi", "mpeg4", "avi"),
        ("ivf", "libvpx", "ivf"),
    ],
)
def test_a_video_with_no_duration_is_read_as_the_same_video_with_one(container, codec, whole):
    piped = samples.video(1, 40, container=container, codec=codec, piped=True)
    videos = decode("video", piped, samples.video(1, 40, container=whole, codec=codec))
    (frames, metadata), (expected, expected_metadata) = (each.media for each in videos)
    assert metadata == expected_metadata and metadata["duration"] == 20
    assert np.array_equal(frames, expected)


def test_a_recording_that_was_cut_off_keeps_its_first_frames():
    piped = samples.video(1, 20, container="webm", codec="libvpx", piped=True)
    (cut, _), (whole, _) = (each.media for each in decode("video", piped[: len(piped) // 2], piped))
    assert 5 < len(cut) < 20 and np.array_equal(cut, whole[: len(cut)])


def test_sound_with_no_duration_is_read_whole():
    pipe = samples.Pipe()
    with av.open(io.BytesIO(samples.tone(440, 2, 48000))) as source, av.open(pipe, "w", format="webm") as container:
        stream = container.add_stream("libopus", rate=48000, layout="mono")
        for frame in [*source.decode(audio=0), None]:
            container.mux(stream.encode(frame))
    (loaded,) = decode("audio", pipe.getvalue())
    wave, rate = getattr(loaded, "media", loaded)
    assert len(wave) / rate == pytest.approx(2, abs=0.05)


GREY = np.asarray(samples.pattern(1).convert("L"))
WIDE = GREY.astype(np.uint16) * 257


def saved(values, kind, **options):
    return samples.encoded(Image.fromarray(values), kind, **options)


DEEP = {
    "png": saved(WIDE, "PNG"),
    "tiff": saved(WIDE, "TIFF"),
    "big-endian tiff": saved(WIDE.astype(">u2"), "TIFF"),
    "tiff in which 0 is white": saved(~WIDE, "TIFF", tiffinfo={ExifTags.Base.PhotometricInterpretation: 0}),
    "jpeg 2000": saved(WIDE, "JPEG2000"),
    "pgm": saved(WIDE, "PPM"),
    "10-bit pgm": b"P5 320 192 1023 " + (WIDE >> 6).astype(">u2").tobytes(),
    "8 bits in 32": saved(GREY.astype(np.int32), "TIFF"),
    "16 bits in 32": saved(WIDE.astype(np.int32), "TIFF"),
    "32 bits": saved(WIDE.astype(np.int32) << 15, "TIFF"),
    "floats to 1": saved(GREY.astype(np.float32) / 255, "TIFF"),
    "floats to 255": saved(GREY.astype(np.float32), "TIFF"),
}


def assert_same_picture(deep, plain):
    assert np.array_equal(*(np.asarray(each.media) for each in decode("image", deep, plain)))


@pytest.mark.parametrize("kind", DEEP)
def test_a_deep_picture_is_read_as_the_same_picture_in_eight_bits(kind):
    assert_same_picture(DEEP[kind], saved(GREY, "PNG"))


def test_a_deep_picture_keeps_its_orientation_and_transparency():
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    deep, plain = (saved(values, "PNG", exif=exif, transparency=int(values[0, 0])) for values in (WIDE, GREY))
    assert_same_picture(deep, plain)


async def test_deep_frames_in_a_list_are_narrowed_too():
    frames = b",".join(base64.b64encode(saved(values, "PNG")) for values in (WIDE, GREY))
    video = await request_media([LoadedMedia("video", frames, "", True)]).load(0, READERS["video"])
    assert np.array_equal(*video.media[0])
