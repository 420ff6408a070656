"""Changes to vLLM's decoders of pictures and video."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from vllm.multimodal.image import normalize_image
from vllm.multimodal.media import image
from vllm.multimodal.video import VideoSourceMetadata
from vllm.multimodal.video_decoders import opencv

logger = logging.getLogger(__name__)


def report_broken_pictures() -> None:
    """Makes a broken picture raise. vLLM ignores errors on its first decode, and Pillow then gives a partial one."""

    def load_first(picture: Any) -> Any:
        picture.load()
        return normalize_image(picture)

    image.normalize_image = load_first


class _Sampled(Exception):
    """Stops a loader once it has chosen its frames."""

    def __init__(self, numbers: Sequence[int]) -> None:
        self.numbers = numbers


def allow_trial_loads() -> None:
    """Lets `sampled` run a loader with no file."""
    decode = opencv.decode_opencv

    def instead(loader: Any, data: bytes, target: Any, options: Any, **others: Any) -> Any:
        if source := getattr(loader, "pdserve_trial", None):
            raise _Sampled(loader.compute_frames_index_to_sample(source=source, target=target, **options))
        return decode(loader, data, target, options, **others)

    opencv.decode_opencv = instead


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


def with_frames(loader: Any, source: VideoSourceMetadata, read: Callable[[Sequence[int]], Any]) -> Any:
    """A model's own video loader, which samples `source` in place of the file, and gets its frames from `read`."""

    def read_frames(_capture: Any, numbers: Sequence[int], *_: Any, **__: Any) -> tuple[Any, list[int]]:
        wanted = sorted(set(numbers))
        return read(wanted), wanted

    changes = {"_prepare_source": staticmethod(lambda _: source), "read_frames": staticmethod(read_frames)}
    return type("Retimed", (type(loader),), changes)()
