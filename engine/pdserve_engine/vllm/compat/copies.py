"""Quicker forms of the steps that media processors share, most of whose time goes into copying pixels.

Each gives the same values as the step that it replaces, in the same layout. Where a library no longer takes one of
these steps, only speed is lost.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torchvision.transforms.v2 import functional
from transformers.video_processing_utils import BaseVideoProcessor

# A strip of this size stays in a core's cache while Pillow packs it.
_STRIP_PIXELS = 1 << 16
# Here torch resizes bytes in integers, whatever their layout. Elsewhere it may use floats, which it rounds by layout.
_EXACT_RESIZE = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")

REPLACED: dict[tuple[Any, str], Any] = {}
"""The original of each step, by its owner and name."""


def take_over() -> None:
    _replace(functional, "pil_to_tensor", _pil_to_tensor)
    _replace(BaseVideoProcessor, "_prepare_input_videos", _prepare_videos)
    if _EXACT_RESIZE:
        _replace(functional, "resize", _resize)


def takes_planes(processor: Any) -> bool:
    """Whether this Hugging Face processor lays a video's frames out in planes, one for each colour."""
    return isinstance(getattr(processor, "video_processor", None), BaseVideoProcessor)


def split(picture: Any, planes: Any) -> None:
    """Copies a picture whose channels are interleaved into planes. numpy and torch would move one byte at a time."""
    targets = list(planes)
    for target, written in zip(targets, cv2.split(picture, targets), strict=True):
        if written is not target:  # OpenCV makes an array of its own where it cannot use the one given.
            target[...] = written


def _replace(owner: Any, name: str, step: Callable[..., Any]) -> None:
    if (owner, name) not in REPLACED and inspect.isfunction(original := inspect.getattr_static(owner, name, None)):
        REPLACED[owner, name] = original
        setattr(owner, name, functools.wraps(original)(lambda *given, **named: step(original, *given, **named)))


def _pil_to_tensor(original: Callable[..., Any], pic: Any) -> Any:
    """Makes one copy of a picture, where the original holds three."""
    if not (isinstance(pic, Image.Image) and pic.mode == "RGB" and pic.width):
        return original(pic)
    pixels, rows = np.empty((pic.height, pic.width, 3), np.uint8), max(1, _STRIP_PIXELS // pic.width)
    for top in range(0, pic.height, rows):
        pixels[top : top + rows] = np.asarray(pic.crop((0, top, pic.width, min(top + rows, pic.height))))
    return torch.from_numpy(pixels).permute(2, 0, 1)


def _prepare_videos(original: Callable[..., Any], processor: Any, videos: Any, *others: Any, **named: Any) -> Any:
    """Lays each video out in planes, unless the decoder has, so that the original has nothing left to copy."""

    def laid_out(video: Any) -> Any:
        # With four rows or fewer, the original may take them for the channels.
        plain = isinstance(video, np.ndarray) and video.dtype == np.uint8 and video.ndim == 4
        if not (plain and video.shape[3] == 3 and video.shape[1] > 4):
            return video
        if not (planes := video.transpose(0, 3, 1, 2)).flags.c_contiguous:
            planes = np.empty(planes.shape, np.uint8)
            for frame, target in zip(video, planes, strict=True):
                split(frame, target)
        return torch.from_numpy(planes).permute(0, 2, 3, 1)

    return original(processor, list(map(laid_out, videos)), *others, **named)


def _resize(original: Callable[..., Any], inpt: Any, *others: Any, **named: Any) -> Any:
    """Resizes a video's frames one at a time and interleaved, which is the form that torch's fast kernel takes."""
    plain = type(inpt) is torch.Tensor and inpt.dtype == torch.uint8 and inpt.is_cpu and inpt.is_contiguous()
    if not (plain and inpt.numel() and inpt.shape[:-3].numel() > 1 and inpt.shape[-3] == 3):
        return original(inpt, *others, **named)
    frames, resized = inpt.flatten(0, -4), None
    for number, planes in enumerate(frames.numpy()):
        frame = original(torch.from_numpy(cv2.merge(list(planes))).permute(2, 0, 1), *others, **named)
        if frame.shape == planes.shape:
            return inpt
        if resized is None:
            resized = np.empty((len(frames), *frame.shape), np.uint8)
        split(frame.permute(1, 2, 0).numpy(), resized[number])
    return torch.from_numpy(resized).unflatten(0, inpt.shape[:-3])
