"""The variables that vLLM, torch and UCX read as they load. Imports none of them."""

import os
import sysconfig

import psutil

from pdserve_engine import limits
from pdserve_engine.config import EngineConfig, is_loopback
from pdserve_engine.process.device import Device
from pdserve_engine.vllm.compat import kernels, releases

CONV_STATE_LAYOUT = "VLLM_SSM_CONV_STATE_LAYOUT"
KV_HOST, KV_PORT = "VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_NIXL_SIDE_CHANNEL_PORT"

CPU = {
    # Runs the model in the engine core's process instead of a third one.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # Two workers share the machine: neither binds to cores, and each takes half.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // 2)),
    # Otherwise the first request for logprobs compiles C++ and stalls the engine.
    "TORCHDYNAMO_DISABLE": "1",
    "UCX_TLS": "tcp,sm,self",
}
_AUDIO_LIMITS = {
    "VLLM_MAX_AUDIO_DECODE_DURATION_S": str(limits.AUDIO_SECONDS),
    "VLLM_MAX_AUDIO_DECODE_BYTES": str(limits.AUDIO_DECODED_BYTES),
}
LOOPBACK = {"UCX_NET_DEVICES": "lo", "GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}


def for_device(on: Device) -> dict[str, str]:
    """The variables that any vLLM process needs on this machine."""
    # With no NVLink, UCX would turn reads between GPUs off, and KV would go over TCP.
    own = CPU if on == "cpu" else {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on", **kernels.variables()}
    return {"VLLM_NO_USAGE_STATS": "1", **own}


def _set_defaults(defaults: dict[str, str]) -> None:
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def prepare(config: EngineConfig, on: Device) -> None:
    """Sets a worker's variables. One that the user has set is kept, unless a flag of ours or the design settles it."""
    # NIXL can move a recurrent state only in this layout.
    _set_defaults({CONV_STATE_LAYOUT: "DS", **_AUDIO_LIMITS, **for_device(on)})
    # vLLM would yield to the event loop after every 128 outputs of a step, and each part would become a message.
    _set_defaults({"VLLM_V1_OUTPUT_PROC_CHUNK_SIZE": "1024"})
    if releases.installed().limits_decoded_bytes:  # vLLM would refuse four large photos, which here take turns.
        _set_defaults({"VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES": "0"})
    if is_loopback(config.kv_host):
        _set_defaults(LOOPBACK)
    # torch.compile's cache is keyed by this variable, so our connector takes the port from its own settings.
    os.environ.pop(KV_PORT, None)
    os.environ[KV_HOST] = config.kv_host
    os.environ.update(
        # vLLM installs ninja, which is not on the path in an environment that was never activated.
        PATH=os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")]),
        # A fork can hang once gRPC's threads exist.
        VLLM_WORKER_MULTIPROC_METHOD="spawn",
        VLLM_MEDIA_CONNECTOR="pdserve",
        VLLM_MAX_STOP_STRINGS=str(limits.STOP_STRINGS),
        # These two size the GPU sampler's buffers. vLLM counts each spelling of a word, which has a token or more.
        VLLM_MAX_NUM_BAD_WORDS=str(limits.BAD_WORD_TOKENS),
        VLLM_MAX_BAD_WORDS_TOTAL_TOKENS=str(limits.BAD_WORD_TOKENS),
    )


def prepare_dry_run(on: Device) -> None:
    """Leaves standard output to the report. vLLM's warnings about the flags still show."""
    _set_defaults({"VLLM_LOGGING_LEVEL": "WARNING", "VLLM_LOGGING_STREAM": "ext://sys.stderr", **for_device(on)})


def reach_other_hosts(address: str) -> None:
    """Ranks find each other at this host's `address`. Left alone, Gloo takes the host name's, often loopback."""
    _set_defaults({"VLLM_HOST_IP": address})
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            _set_defaults({"GLOO_SOCKET_IFNAME": interface})
