"""Kubernetes' own controllers and scheduler replace the workers. The test plays the kubelet of one node."""

import contextlib
import time

from scripts.processes import wait_until
from tests.support.hosts import manifests

NAMESPACE = "rollout"
ROLES = ("prefill", "decode")
GPUS = 4


def is_ready(pod):
    return pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]


def play_kubelet(plane):
    """Returns the workers that were ready."""
    time.sleep(1)
    pods = plane.list(NAMESPACE, "pods")
    for pod in pods:
        name = pod["metadata"]["name"]
        if "deletionTimestamp" in pod["metadata"]:
            plane.kubectl("delete", "pod", name, f"--namespace={NAMESPACE}", "--force", "--ignore-not-found")
        elif "nodeName" in pod["spec"] and not is_ready(pod):
            plane.report_ready(NAMESPACE, name)
    return [pod for pod in pods if is_ready(pod) and pod["metadata"]["labels"]["role"] in ROLES]


def test_with_every_gpu_taken_a_rollout_ends_and_each_role_keeps_a_worker(plane):
    plane.add_namespace(NAMESPACE)
    plane.apply(NAMESPACE, [{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "only"}}])
    room = {"cpu": "100", "memory": "1000Gi", "pods": "100", "nvidia.com/gpu": str(GPUS)}
    plane.report(NAMESPACE, "node", "only", {"capacity": room, "allocatable": room})
    plane.apply(NAMESPACE, plane.build(manifests.FOLDER / "fleet"))
    with contextlib.ExitStack() as exits:
        plane.start(exits, "kube-scheduler")
        plane.start(exits, "kube-controller-manager", "--controllers=deployment,replicaset,horizontalpodautoscaling")
        wait_until(lambda: len(play_kubelet(plane)) == GPUS, 180, "the autoscalers' least number of workers")
        old = {pod["metadata"]["name"] for pod in play_kubelet(plane)}
        names = [f"deployment/pdserve-{role}" for role in ROLES]
        plane.kubectl("rollout", "restart", f"--namespace={NAMESPACE}", *names)

        def replaced():
            ready = play_kubelet(plane)
            assert {pod["metadata"]["labels"]["role"] for pod in ready} == set(ROLES)
            return len({pod["metadata"]["name"] for pod in ready} - old) == GPUS

        wait_until(replaced, 300, "the rollout")
