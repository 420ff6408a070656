"""The manifests, built by the real kustomize and given to a real kube-apiserver."""

import os
import re
import shutil
import warnings

import pytest
import yaml

from scripts.processes import wait_until
from tests.operations.control_plane import pod_of
from tests.support.hosts import manifests
from tests.support.hosts.manifests import Shape

CUSTOM_KINDS = {"HTTPRoute", "InferencePool", "LeaderWorkerSet"}
every_shape = pytest.mark.parametrize("name", manifests.SHAPES)


@pytest.fixture(scope="module")
def undefined(plane):
    """The custom kinds that cannot be checked. Their definitions belong to other projects, and $CRDS may hold them."""
    if folder := os.environ.get("CRDS"):
        plane.kubectl("create", f"--filename={folder}")
        # kubectl fails, and does not wait, while a definition has no conditions yet.
        wait = ("wait", "--for=condition=Established", "--all", "crd")
        wait_until(lambda: not plane.run(*wait).returncode, 60, "the definitions")
    kinds = CUSTOM_KINDS - {each["spec"]["names"]["kind"] for each in plane.list("default", "crd")}
    if kinds:
        warnings.warn(f"not checked, since $CRDS has no definition: {', '.join(sorted(kinds))}", stacklevel=1)
    return kinds


def accept(plane, undefined, namespace, objects):
    plane.add_namespace(namespace)
    plane.apply(namespace, [each for each in objects if each["kind"] not in undefined])
    # The server checks a LeaderWorkerSet's pods only when they are made.
    templates = manifests.pod_templates(objects)
    plane.apply(namespace, [pod_of(each, f"pod-{n}") for n, each in enumerate(templates)], "--dry-run=server")


def built_with(plane, name, component, scratch):
    shutil.copytree(manifests.FOLDER, scratch, dirs_exist_ok=True)
    with (scratch / name / "kustomization.yaml").open("a") as file:
        file.write(f"components: [../{component}]\n")
    return plane.build(scratch / name)


@pytest.mark.parametrize("name", [*manifests.SHAPES, "one-host"])
def test_the_server_accepts_each_shape(plane, undefined, name):
    accept(plane, undefined, name, plane.build(manifests.FOLDER / name))


@every_shape
def test_each_shape_can_keep_its_models_on_a_shared_volume(plane, undefined, name, tmp_path):
    objects = built_with(plane, name, "shared-models", tmp_path)
    accept(plane, undefined, f"shared-{name}", objects)
    volumes = [volume for pod in manifests.pod_templates(objects) for volume in pod["spec"]["volumes"]]
    models = [volume for volume in volumes if volume["name"] == "models"]
    shared = {"name": "models", "persistentVolumeClaim": {"claimName": "pdserve-models"}}
    assert models == [shared] * (3 if name == "multi-host" else 2)


@every_shape
def test_each_shapes_workers_can_have_rdma(plane, undefined, name, tmp_path):
    objects = built_with(plane, name, "rdma", tmp_path)
    accept(plane, undefined, f"rdma-{name}", objects)
    for container in (each for pod in manifests.pod_templates(objects) for each in pod["spec"]["containers"]):
        given = ("rdma/ib" in container["resources"].get("limits", {}), "setpriv" in container.get("command", ()))
        assert given == (container["image"] == "pdserve-worker",) * 2


@pytest.mark.parametrize("component", ["tiers", "encoders"])
def test_the_fleet_can_have(plane, undefined, component, tmp_path):
    accept(plane, undefined, component, built_with(plane, "fleet", component, tmp_path))


@every_shape
def test_the_other_tests_see_what_kustomize_builds(plane, name):
    def by_name(objects):
        plain = yaml.safe_load(re.sub(r"(pdserve-(?:model|picker))-\w{10}\b", r"\1", yaml.safe_dump(objects)))
        # Kustomize puts what a patch adds first.
        for spec in (pod["spec"] for pod in manifests.pod_templates(plain)):
            for items in (spec["containers"], spec["volumes"]):
                items.sort(key=lambda item: item["name"])
        return {(each["kind"], each["metadata"]["name"]): each for each in plain}

    assert by_name([*Shape(name).objects.values()]) == by_name(plane.build(manifests.FOLDER / name))


def test_the_picker_may_watch_its_pods_and_may_not_read_secrets(plane, undefined):
    accept(plane, undefined, "rights", plane.build(manifests.FOLDER / "llm-d"))
    asking = ["auth", "can-i", "--namespace=rights", "--as=system:serviceaccount:rights:pdserve-picker"]
    wait_until(lambda: plane.run(*asking, "watch", "pods").stdout == "yes\n", 60, "the role to take effect")
    assert plane.run(*asking, "get", "secrets").stdout == "no\n"


def test_the_server_refuses_a_misspelt_field_of_every_kind(plane, undefined):
    objects = [each for name in manifests.SHAPES for each in Shape(name).objects.values() if "spec" in each]
    for kind, found in {each["kind"]: each for each in objects}.items():
        if kind not in undefined:
            with pytest.raises(AssertionError, match="misspelt"):
                plane.apply("default", [{**found, "spec": {**found["spec"], "misspelt": 1}}], "--dry-run=server")
