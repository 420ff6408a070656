"""How much less KV a GPU holds because of the connector."""

import argparse
from collections.abc import Iterator

from vllm.config import VllmConfig
from vllm.platforms import current_platform

# With any of these, plain `vllm serve` would not size its cache from all of the GPU's memory either.
_SIZING = ("gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override", "enable_extensible_kv_cache")


def notes(args: argparse.Namespace, resolved: VllmConfig) -> Iterator[str]:
    """From 0.34 on, vLLM fills a GPU with KV, unless NIXL could not share such a cache with the host's other GPUs."""
    cache = resolved.cache_config
    if any(vars(args).get(name, False) is not None for name in _SIZING) or cache.enable_extensible_kv_cache:
        return
    share = cache.resolved_gpu_memory_utilization
    lost = current_platform.get_device_total_memory() * (1 - share) / (1 << 30)
    yield (
        f"the connector costs up to {lost:.1f} GiB of KV on each GPU, since without an IMEX channel vLLM uses "
        f"{share:.0%} of the memory and not all. If KV only moves between hosts, add --enable-extensible-kv-cache. "
        "If it moves within this one, give the worker an IMEX channel or raise --gpu-memory-utilization."
    )
