"""The tensors that the engine gets are vLLM's own, bit for bit, for each family and each kind of file."""

import contextlib
import itertools

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional
from transformers.video_processing_utils import BaseVideoProcessor
from vllm.multimodal import image
from vllm.multimodal.inputs import nested_tensors_equal
from vllm.multimodal.media import ImageMediaIO
from vllm.multimodal.media import image as image_reader

from pdserve_engine.vllm.compat import copies
from pdserve_engine.vllm.compat.processor import ProcessorCall
from pdserve_engine.vllm.media import pictures
from pdserve_engine.vllm.media.decoding import RequestMedia
from scripts import models
from scripts.samples import encoded, part
from tests.support.rendering.media import footage
from tests.support.rendering.processors import render, renderer_for

WITH_VIDEO = ("Qwen3-VL-random", "qwen2_5_vl", "glm4v", "llava_onevision")
FAMILIES = (*WITH_VIDEO, "gemma3", "mistral3")
MODES = {
    "JPEG": ("RGB", "L", "CMYK"),
    "PNG": ("RGB", "RGBA", "L", "LA", "P", "1"),
    "WEBP": ("RGB", "RGBA"),
    "AVIF": ("RGB", "RGBA"),
    "GIF": ("P", "L"),
    "BMP": ("RGB", "P", "1"),
    "TIFF": ("RGB", "RGBA", "CMYK", "YCbCr", "L"),
    "JPEG2000": ("RGB", "L"),
    "PPM": ("RGB", "L"),
    "TGA": ("RGB", "RGBA"),
}


def noise(seed, width, height, mode="RGB"):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 4), np.uint8)
    return Image.fromarray(pixels if "A" in mode else pixels[..., :3]).convert(mode)


@contextlib.contextmanager
def plain_vllm():
    async def load(media, index, media_io):
        return media_io.load_bytes(media.items[index].data)

    with pytest.MonkeyPatch.context() as patch:
        for (owner, name), original in copies.REPLACED.items():
            patch.setattr(owner, name, original)
        patch.setattr(image_reader, "normalize_image", image.normalize_image)
        patch.setattr(RequestMedia, "load", load)
        yield


@pytest.fixture(autouse=True)
def taken_over():
    copies.take_over()


@pytest.mark.parametrize(
    "family", [FAMILIES[0], *(pytest.param(each, marks=pytest.mark.slow) for each in FAMILIES[1:])]
)
async def test_each_familys_tensors(family, monkeypatch):
    renderer = renderer_for(models.built(family)[0], monkeypatch)
    monkeypatch.setattr(ProcessorCall, "process_together", None)  # It would hide a failure.
    parts = [part("image", encoded(noise(n, *size))) for n, size in enumerate([(448, 224), (333, 517), (40, 30)])]
    if family in WITH_VIDEO:  # One of these sizes needs no resizing.
        parts += [part("video", footage(1, "libx264", frames=40, size=size)) for size in [(224, 224), (150, 90)]]
    for item in parts:
        ours, _ = await render(renderer, [item])
        renderer.memory.clear()
        with plain_vllm():
            theirs, processed = await render(renderer, [item])
        (our_fields,), (fields,) = (itertools.chain(*each.media.items.values()) for each in (ours, theirs))
        assert processed and ours.token_ids == theirs.token_ids and our_fields.keys() == fields.keys()
        assert all(nested_tensors_equal(our_fields[name].data, fields[name].data) for name in fields)


@pytest.mark.parametrize(("kind", "mode"), [(kind, mode) for kind in MODES for mode in MODES[kind]])
def test_each_picture_format_and_mode(kind, mode, monkeypatch):
    monkeypatch.setattr(copies, "_STRIP_PIXELS", 500)
    for orientation in (None, 1, 3, 6):
        (exif := Image.Exif()).update({ExifTags.Base.Orientation: orientation} if orientation else {})
        data = encoded(noise(orientation or 0, 67, 45, mode), kind, exif=exif.tobytes())
        ours = functional.pil_to_tensor(pictures.read(data, ImageMediaIO()).decode().media)
        with plain_vllm():
            theirs = functional.pil_to_tensor(ImageMediaIO().load_bytes(data).media)
        assert torch.equal(ours, theirs) and ours.stride() == theirs.stride()


@pytest.mark.parametrize("planar", [False, True])
def test_a_video_reaches_its_processor_in_the_usual_layout(planar):
    planes = np.random.default_rng(1).integers(0, 256, (4, 3, 30, 50), np.uint8)
    video = planes.transpose(0, 2, 3, 1) if planar else planes.transpose(0, 2, 3, 1).copy()
    (prepared,) = BaseVideoProcessor()._prepare_input_videos([video])
    assert prepared.is_contiguous() and np.array_equal(prepared, planes)
    assert np.shares_memory(prepared.numpy(), video) == planar


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("method", ["bilinear", "bicubic", "nearest", "nearest-exact"])
def test_frames_are_resized_as_torch_resizes_them(method, antialias):
    rng, options = np.random.default_rng(1), {"interpolation": InterpolationMode(method), "antialias": antialias}
    for _ in range(25):
        height, width = rng.integers(1, 150, 2).tolist()
        video = torch.from_numpy(rng.integers(0, 256, (1, 3, 3, height, width), np.uint8))
        size = [int(rng.choice([side, rng.integers(1, 150)])) for side in (height, width)]
        with plain_vllm():
            theirs = functional.resize(video, size, **options)
        ours = functional.resize(video, size, **options)
        assert torch.equal(ours, theirs) and ours.is_contiguous() == theirs.is_contiguous()
