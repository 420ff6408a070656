"""How long Qwen3-8B takes in bfloat16 on one H100 SXM, and how long its KV takes over a 400 Gb/s link.

Three published figures set these times:

1. A step of 4 short streams takes 7.4 ms in vLLM. GPUStack, "Optimizing Qwen3-8B Latency on NVIDIA H100 GPUs",
   https://github.com/gpustack/gpustack/blob/main/docs/performance-lab/qwen3-8b/h100-latency.md
2. Two H100s compute 15,928 prompt tokens a second of Qwen3-32B. At 71 GFLOP for a token in a prompt of 8,192, that is
   565 TFLOP/s on each. llm-d, https://github.com/llm-d/llm-d/tree/main/guides/recipes/router/calibration
3. A 1080p picture of 2,718 tokens takes 126 ms in the engine, for Qwen2.5-VL-7B on one H100. What the language model
   leaves of that is the encoder's. https://github.com/vllm-project/vllm/issues/41267

The bandwidths are assumptions: 90% of the H100's 3.35 TB/s, 90% of the link's, 80% of PCIe 5's 63 GB/s between RAM and
the GPU, and one NVMe disk of 7 GB/s.
"""

import os
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

_LAYERS, _HEADS, _KV_HEADS, _HEAD_SIZE = 36, 32, 8, 128
_LAYER_WEIGHTS, _OUTPUT_WEIGHTS = 6.95e9, 0.62e9
_NUMBER_BYTES = 2

_FLOPS, _MEMORY_BYTES_PER_SECOND, _LINK_BYTES_PER_SECOND = 565e12, 3.0e12, 45e9
# What figure 1 leaves once the weights have been read: kernel launches, norms and sampling.
_FIXED_SECONDS = 2.3e-3
MEDIA_VARIABLE = "PACED_MEDIA_TOKEN_SECONDS"
_MEDIA_TOKEN_SECONDS = float(os.environ.get(MEDIA_VARIABLE, "19e-6"))
BUS_BYTES_PER_SECOND, DISK_BYTES_PER_SECOND = 50e9, 7e9

_KV_BYTES = 2 * _LAYERS * _KV_HEADS * _HEAD_SIZE * _NUMBER_BYTES
_ATTENTION_FLOP = 4 * _LAYERS * _HEADS * _HEAD_SIZE
_WEIGHTS_SECONDS = (_LAYER_WEIGHTS + _OUTPUT_WEIGHTS) * _NUMBER_BYTES / _MEMORY_BYTES_PER_SECOND

EMBEDDING_SIZE = _HEADS * _HEAD_SIZE
TINY_KV_BYTES = 512
"""What a token's KV really takes, in the tiny model."""
KV_TOKENS = 360_000
"""The KV that fits in the 53 GB that vLLM has left on an 80 GB card."""


def step_seconds(sequences: Iterable[tuple[int, int]], media_tokens: int = 0) -> float:
    """The time of one step. Each sequence is a count of tokens that have KV, and a count of tokens to compute.

    The matrix products wait for the weights or for the arithmetic, whichever is slower. So a small chunk of a prompt
    rides along with running streams for free. Each sequence's attention waits likewise for its KV or its arithmetic.
    """
    flop = attention = 0.0
    for cached, new in sequences:
        flop += 2 * (_LAYER_WEIGHTS * new + _OUTPUT_WEIGHTS)
        reading = (cached + new) * _KV_BYTES / _MEMORY_BYTES_PER_SECOND
        attention += max(reading, _ATTENTION_FLOP * new * (cached + new / 2) / _FLOPS)
    return _FIXED_SECONDS + max(_WEIGHTS_SECONDS, flop / _FLOPS) + attention + media_tokens * _MEDIA_TOKEN_SECONDS


def encoder_seconds(media_tokens: int) -> float:
    """The time of a step that runs the encoder alone."""
    return _FIXED_SECONDS + media_tokens * _MEDIA_TOKEN_SECONDS


def link_seconds(tokens: int, bytes_per_second: float = _LINK_BYTES_PER_SECOND) -> float:
    return tokens * _KV_BYTES / bytes_per_second


@dataclass
class Timeline:
    """A GPU or a link, which does one thing at a time."""

    free_at: float = 0

    def book(self, now: float, seconds: float) -> float:
        """Queues work behind what is already booked, and returns when it ends."""
        self.free_at = max(now, self.free_at) + seconds
        return self.free_at


class Link:
    """Says when an emulated link, bus or disk has carried each load."""

    def __init__(self, bytes_per_second: float = _LINK_BYTES_PER_SECOND) -> None:
        self._speed = bytes_per_second
        self._timeline = Timeline()
        self._due: dict[Hashable, float] = {}

    def start(self, load: Hashable, tokens: int, now: float) -> None:
        self._due = {name: due for name, due in self._due.items() if due > now}
        if tokens:
            self._due[load] = self._timeline.book(now, link_seconds(tokens, self._speed))

    def carrying(self, now: float) -> list[Hashable]:
        return [load for load, due in self._due.items() if due > now]
