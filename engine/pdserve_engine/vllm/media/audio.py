"""Reads a recording whole, at its true scale and in one channel, whichever decoders vLLM finds installed."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import av
import numpy as np
from vllm import envs

from pdserve_engine import limits
from pdserve_engine.errors import invalid
from pdserve_engine.vllm.media import files
from pdserve_engine.vllm.media.files import Extent, File, open_container

# Decoders differ in how much of an encoder's padding they keep.
_PADDING_SECONDS = 0.25
# Each joint of a file that was joined from several loses some padding too.
_LEAST_SHARE = 0.98


def read(data: bytes, media_io: Any) -> File:
    files.require_whole(data)
    if most_bytes := media_io.get_max_bytes():
        limits.at_most(len(data), most_bytes, "its size in bytes")
    with open_container(data) as container:
        if not container.streams.audio:
            raise invalid("it has no sound")
        stream = container.streams.audio[0]
        # A header's duration may be missing or a guess, so the packets are counted.
        seconds = float(sum(packet.duration or 0 for packet in container.demux(stream)) * stream.time_base)
        if container.format.name == "flac" and seconds + _PADDING_SECONDS < (whole := files.seconds(container)):
            raise invalid(f"it is cut short: its header promises {whole:.1f} s, and it has {seconds:.1f}")
        _bound(seconds, samples := int(seconds * stream.rate))
        # vLLM's fallback decoder reads all samples as planar floats. Other formats decode alike with every library.
        planar_floats = stream.format is not None and stream.format.name == "fltp"

    def decode() -> tuple[Any, float]:
        if planar_floats:
            wave, rate = media_io.load_bytes(data)
            # libsndfile stops at the length that it has guessed for an MP3, and after an Ogg file's first part.
            if len(wave) / rate + _PADDING_SECONDS >= seconds:
                return wave, rate
        return _decode(data, seconds)

    return File(Extent(seconds=seconds), samples, decode)


def _bound(seconds: float, samples: int) -> None:
    """Applies vLLM's limits on a recording's length and decoded size. A limit of 0 is off."""
    if envs.VLLM_MAX_AUDIO_DECODE_DURATION_S:
        limits.at_most(round(seconds), envs.VLLM_MAX_AUDIO_DECODE_DURATION_S, "its length in seconds")
    if envs.VLLM_MAX_AUDIO_DECODE_BYTES:
        limits.at_most(samples * np.float32().itemsize, envs.VLLM_MAX_AUDIO_DECODE_BYTES, "its decoded size in bytes")


def _decode(data: bytes, seconds: float) -> tuple[Any, float]:
    with open_container(data) as container:
        rate, pieces, samples = container.streams.audio[0].rate, [], 0
        for frame in _as_floats(container, rate):
            samples += frame.samples
            _bound(samples / rate, samples)
            pieces.append(frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1))
    if not pieces or samples / rate + _PADDING_SECONDS < seconds * _LEAST_SHARE:
        raise invalid(f"it is damaged: only {samples / rate:.1f} s of its {seconds:.1f} can be decoded")
    return np.concatenate(pieces), rate


def _frames(container: Any) -> Iterator[Any]:
    for packet in container.demux(audio=0):
        with contextlib.suppress(av.InvalidDataError):  # Such as a tag in the middle of an MP3.
            yield from packet.decode()


def _as_floats(container: Any, rate: int) -> Iterator[Any]:
    """Resamples the frames to floats at one rate. A joined file may change its rate or channels on the way."""
    for _, alike in itertools.groupby(
        _frames(container), lambda frame: (frame.format.name, frame.layout.name, frame.rate)
    ):
        resampler = av.AudioResampler(format="flt", rate=rate)
        for frame in itertools.chain(alike, [None]):
            yield from resampler.resample(frame)
