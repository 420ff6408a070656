"""A recording reaches the model whole, at its own scale and length, or the caller is told."""

import io
import os
import sys

import numpy as np
import pytest
import soundfile
from vllm.multimodal.media import AudioMediaIO, audio
from vllm.utils.import_utils import PlaceholderModule

from pdserve_engine.config import EngineConfig
from pdserve_engine.errors import ServeError
from pdserve_engine.vllm.media import decoding
from pdserve_engine.vllm.startup import environment
from scripts import models
from tests.support.rendering.media import RATE, TONE, saved
from tests.support.rendering.processors import renderer_for
from tests.unit.engine.vllm.media.test_decoding import decode

FORMATS = [
    *(("wav", f"pcm_{depth}") for depth in ("u8", "s16le", "s24le", "s32le", "f32le", "f64le", "mulaw")),
    ("aiff", "pcm_s16be"),
    ("flac", "flac"),
    ("mp3", "libmp3lame"),
    ("ogg", "libopus"),
    ("webm", "libopus"),
    ("ipod", "aac"),
    ("ipod", "alac"),
    ("mov", "pcm_s16le"),
    ("matroska", "flac"),
]


@pytest.fixture(params=["whole install", "no soundfile"])
def install(request, monkeypatch):
    if request.param == "no soundfile":
        monkeypatch.setitem(sys.modules, "soundfile", None)
        monkeypatch.setattr(audio, "soundfile", PlaceholderModule("soundfile"))
        monkeypatch.setattr(audio, "AudioDecoder", None)


def assert_is_the_tone(data, channels):
    ((wave, rate),) = decode("audio", data)
    assert wave.ndim == 1 and len(wave) / rate == pytest.approx(2, abs=0.05)
    assert wave.std() == pytest.approx(TONE.std() / channels, rel=0.05) and abs(wave.mean()) < 0.01
    assert np.abs(np.fft.rfft(wave)).argmax() * rate / len(wave) == pytest.approx(440, abs=1)


@pytest.mark.parametrize(("container", "codec"), FORMATS)
def test_scale_length_and_pitch_are_kept(install, container, codec):
    assert_is_the_tone(saved(container, codec, "mono"), 1)
    assert_is_the_tone(saved(container, codec, "stereo"), 2)


def test_many_channels_and_a_streamed_header(install):
    assert_is_the_tone(saved("wav", "pcm_s16le", "7.1"), 8)
    assert_is_the_tone(saved("wav", "pcm_s16le", piped=True), 2)
    assert_is_the_tone(saved("flac", "flac", piped=True), 2)


@pytest.mark.parametrize(("container", "codec"), FORMATS[:11])
def test_what_vllm_reads_rightly_has_its_very_samples(container, codec):
    data = saved(container, codec)
    assert np.array_equal(decode("audio", data)[0][0], AudioMediaIO().load_bytes(data)[0])


def test_a_recording_is_read_past_the_length_that_its_header_suggests():
    noise = np.random.default_rng(0).uniform(-0.3, 0.3, RATE).astype(np.float32)
    loud_then_quiet = np.concatenate([noise, np.zeros(2 * RATE, np.float32), noise / 100])
    unsized = saved("mp3", "libmp3lame", wave=loud_then_quiet, piped=True, abr="1", b="128k")
    for data in (unsized, saved("mp3", "libmp3lame") * 2, saved("ogg", "libopus") + saved("ogg", "libopus")):
        ((wave, rate),) = decode("audio", data)
        assert len(wave) / rate == pytest.approx(4, abs=0.15)


@pytest.mark.parametrize(("container", "codec"), [FORMATS[1], ("flac", "flac"), ("ipod", "aac"), ("webm", "libopus")])
def test_a_recording_that_is_cut_short_is_refused(container, codec):
    data = saved(container, codec)
    with pytest.raises(ServeError, match="it is cut short"):
        decode("audio", data[: len(data) * 2 // 3])


def test_vllms_limits_on_a_recording_hold(monkeypatch):
    soundfile.write(buffer := io.BytesIO(), np.zeros(601 * 100), 100, format="WAV")
    monkeypatch.setenv("VLLM_MAX_AUDIO_DECODE_DURATION_S", "600")
    with pytest.raises(ServeError, match="length in seconds is 601; the limit is 600"):
        decode("audio", buffer.getvalue())


def test_a_worker_takes_a_recording_of_an_hour(monkeypatch):
    monkeypatch.setattr(os, "environ", {"PATH": ""})
    environment.prepare(EngineConfig(role="prefill", model="m", kv_port=1), "cpu")
    soundfile.write(buffer := io.BytesIO(), np.zeros(3600 * 100), 100, format="WAV")
    assert len(decode("audio", buffer.getvalue())[0][0]) == 3600 * 100


def test_a_worker_names_the_packages_that_it_lacks(monkeypatch, caplog):
    decoding.warn_of_missing_packages()
    assert not caplog.text
    monkeypatch.setitem(sys.modules, "soxr", None)
    renderer_for(models.qwen3_vl(), monkeypatch)
    assert "soxr is missing" in caplog.text
