"""Keeps adapters' weights from the base model's tokens in a mixed batch. Runs in the engine's processes.

Such tokens have the slot -1, which the CPU kernels of vLLM 0.32 read as the last adapter's.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from pdserve_engine.vllm.compat import releases


def _sparing_base_tokens(expand: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(expand)
    def masked(inputs: torch.Tensor, weights: Any, output: Any, slots: torch.Tensor, *more: Any, **named: Any) -> None:
        expand(torch.where(slots[:, None] < 0, 0, inputs), weights, output, slots, *more, **named)

    return masked


def mend_kernels() -> None:
    """Every layer adds an adapter's share through one of these two kernels."""
    if releases.installed().masks_cpu_lora:
        return
    from vllm.lora.ops.torch_ops import lora_ops
    from vllm.lora.punica_wrapper import punica_cpu

    for name in ("bgmv_expand", "bgmv_expand_slice"):
        masked = _sparing_base_tokens(getattr(lora_ops, name))
        for module in (lora_ops, punica_cpu):
            setattr(module, name, masked)
