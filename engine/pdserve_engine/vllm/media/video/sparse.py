"""Decodes only the runs of packets that some frames need, side by side."""

import contextvars
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import av
import numpy as np

from pdserve_engine import progress
from pdserve_engine.vllm.media.files import open_container
from pdserve_engine.vllm.media.video import pixels, runs, timeline
from pdserve_engine.vllm.media.video.runs import Unproven, require

_CORES = min(16, len(os.sched_getaffinity(0)))
# Each decoder keeps up to 16 frames of its own. Further cores go to the decoders' threads.
_MOST_DECODERS = 8


def frames(
    data: bytes, times: Sequence[int], planar: bool, check_first: Callable[[Any], None] = lambda frame: None
) -> Any:
    """The RGB frames at these times, which are in the stream's ticks and may repeat. Raises `Unproven` on any doubt.

    With `planar`, each colour of a frame lies together in memory. `check_first` is given the earliest frame, before
    the rest is decoded.
    """
    with open_container(data) as container:
        stream = container.streams.video[0]
        plan = deque(runs.plan(stream.codec_context, list(timeline.packets(container)), times))
        count = min(_CORES, _MOST_DECODERS, len(plan))
        threads = _CORES // count
        own = _decoded(stream.codec_context, threads, deque([plan.popleft()]), plan)
        first = next((frame for frame in own if frame.pts == min(times)), None)
        require(first, "a frame is missing")
        check_first(first)
        sample = _Sample(times, first, (stream.width, stream.height), planar)

        def fill(decoded: Iterator[Any]) -> None:
            try:
                sample.fill(decoded)
            finally:  # After a failure, the other decoders stop too.
                plan.clear()

        def help_out() -> None:
            with open_container(data) as again:
                fill(_decoded(again.streams.video[0].codec_context, threads, plan))

        # These threads inherit the video thread's low priority.
        with ThreadPoolExecutor(_MOST_DECODERS, "run") as helpers:
            helping = [helpers.submit(contextvars.copy_context().run, help_out) for _ in range(count - 1)]
            fill(own)
            for each in helping:
                each.result()
    require(not sample.missing, "a frame is missing")
    return sample.frames


class _Sample:
    """The wanted frames, which several threads fill in."""

    def __init__(self, times: Sequence[int], first: Any, size: tuple[int, int], planar: bool) -> None:
        self.missing: dict[int, list[int]] = {}
        for place, time in enumerate(times):
            self.missing.setdefault(time, []).append(place)
        self._size, self._kind = size, pixels.kind(first)
        width, height = size[::-1] if round(first.rotation / 90) % 2 else size
        if planar:
            self.frames = np.empty((len(times), 3, height, width), np.uint8).transpose(0, 2, 3, 1)
        else:
            self.frames = np.empty((len(times), height, width, 3), np.uint8)
        self.fill([first])

    def fill(self, decoded: Iterable[Any]) -> None:
        converter = pixels.Converter(self._size)
        for frame in decoded:
            if places := self.missing.pop(frame.pts, None):
                require(pixels.kind(frame) == self._kind, "its frames change their size or colours")
                self.frames[places[1:]] = converter.rgb(frame, self.frames[places[0]])


def _decoded(decoder: Any, threads: int, *queues: deque[list[Any]]) -> Iterator[Any]:
    """Takes runs from the queues until none is left, and gives their frames."""
    decoder.thread_type, decoder.thread_count = "AUTO", threads
    decoder.options = {"err_detect": "explode"}  # Two decoders may hide damage in different ways.
    for queue in queues:
        while True:
            try:
                run = queue.popleft()
            except IndexError:
                break
            try:
                yield from _run(decoder, run)
            except av.FFmpegError as error:
                raise Unproven("a packet is damaged") from error


def _run(decoder: Any, run: Sequence[Any]) -> Iterator[Any]:
    start = run[0].pts
    due = deque(sorted(packet.pts for packet in run if not packet.is_discard and packet.pts >= start))
    for packet in (*run, None):
        for frame in decoder.decode(packet):
            if frame.pts is None or frame.pts >= start:  # Earlier frames belong to the run before.
                require(due and frame.pts == due.popleft(), "its frames do not follow their times")
                require(frame.pts > start or frame.key_frame, "a packet is wrongly marked as a key frame")
                require(not (frame.is_corrupt or frame.interlaced_frame), "a frame is damaged or interlaced")
                yield frame
        progress.mark()
    require(not due, "a packet gave no frame")
    decoder.flush_buffers()
