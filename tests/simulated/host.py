"""A pytest plugin that makes vLLM's CUDA build take this machine for one with eight B200s.

Only the driver and the compiled kernels are made up. B200s, since on them vLLM picks the most that needs a toolkit.
"""

import importlib.abc
import importlib.machinery
import os
import sys
from unittest.mock import MagicMock

import torch
import triton

from pdserve_engine.process import device

GPUS = 8
_KERNELS = (
    "_C_stable_libtorch",
    "_moe_C_stable_libtorch",
    "vllm_flash_attn._vllm_fa2_C",
    "vllm_flash_attn._vllm_fa3_C",
)


class _FlashInfer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """It is installed beside every CUDA build, and imports without a toolkit."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] == "flashinfer":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module):
        module.__getattr__ = MagicMock().__getattr__


def _driver():
    nvml = MagicMock(NVMLError=OSError)
    nvml.configure_mock(
        **{
            "nvmlDeviceGetCount.return_value": GPUS,
            "nvmlDeviceGetName.return_value": "NVIDIA B200",
            "nvmlDeviceGetCudaComputeCapability.return_value": (10, 0),
            "nvmlDeviceGetMemoryInfo.return_value.total": 180 << 30,
        }
    )
    return nvml


def _install():
    # With this empty, vLLM does not ask Triton for a driver, and so keeps the model runner that GPUs get.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    device.visible_gpus = lambda: [str(number) for number in range(GPUS)]
    torch.cuda.device_count = torch.accelerator.device_count = lambda: GPUS
    triton.runtime.driver.set_active(MagicMock(**{"get_current_target.side_effect": RuntimeError}))
    sys.meta_path.insert(0, _FlashInfer())
    sys.modules.update({f"vllm.{name}": MagicMock() for name in _KERNELS}, **{"vllm.third_party.pynvml": _driver()})

    import vllm.third_party
    from vllm.platforms import current_platform

    type(current_platform).device_count = classmethod(lambda _: GPUS)
    for operation in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "scaled_mm_supports_fp4"):
        setattr(torch.ops._C, f"cutlass_{operation}", lambda *_: False)
    torch.ops._C.cutlass_group_gemm_supported = lambda *_: False

    import vllm.vllm_flash_attn  # noqa: F401
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # Another process would have none of the above.


_install()
