"""Keeps vLLM off the CUDA kernels that this host cannot build. Imports neither vLLM nor torch.

FlashInfer and DeepGEMM compile with `nvcc` on first use, and vLLM picks some of their kernels without a look for it.
"""

import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path

from pdserve_engine.errors import SetupError

_WITHOUT_FLASHINFER = "PDSERVE_WITHOUT_FLASHINFER"


def _has_nvcc() -> bool:
    """Whether `nvcc` is in one of the places where FlashInfer looks for it."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    return bool(not home and shutil.which("nvcc")) or Path(home or "/usr/local/cuda", "bin/nvcc").exists()


def variables() -> dict[str, str]:
    if _has_nvcc():
        return {}
    if all(map(importlib.util.find_spec, ("flashinfer_cubin", "flashinfer_jit_cache"))):
        return {"VLLM_USE_DEEP_GEMM": "0"}
    off = ("VLLM_USE_DEEP_GEMM", "VLLM_USE_FLASHINFER_SAMPLER", "VLLM_ALLREDUCE_USE_FLASHINFER")
    return dict.fromkeys(off, "0") | {_WITHOUT_FLASHINFER: "1"}


def _is_hidden() -> bool:
    return os.environ.get(_WITHOUT_FLASHINFER) == "1"


def settings() -> dict[str, str]:
    """Defaults for vLLM's flags, once the variables are set."""
    return {"gdn_prefill_backend": "triton"} if _is_hidden() else {}


def hide_flashinfer() -> None:
    """Makes FlashInfer fail to import, so that vLLM picks another backend. Each vLLM process runs this plugin."""
    if _is_hidden():
        sys.modules["flashinfer"] = None  # type: ignore[assignment]


def require_c_compiler() -> None:
    """Refuses to start without a C compiler. vLLM needs Triton on a GPU, which builds its launcher on first use."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    headers = sysconfig.get_path("include", vars={"installed_base": sys.base_prefix})
    if not (compiler and Path(headers, "Python.h").exists()):
        raise SetupError("on a GPU, vLLM needs a C compiler and Python's headers: install gcc and python3-dev")
