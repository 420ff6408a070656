"""What a worker makes of its host's RDMA devices, on made-up trees of files, and what a check makes of that."""

import resource

import pytest

from pdserve.tools.check import causes
from pdserve.worker import kv_path
from pdserve_proto.v1 import worker_pb2 as wb

PORT = "sys/class/infiniband/mlx5_0/ports/1"
PLAIN = {
    "proc/sys/kernel/random/boot_id": "one",
    "proc/self/status": "Name:\tpdserve\nCapEff:\t0000000000000000\nCapBnd:\t0000000000004000",
    "proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX x86_64 Kernel Module  580.95.05",
    "sys/class/net/eth0/address": "",
    "dev/nvidia0": "",
    "dev/nvidiactl": "",
}
READY = PLAIN | {
    f"{PORT}/state": "4: ACTIVE",
    f"{PORT}/link_layer": "InfiniBand",
    "sys/class/infiniband_verbs/uverbs3/ibdev": "mlx5_0",
    "dev/infiniband/uverbs3": "",
    "sys/module/nvidia_peermem/version": "580.95.05",
}
ROCE = {f"{PORT}/link_layer": "Ethernet", f"{PORT}/gid_attrs/ndevs/3": "net1"}
NO_PEER_MEMORY = {"sys/module/nvidia_peermem/version": None}


@pytest.fixture
def survey(tmp_path_factory, monkeypatch):
    def run(files, memlock=resource.RLIM_INFINITY, on_gpu=True, **environment):
        root = tmp_path_factory.mktemp("root")
        for name, text in files.items():
            if text is not None:
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_text(text + "\n")
        monkeypatch.setattr(resource, "getrlimit", lambda _: (memlock, memlock))
        return kv_path.survey(on_gpu, root, environment)

    return run


@pytest.mark.parametrize(
    ("files", "settings", "cause"),
    [
        ({"dev/infiniband/uverbs3": None, "dev/infiniband/uverbs0": ""}, {}, "mlx5_0:1: not in /dev/infiniband"),
        ({f"{PORT}/state": "1: DOWN"}, {}, "mlx5_0:1: the port is not active"),
        (ROCE, {}, "RoCE needs an interface"),
        ({}, {"memlock": 8 << 20}, "may lock only 8,192 KiB"),
        ({}, {"UCX_NET_DEVICES": "eth0"}, "left out by UCX_NET_DEVICES=eth0"),
        ({}, {"UCX_NET_DEVICES": "^mlx5_0:1"}, "left out by UCX_NET_DEVICES"),
        ({}, {"UCX_TLS": "tcp,cuda"}, "UCX_TLS=tcp,cuda has no RDMA"),
        ({}, {"UCX_TLS": "^ib"}, "UCX_TLS=^ib has no RDMA"),
        (NO_PEER_MEMORY, {}, "load nvidia-peermem"),
    ],
)
def test_devices_that_cannot_be_used_are_reported_with_the_cause(survey, files, settings, cause):
    (problem,) = survey(READY | files, **settings).rdma_problems
    assert cause in problem


def test_a_device_of_another_user_is_told_from_a_missing_one(survey, monkeypatch):
    monkeypatch.setattr(kv_path.os, "access", lambda *_: False)
    assert "may not read and write" in survey(READY).rdma_problems[0]


@pytest.mark.parametrize(
    ("files", "settings"),
    [
        ({}, {}),
        ({}, {"memlock": 64 << 30, "UCX_TLS": "rc,cuda", "UCX_NET_DEVICES": "mlx5_0:1,eth0"}),
        ({}, {"UCX_TLS": "^dc", "UCX_NET_DEVICES": "all"}),
        ({"proc/self/status": "CapEff:\t0000000000004000"}, {"memlock": 8 << 20}),
        (ROCE | {"sys/class/net/net1/address": ""}, {}),
        ({"sys/class/infiniband/mlx5_1/ports/1/state": "1: DOWN"}, {}),
        (NO_PEER_MEMORY | {"proc/driver/nvidia/version": "NVIDIA UNIX Open Kernel Module for x86_64"}, {}),
        (NO_PEER_MEMORY, {"on_gpu": False}),
    ],
)
def test_a_host_that_is_set_up_gets_no_warning(survey, files, settings):
    path = survey(READY | files, **settings)
    assert path.rdma_networks and not path.rdma_problems


def test_a_host_with_no_device_gets_no_warning_whatever_its_limits(survey):
    path = survey(PLAIN, memlock=65536, UCX_TLS="tcp")
    assert not (path.rdma_networks or path.rdma_problems)


def likely(prefill, decode, device="cuda"):
    infos = (wb.WorkerInfo(kv_path=path, pairing={"device": device}) for path in (prefill, decode))
    return causes.of_a_slow_link(*infos)


ELSEWHERE = {"proc/sys/kernel/random/boot_id": "two"}


@pytest.mark.parametrize(
    ("files", "settings", "cause"),
    [
        (READY | {"dev/nvidia0": None, "dev/nvidia1": ""}, {}, "decode's container lacks prefill's GPUs"),
        (READY, {"UCX_TLS": "rc,cuda_copy"}, "decode's UCX_TLS leaves out cuda_ipc"),
        (PLAIN | ELSEWHERE, {}, "decode sees no RDMA device"),
        (READY | ELSEWHERE, {"memlock": 65536}, "decode cannot use its RDMA devices: it may lock only 64 KiB"),
        (READY | ELSEWHERE | ROCE | {"sys/class/net/net1/mtu": ""}, {}, "on InfiniBand, and decode's on Ethernet"),
    ],
)
def test_a_slow_links_cause_is_named_with_its_side(survey, files, settings, cause):
    (found,) = likely(survey(READY), survey(files, **settings))
    assert cause in found


def test_two_containers_on_one_host_need_one_pid_namespace_only_for_gpus(survey):
    prefill, decode = (survey(PLAIN | {"proc/self/ns/pid": ""}) for _ in range(2))
    assert "no PID namespace" in likely(prefill, decode)[0]
    assert not likely(prefill, decode, device="cpu")


def test_no_cause_is_made_up(survey):
    ready, plain = survey(READY), survey(PLAIN)
    assert not (likely(ready, survey(READY | ELSEWHERE)) or likely(plain, plain) or likely(plain, wb.KvPath()))
