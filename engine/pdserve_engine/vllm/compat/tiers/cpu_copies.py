"""Lets vLLM's tiers run on its CPU build, whose copies between the cache and RAM would need a GPU's streams."""

import contextlib
import ctypes
import importlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm.platforms import current_platform
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

from pdserve_engine.vllm.compat import releases


class _Finished:
    """A stream or an event. Each copy has ended by the time that it has been submitted."""

    def __init__(self, **_: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        answer = name in ("query", "done") or 0.0
        return lambda *_: answer

    def submit(self, batch: Any, count: int) -> None:
        _copy(batch.src_ptrs[:count], batch.dst_ptrs[:count], batch.sizes[:count])


def _copy(sources: Any, targets: Any, sizes: Any, **_: Any) -> None:
    for source, target, size in zip(sources.tolist(), targets.tolist(), sizes.tolist(), strict=True):
        ctypes.memmove(target, source, size)


class _Torch:
    """Torch, with events that need no device."""

    Event = _Finished

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def install() -> None:
    if releases.installed().device_runtimes:
        _register_runtime()
    else:
        _replace_streams()


def _replace_streams() -> None:
    from vllm.v1.kv_offload.cpu import gpu_worker

    def get_worker(spec: Any, kv_caches: Any) -> Any:
        with _as_on_a_device():
            spec._worker = spec._worker or spec.create_worker(kv_caches)
        return spec._worker

    streams = {"Stream": _Finished, "current_stream": _Finished, "stream": contextlib.nullcontext}
    gpu_worker.current_platform = SimpleNamespace(**streams, is_xpu=bool, is_cuda=bool, is_cuda_alike=bool)
    gpu_worker.torch = _Torch()
    gpu_worker._select_swap_blocks_fn = lambda *_, **__: _copy
    CPUOffloadingSpec.get_worker = get_worker


@contextlib.contextmanager
def _as_on_a_device() -> Iterator[None]:
    """Before 0.34, vLLM asserts that the cache is not in the host's memory."""
    torch.Tensor.is_xpu = True
    try:
        yield
    finally:
        del torch.Tensor.is_xpu


def _register_runtime() -> None:
    engines, platforms, factory = (
        importlib.import_module(f"vllm.v1.kv_offload.cpu.{name}")
        for name in ("engines.base", "platforms.base", "platforms.factory")
    )

    def new_batch(count: int) -> Any:
        return engines.CopyBatch(np.empty(count, np.uint64), np.empty(count, np.uint64), np.empty(count, np.int64))

    class Runtime(platforms.DeviceRuntime):  # type: ignore[misc, name-defined]
        capabilities = platforms.RuntimeCapabilities(cpu_offload=True)

        def create_copy_engine(self, *, device_to_cpu: bool, **_: Any) -> Any:
            return SimpleNamespace(device_to_cpu=device_to_cpu, new_stream=_Finished, new_batch=new_batch, close=bool)

    factory.DeviceRuntimeFactory._registry[current_platform._enum] = lambda: Runtime
