"""Changes to vLLM's decoders of pictures and video."""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import cv2
from PIL import ExifTags
from vllm.multimodal.image import normalize_image
from vllm.multimodal.media import image
from vllm.multimodal.video import VideoLoader, VideoSourceMetadata
from vllm.multimodal.video_decoders import opencv

logger = logging.getLogger(__name__)

_COUNTS_RIGHTLY: ContextVar[Callable[[Any], bool] | None] = ContextVar("counts_rightly", default=None)


def report_broken_pictures() -> None:
    """Makes a broken picture raise. vLLM ignores errors on its first decode, and Pillow then gives a partial one."""

    def load_first(picture: Any) -> Any:
        picture.load()
        with contextlib.suppress(Exception):  # vLLM too ignores EXIF data that cannot be read.
            if picture.getexif().get(ExifTags.Base.Orientation, 1) == 1:
                return picture  # vLLM would copy it.
        return normalize_image(picture)

    image.normalize_image = load_first


class _Sampled(Exception):
    """Stops a loader once it has chosen its frames."""

    def __init__(self, numbers: Sequence[int]) -> None:
        self.numbers = numbers


class _Counted:
    """A capture that cannot seek to its end, so that vLLM believes its header. The seek would decode a GOP or two."""

    def __init__(self, capture: Any) -> None:
        self._capture = capture

    def __getattr__(self, name: str) -> Any:
        return getattr(self._capture, name)

    def set(self, setting: int, value: float) -> bool:
        return setting != cv2.CAP_PROP_POS_AVI_RATIO and bool(self._capture.set(setting, value))


def open_capture(data: bytes) -> Any:
    return opencv.OpenCVVideoBackendMixin.open_video_capture(data)


def take_over_videos() -> None:
    """Prepares vLLM for `sampled` and `load`. Its other loads stay as they are."""
    decode, real_open = opencv.decode_opencv, opencv.OpenCVVideoBackendMixin.open_video_capture

    def open_counted(data: bytes) -> Any:
        capture, counts_rightly = real_open(data), _COUNTS_RIGHTLY.get()
        return _Counted(capture) if counts_rightly and counts_rightly(capture) else capture

    @functools.wraps(decode)
    def instead(loader: Any, data: bytes, target: Any, options: Any, **others: Any) -> Any:
        if source := getattr(loader, "pdserve_trial", None):
            raise _Sampled(loader.compute_frames_index_to_sample(source=source, target=target, **options))
        return decode(loader, data, target, options, **others)

    opencv.decode_opencv = instead
    opencv.OpenCVVideoBackendMixin.open_video_capture = staticmethod(open_counted)


def sampled(media_io: Any, source: VideoSourceMetadata) -> Sequence[int] | None:
    """The frames that a model's own loader would take of such a video, or None if it does not say."""
    trial = type("Trial", (type(media_io.video_loader),), {"pdserve_trial": source})
    try:
        trial().load_bytes(b"", num_frames=media_io.num_frames, **media_io.kwargs)
    except _Sampled as found:
        return found.numbers
    except Exception:  # A loader that refuses the video will say so when it is given the file.
        logger.debug("the video's loader does not say which frames it takes", exc_info=True)
    return None


def reads_in_order(loader: Any) -> bool:
    """Whether the loader finds its frames by counting them. Some seek by time."""
    return getattr(loader.read_frames, "__func__", None) is VideoLoader.read_frames.__func__


def load(
    media_io: Any,
    data: bytes,
    read: Callable[[Any, Sequence[int]], tuple[Any, Sequence[int]]],
    counts_rightly: Callable[[Any], bool],
    source: VideoSourceMetadata | None = None,
) -> Any:
    """Runs a model's own video loader, on frames from `read`. With a `source`, it samples that in place of the file.

    `read` is given OpenCV's capture and the sampled numbers, and returns the frames with their numbers.
    `counts_rightly` says whether a capture's count of frames needs no check.
    """

    def read_frames(capture: Any, numbers: Sequence[int], *_: Any, **__: Any) -> Any:
        return read(capture, sorted(set(numbers)))

    changes: dict[str, Any] = {"read_frames": staticmethod(read_frames)}
    if source:
        changes["_prepare_source"] = staticmethod(lambda _: source)
    media_io = copy.copy(media_io)
    media_io.video_loader = type("Changed", (type(media_io.video_loader),), changes)()
    token = _COUNTS_RIGHTLY.set(counts_rightly)
    try:
        return media_io.load_bytes(data)
    finally:
        _COUNTS_RIGHTLY.reset(token)
