"""What is refused before vLLM decodes it."""

import pytest
from vllm.multimodal.media import AudioMediaIO, ImageMediaIO, VideoMediaIO

from pdserve_engine import limits
from pdserve_engine.errors import ServeError
from pdserve_engine.types import LoadedMedia
from pdserve_engine.vllm.media import RequestMedia
from scripts import samples

READERS = {"image": ImageMediaIO(), "video": VideoMediaIO(ImageMediaIO()), "audio": AudioMediaIO()}


def decode(modality, *files):
    media = RequestMedia([LoadedMedia(modality, data, "") for data in files])
    return [media.decode(index, READERS[modality]) for index in range(len(files))]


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


def test_a_videos_frames_are_bounded(monkeypatch):
    monkeypatch.setattr(limits, "VIDEO_FRAMES", 7)
    with pytest.raises(ServeError, match="frame count is 8; the limit is 7"):
        decode("video", samples.video(1, frames=8))
