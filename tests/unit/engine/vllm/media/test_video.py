"""Videos are sampled by time, by each of vLLM's own loaders."""

import asyncio
import io

import av
import numpy as np
import pytest
from vllm.multimodal.media import ImageMediaIO, VideoMediaIO

from pdserve_engine.errors import ServeError
from pdserve_engine.types import LoadedMedia
from scripts import samples
from tests.support.rendering.media import SLIDE, recording
from tests.support.rendering.processors import request_media

LOADERS = ["opencv", "qwen3_vl", "qwen2_vl", "opencv_dynamic", "glm46v", "molmo2", "nemotron_vl"]
FORMATS = {
    "mp4": {},
    "webm": {"container": "webm", "codec": "libvpx-vp9"},
    "a browser's webm": {"container": "webm", "codec": "libvpx", "piped": True},
    "matroska": {"container": "matroska"},
    "mpegts": {"container": "mpegts"},
}


def reader(loader, **options):
    return VideoMediaIO(ImageMediaIO(), video_backend=loader, **options)


def load(data, loader="qwen3_vl", **options):
    return asyncio.run(request_media([LoadedMedia("video", data, "")]).load(0, reader(loader, **options))).media


def assert_sampled_by_time(video, times, seconds):
    frames, metadata = video
    moments = np.array(metadata["frames_indices"]) / metadata["fps"]
    on_screen = np.searchsorted(times, moments * 1000 + 0.5) - 1
    assert metadata["duration"] == pytest.approx(seconds, abs=0.11) and np.diff([0, *moments, seconds]).max() < 1.1
    assert np.rint(frames.mean(axis=(1, 2, 3)) / 5).tolist() == on_screen.tolist()


@pytest.mark.parametrize("loader", LOADERS)
def test_a_slide_is_sampled_for_as_long_as_it_stands(loader):
    assert_sampled_by_time(load(recording(SLIDE, 10000), loader), SLIDE, 10)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_variable_rate_is_found_in_any_container(kind):
    assert_sampled_by_time(load(recording(SLIDE, 10000, **FORMATS[kind])), SLIDE, 10)


@pytest.mark.parametrize("kind", ["mp4", "webm"])
def test_a_last_frame_stands_to_the_end(kind):
    times = SLIDE[:21]
    assert_sampled_by_time(load(recording(times, 8000, **FORMATS[kind])), times, 8)


def test_another_decoder_does_not_bring_back_sampling_by_number():
    assert_sampled_by_time(load(recording(SLIDE, 10000), backend="torchcodec", seek_mode="exact"), SLIDE, 10)


@pytest.mark.parametrize("options", [{}, {"sound": 7}, {"container": "matroska", "sound": 7}, FORMATS["webm"]], ids=str)
def test_a_constant_rate_keeps_vllms_own_frames(options):
    data = recording([time + time % 3 for time in range(0, 4000, 100)], 4000, **options)
    (frames, metadata), (expected, expected_metadata) = load(data), reader("qwen3_vl").load_bytes(data).media
    assert metadata == expected_metadata and np.array_equal(frames, expected)


@pytest.mark.parametrize("loader", LOADERS)
def test_a_video_of_one_frame_is_that_frame_twice(loader):
    frames, _ = load(samples.video(1, 1), loader)
    first = reader("opencv").load_bytes(samples.video(1, 8)).media[0][0]
    assert len(frames) >= 2 and (frames == first).all()


@pytest.mark.parametrize("rotation", [90, -90, 180])
def test_a_turned_video_is_upright_at_any_rate(rotation):
    def turned(count):
        with av.open(io.BytesIO(samples.video(1, count))) as source, av.open(out := io.BytesIO(), "w", "mp4") as file:
            stream = file.add_stream_from_template(source.streams.video[0])
            stream.set_display_rotation(rotation)
            for packet in source.demux():
                packet.stream = stream
                file.mux([packet] * bool(packet.size))
        return load(out.getvalue())[0][0]

    assert np.array_equal(turned(1), turned(8)) and not np.array_equal(turned(8), load(samples.video(1))[0][0])


@pytest.mark.parametrize(
    ("container", "codec", "layout"), [("webm", "libvpx-vp9", "yuva420p"), ("mov", "qtrle", "argb")]
)
def test_a_videos_transparency_is_white(container, codec, layout):
    pixels = np.zeros((48, 64, 4), np.uint8)
    pixels[:, 32:, 3] = 255
    with av.open(buffer := io.BytesIO(), "w", format=container) as file:
        stream = file.add_stream(codec, rate=2)
        stream.width, stream.height, stream.pix_fmt = 64, 48, layout
        for _ in range(4):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgba")))
        file.mux(stream.encode())
    frames, _ = load(buffer.getvalue())
    assert len(frames) == 4 and frames[:, :, :24].min() > 250 and frames[:, :, 40:].max() < 5


@pytest.mark.parametrize(("container", "codec"), [("mpegts", "libx264"), ("mpeg", "mpeg2video")])
def test_a_broadcast_stream_is_read_from_its_first_frame(container, codec):
    times = range(0, 2000, 40)
    assert_sampled_by_time(load(recording(times, 2000, container, codec, rate=25)), times, 2)


def test_av1_is_read():
    frames, _ = load(samples.video(1, 4, codec="libsvtav1"))
    assert len(frames) == 4 and np.abs(frames[3] - np.asarray(samples.pattern(1003, 128, 96), int)).mean() < 20


@pytest.mark.parametrize(("container", "codec"), [("mp4", "mpeg4"), ("webm", "libvpx"), ("avi", "mpeg4")])
def test_a_video_that_is_cut_short_is_refused(container, codec):
    data = samples.video(1, 20, container=container, codec=codec)
    with pytest.raises(ServeError, match="it is cut short"):
        load(data[: len(data) // 2])
