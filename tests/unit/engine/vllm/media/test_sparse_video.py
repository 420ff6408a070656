"""Decoding only what the sampled frames need gives exactly what vLLM's own reader does."""

import random

import av
import numpy as np
import pytest

from pdserve_engine.errors import ServeError
from pdserve_engine.vllm.media.video import pixels, reading, sparse, whole
from pdserve_engine.vllm.media.video.reading import Options
from pdserve_engine.vllm.media.video.runs import Unproven
from tests.support.rendering.media import SLIDE, footage, recording, rewritten
from tests.unit.engine.vllm.media.test_video import LOADERS, reader


def x264(settings="", **others):
    return {"codec": "libx264", "options": {"x264-params": f"keyint=12:scenecut=0:b-adapt=0:{settings}"}, **others}


def x265(settings="", **others):
    fixed = "keyint=12:scenecut=0:b-adapt=0:log-level=none:pools=none:frame-threads=1"
    return {"codec": "libx265", "options": {"x265-params": f"{fixed}:{settings}", "preset": "ultrafast"}, **others}


VP9 = {"codec": "libvpx-vp9", "options": {"g": "20", "cpu-used": "8", "auto-alt-ref": "1", "lag-in-frames": "16"}}
AV1 = {"codec": "libsvtav1", "options": {"g": "20", "preset": "12", "svtav1-params": "lp=1"}}
DEEP = {"layout": "yuv420p10le"}
BT709 = {"colorspace": 1, "color_primaries": 1, "color_trc": 1}
SKIPPED = {
    "h264": x264("bframes=0"),
    "h264 with b-frames": x264("bframes=3:b-pyramid=none"),
    "h264 with a pyramid": x264("bframes=3:b-pyramid=normal:ref=4"),
    "h264 with open gops": x264("bframes=4:open-gop=1"),
    "h264 with intra refresh": x264("intra-refresh=1:bframes=2"),
    "h264 with slices and repeated headers": x264("slices=2:repeat-headers=1"),
    "h264 in matroska": x264(container="matroska"),
    "h264 in 10 bits": x264(**DEEP, tags=BT709),
    "h264 in 4:2:2": x264(layout="yuv422p"),
    "h264 in full range": x264(tags={**BT709, "color_range": 2}),
    "h264 that is cropped": x264(size=(90, 50), tags=BT709),
    "h264 with an edit list": x264(hidden=5),
    "h264 with an edit list past a key frame": x264(hidden=15),
    **{f"h264 turned by {angle}": x264(rotation=angle) for angle in (90, -90, 180)},
    "hevc with closed gops": x265("open-gop=0"),
    "hevc with open gops": x265("open-gop=1:bframes=4"),
    "hevc with decodable leading frames": x265("open-gop=0:min-keyint=12:radl=2"),
    "hevc with temporal layers": x265("temporal-layers=3"),
    "hevc in 10 bits, turned, with an edit list": x265(**DEEP, rotation=90, hidden=3),
    "vp9": {**VP9, "container": "webm"},
    "vp9 of an odd size": {**VP9, "size": (97, 65)},
    "av1": AV1,
    "av1 in 10 bits": {**AV1, **DEEP, "container": "webm"},
}


def garbled(packets):
    """Damages the data of the last key frame but one."""
    place = [n for n, packet in enumerate(packets) if packet.is_keyframe][-2]
    old = packets[place]
    new = packets[place] = av.Packet(bytes(old)[:60] + b"\x55" * (old.size - 60))
    new.pts, new.dts, new.time_base, new.duration, new.is_keyframe = old.pts, old.dts, old.time_base, old.duration, True
    return packets


def from_the_second_key_frame(packets):
    return packets[[n for n, packet in enumerate(packets) if packet.is_keyframe][1] :]


def timed_in_stored_order(packets):
    for packet, time in zip(packets, sorted(packet.pts for packet in packets), strict=True):
        packet.pts = time
    return packets


WHOLE = {
    "interlaced": x264("interlaced=1"),
    "damaged": x264(change=garbled),
    "begun at an open gop": x265("open-gop=1:bframes=4", container="matroska", change=from_the_second_key_frame),
    "with wrong times": x264(change=timed_in_stored_order),
    "in an avi": x264(container="avi"),
    "mpeg-4": {"codec": "mpeg4"},
}


@pytest.fixture
def decoded(monkeypatch):
    """For each video whose frames came the short way, how many packets were decoded."""
    counts, fed, real_frames, real_run = [], [], sparse.frames, sparse._run

    def frames(*arguments):
        fed.clear()
        result = real_frames(*arguments)
        counts.append(sum(fed))
        return result

    monkeypatch.setattr(sparse, "frames", frames)
    monkeypatch.setattr(sparse, "_run", lambda decoder, run: fed.append(len(run)) or real_run(decoder, run))
    monkeypatch.setattr(sparse, "_CORES", 4)
    return counts


def assert_as_in_vllm(data, loader="opencv", planar=False, **options):
    ours, our_metadata = reading.read(data, reader(loader, **options), Options(planar)).decode().media
    theirs, metadata = reader(loader, **options).load_bytes(data).media
    assert our_metadata == metadata and np.array_equal(ours, theirs)


@pytest.mark.parametrize("kind", SKIPPED)
def test_the_frames_are_vllms_and_fewer_are_decoded(kind, decoded):
    data = footage(len(kind), **SKIPPED[kind])
    for count in (2, random.Random(kind).randrange(5, 30), -1):
        assert_as_in_vllm(data, num_frames=count, planar=count > 2)
    assert len(decoded) == 3 and decoded[0] < 45


@pytest.mark.parametrize("kind", WHOLE)
def test_a_doubtful_video_is_left_to_vllm(kind, decoded):
    assert_as_in_vllm(footage(len(kind), **WHOLE[kind]), num_frames=11)
    assert not decoded


@pytest.mark.parametrize("loader", [*LOADERS, "glm5next"])
def test_each_loader_picks_its_own_frames(loader, decoded):
    assert_as_in_vllm(footage(1, **x264()), loader)
    assert len(decoded) == (loader != "glm5next")  # It seeks by time.


def test_hdr_gets_opencvs_own_colours():
    hlg = {"colorspace": 9, "color_primaries": 9, "color_trc": 18}
    assert_as_in_vllm(footage(1, **x265(**DEEP, tags=hlg, frames=6)), num_frames=2)


def test_a_camera_that_jitters_or_has_longer_sound_keeps_vllms_count_of_frames(decoded):
    times = [time + min(time, 4000 - time) // 10 for time in range(0, 4000, 100)]
    for options in ({}, {"container": "matroska", "sound": 7}):
        assert_as_in_vllm(recording(times, 4000, **options), num_frames=7)
    assert len(decoded) == 2


def test_colours_that_opencv_converts_differently_are_noticed_despite_a_black_first_frame(decoded, monkeypatch):
    real = pixels.Converter.__init__

    def ignoring_tags(converter, *arguments):
        real(converter, *arguments)
        converter._options["src_colorspace"] = "ITU601"

    monkeypatch.setattr(pixels.Converter, "__init__", ignoring_tags)
    monkeypatch.setattr(pixels, "_noise_matches", pixels._noise_matches.__wrapped__)
    assert_as_in_vllm(footage(1, **x264(tags=BT709)), num_frames=4)
    assert not decoded


@pytest.mark.parametrize("options", [{}, {"container": "webm", "codec": "libvpx-vp9"}], ids=str)
def test_a_variable_rate_gives_the_same_frames_either_way(options, decoded, monkeypatch):
    def unproven(*_):
        raise Unproven

    file = reading.read(recording(SLIDE, 10000, **options), reader("qwen3_vl"), Options(planar=True))
    with monkeypatch.context() as patch:
        patch.setattr(whole, "frames", None)
        short = file.decode().media
    monkeypatch.setattr(sparse, "frames", unproven)
    long = file.decode().media
    assert short[1] == long[1] and np.array_equal(short[0], long[0])


def test_a_file_that_is_cut_short_is_refused_or_has_fewer_frames(decoded):
    data = footage(1, **x264())
    assert_as_in_vllm(rewritten(data, change=lambda packets: packets[:29]), num_frames=6)
    assert decoded
    with pytest.raises(ServeError, match="cut short"):
        reading.read(data[: len(data) // 2], reader("opencv"), Options())
