"""Finds out whether this process can move KV by RDMA or CUDA IPC. Without them, UCX falls back to TCP in silence."""

import hashlib
import os
import resource
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from pdserve_engine.limits import MIB
from pdserve_proto.v1 import worker_pb2 as wb

_CAP_IPC_LOCK = 14
# UCX asks for no limit at all. Container runtimes give 8 MiB or less, and hosts that are set up for RDMA far more.
_ENOUGH_LOCKED_BYTES = 1024 * MIB
# The files by which UCX knows a driver that lets an RDMA device reach a GPU's memory.
_PEER_MEMORY = (
    "sys/kernel/mm/memory_peers/nv_mem/version",
    "sys/module/nvidia_peermem/version",
    "sys/module/nv_peer_mem/version",
    "sys/module/efa_nv_peermem/version",
)
# Each transport that reads a peer's memory, by all of the names that $UCX_TLS has for it.
_RDMA_TRANSPORTS = (
    {"ib", "rc", "rc_v", "rc_verbs"},
    {"ib", "rc", "rc_x", "rc_mlx5"},
    {"ib", "dc", "dc_x", "dc_mlx5"},
    {"ib", "srd"},
)
_CUDA_IPC = {"cuda", "cuda_ipc"}


def _text(path: Path) -> str:
    """A kernel file's text, or an empty string. The kernel answers with an error for an entry that is not in use."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _selects(setting: str | None, names: Collection[str]) -> bool:
    """Whether a UCX list selects the thing that has these names. A leading `^` makes it a list of exceptions."""
    if not setting or setting == "all":
        return True
    listed = any(entry.lstrip("\\") in names for entry in setting.removeprefix("^").split(","))
    return listed != setting.startswith("^")


class _Host:
    def __init__(self, root: Path, environment: Mapping[str, str]) -> None:
        self._root = root
        self._environment = environment

    def why_unusable(self, port: Path) -> str | None:
        device, chosen = port.parent.parent.name, self._environment.get("UCX_NET_DEVICES")
        verbs = self._root.glob("sys/class/infiniband_verbs/uverbs*")
        nodes = [self._root / "dev/infiniband" / each.name for each in verbs if _text(each / "ibdev") == device]
        if not any(node.exists() for node in nodes):
            return "not in /dev/infiniband, so give the container an RDMA resource or --device /dev/infiniband"
        if not any(os.access(node, os.R_OK | os.W_OK) for node in nodes):
            return "this user may not read and write the files in /dev/infiniband"
        if "ACTIVE" not in _text(port / "state"):
            return "the port is not active"
        if _text(port / "link_layer") == "Ethernet":
            interfaces = filter(None, map(_text, port.glob("gid_attrs/ndevs/*")))
            if not any((self._root / "sys/class/net" / name).exists() for name in interfaces):
                return "RoCE needs an interface of the device, so add a secondary network or use the host's"
        if not _selects(chosen, {device, f"{device}:{port.name}"}):
            return f"left out by UCX_NET_DEVICES={chosen}"
        return None

    def rdma_problems(self, on_gpu: bool) -> Iterator[str]:
        """What keeps RDMA from working, or from its full speed, whichever port it takes."""
        transports = self._environment.get("UCX_TLS")
        if not any(_selects(transports, names) for names in _RDMA_TRANSPORTS):
            yield f"UCX_TLS={transports} has no RDMA transport"
        limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        if limit != resource.RLIM_INFINITY and limit < _ENOUGH_LOCKED_BYTES and not self._may_lock_any():
            yield (
                f"it may lock only {limit // 1024:,} KiB of memory, so set `ulimit -l unlimited`, Docker's "
                "`--ulimit memlock=-1` or the `rdma` component of the manifests"
            )
        # NVIDIA's open driver needs no such module, since it exports a GPU's memory as a dma-buf.
        is_open = "Open Kernel Module" in _text(self._root / "proc/driver/nvidia/version")
        if on_gpu and not is_open and not any((self._root / path).exists() for path in _PEER_MEMORY):
            yield "RDMA cannot reach a GPU's memory, so load nvidia-peermem on the host or use NVIDIA's open driver"

    def _may_lock_any(self) -> bool:
        lines = _text(self._root / "proc/self/status").splitlines()
        return any(int(line.split()[1], 16) >> _CAP_IPC_LOCK & 1 for line in lines if line.startswith("CapEff:"))


def survey(on_gpu: bool, root: Path = Path("/"), environment: Mapping[str, str] = os.environ) -> wb.KvPath:
    host, unusable, networks = _Host(root, environment), dict[str, list[str]](), set()
    for port in sorted(root.glob("sys/class/infiniband/*/ports/*")):
        if reason := host.why_unusable(port):
            unusable.setdefault(reason, []).append(f"{port.parent.parent.name}:{port.name}")
        else:
            networks.add(_text(port / "link_layer"))
    # Most hosts have ports that are not cabled, and a pod is often given only some of the devices.
    problems = [] if networks else [f"{', '.join(ports)}: {reason}" for reason, ports in unusable.items()]
    boot, namespace = _text(root / "proc/sys/kernel/random/boot_id"), root / "proc/self/ns/pid"
    return wb.KvPath(
        host_id=boot and hashlib.sha256(boot.encode()).hexdigest()[:16],
        pid_namespace=namespace.stat().st_ino if namespace.exists() else 0,
        gpus=sorted(node.name for node in root.glob("dev/nvidia[0-9]*")),
        cuda_ipc=on_gpu and _selects(environment.get("UCX_TLS"), _CUDA_IPC),
        rdma_networks=sorted(networks),
        rdma_problems=[*problems, *(host.rdma_problems(on_gpu) if networks or unusable else ())],
    )
