"""Changes to vLLM's decoders of pictures and video."""

from collections.abc import Callable, Sequence
from typing import Any

from vllm.multimodal.image import normalize_image
from vllm.multimodal.media import image
from vllm.multimodal.video import VideoSourceMetadata


def report_broken_pictures() -> None:
    """Makes a broken picture raise. vLLM ignores errors on its first decode, and Pillow then gives a partial one."""

    def load_first(picture: Any) -> Any:
        picture.load()
        return normalize_image(picture)

    image.normalize_image = load_first


def with_frames(loader: Any, source: VideoSourceMetadata, read: Callable[[Sequence[int]], Any]) -> Any:
    """A model's own video loader, which samples `source` in place of the file, and gets its frames from `read`."""

    def read_frames(_capture: Any, numbers: Sequence[int], *_: Any, **__: Any) -> tuple[Any, list[int]]:
        wanted = sorted(set(numbers))
        return read(wanted), wanted

    changes = {"_prepare_source": staticmethod(lambda _: source), "read_frames": staticmethod(read_frames)}
    return type("Retimed", (type(loader),), changes)()
