"""Starts a vLLM engine. vLLM, torch and UCX read the environment as they load, so it is set first."""

import os

from pdserve_engine import device, limits
from pdserve_engine.config import EngineConfig, is_loopback
from pdserve_engine.errors import SetupError
from pdserve_engine.protocol import Engine

SUPPORTED = "0.32."

CPU_ENVIRONMENT = {
    # Runs the model in the engine core's process instead of a third one.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # Two workers share the machine: neither binds to cores, and each takes half.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // 2)),
    # Otherwise the first request for logprobs compiles C++ and stalls the engine.
    "TORCHDYNAMO_DISABLE": "1",
    "UCX_TLS": "tcp,sm,self",
}
CPU_DEFAULTS: dict[str, object] = {
    # In float32, answers do not depend on the batch.
    "dtype": "float32",
    "enforce_eager": True,
    "skip_mm_profiling": True,
    "kv_cache_memory_bytes": 1 << 30,
    "gpu_memory_utilization": 0.1,
    # A seeded request whose prompt is computed in chunks kills the CPU engine.
    "enable_chunked_prefill": False,
    "worker_cls": "pdserve_engine.vllm.cpu_worker.CpuWorker",
}
LOOPBACK_ENVIRONMENT = {"UCX_NET_DEVICES": "lo", "GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}


def _set_environment(config: EngineConfig, on: device.Device) -> None:
    defaults = {"VLLM_NO_USAGE_STATS": "1"}
    if on == "cpu":
        defaults |= CPU_ENVIRONMENT
    if is_loopback(config.kv_host):
        defaults |= LOOPBACK_ENVIRONMENT
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    os.environ.update(
        VLLM_NIXL_SIDE_CHANNEL_HOST=config.kv_host,
        VLLM_NIXL_SIDE_CHANNEL_PORT=str(config.kv_port),
        # A fork can hang once gRPC's threads exist.
        VLLM_WORKER_MULTIPROC_METHOD="spawn",
        VLLM_MEDIA_CONNECTOR="pdserve",
        VLLM_MAX_STOP_STRINGS=str(limits.STOP_STRINGS),
    )


async def start(config: EngineConfig) -> Engine:
    version = device.vllm_version()
    if not version.startswith(SUPPORTED) and not config.any_vllm_version:
        raise SetupError(f"vLLM {version} is not supported: install {SUPPORTED}x, or pass --any-vllm-version")
    on = device.detect()
    _set_environment(config, on)

    from pdserve_engine.vllm.adapter import VllmEngine

    return await VllmEngine.start(config, on)
