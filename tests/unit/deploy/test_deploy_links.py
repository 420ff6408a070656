"""The manifests that give KV a fast link: the `rdma` component and the `one-host` shape."""

import re

import pytest

from pdserve.cli import main
from pdserve.cli.up import flag_sharing
from tests.support.hosts import manifests
from tests.support.hosts.manifests import Namespace, Shape
from tests.support.paths import ROOT

DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()


@pytest.mark.parametrize("name", manifests.SHAPES)
def test_with_rdma_each_worker_has_a_device_and_may_lock_memory_as_the_images_user(name):
    containers = [each for pod in Shape(name, "rdma").pods for each in pod["spec"]["containers"]]
    workers = [each for each in containers if each["image"] == "pdserve-worker"]
    assert workers == [each for each in containers if "rdma/ib" in each["resources"].get("limits", {})]
    stage = DOCKERFILE.partition(" AS worker")[2]
    (user,) = re.findall(r"(?m)^USER (\d+)", stage)
    assert "HOME=/home/pdserve" in stage
    for worker in workers:
        context = worker["securityContext"]
        assert (context["runAsUser"], context["runAsNonRoot"], context["runAsGroup"]) == (0, False, int(user))
        assert context["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK", "SETUID"]}
        keeping = ["--inh-caps=+ipc_lock", "--ambient-caps=+ipc_lock"]
        assert worker["command"] == ["setpriv", f"--reuid={user}", *keeping, "pdserve"]


def test_one_host_gives_both_workers_a_gpu_in_one_container_and_opens_its_ports():
    shape = Shape("one-host")
    (pod,) = shape.pods
    (container,) = pod["spec"]["containers"]
    args = main.parse(manifests.arguments(container, {"MODEL": "m", "MAX_MODEL_LEN": "4096"}))
    shares = flag_sharing.share_out(args.engine_flags)
    router = {each.flag for each in shares.router}
    assert not shares.refusals and {"--metrics-port", "--api-key-file", "--tls-cert", "--tls-key"} <= router
    assert flag_sharing.worker_arguments(shares)[1] == ["--max-model-len=4096"]
    assert (args.command, container["resources"]["limits"]) == ("up", {"nvidia.com/gpu": 2})
    mounts = {mount["mountPath"] for mount in container["volumeMounts"]}
    assert set(re.findall(r"=(/[\w-]+)/", " ".join(container["args"]))) <= mounts
    for port in (args.http_port, args.grpc_port):
        assert port in manifests.ports(container).values()
        assert shape.admits(Namespace({"pdserve/caller": "true"}), pod, port)
        assert not shape.admits(Namespace({}), pod, port)
