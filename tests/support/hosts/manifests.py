"""The manifests as a cluster would get them.

This is as much of kustomize as they use, so that CI needs no kubectl. `make test-operations` compares the two.
"""

import copy
import re
from typing import NamedTuple

import yaml

from tests.support.paths import ROOT

FOLDER = ROOT / "deploy/kubernetes"
MONITORING = FOLDER.with_name("monitoring")
SHAPES = ("fleet", "sidecar", "multi-host", "llm-d", "llm-d-kv-events")


def _build(folder, given=()):
    """A component is `given` the objects of a shape."""
    plan, objects = yaml.safe_load((folder / "kustomization.yaml").read_text()), dict(given)
    for path in (folder / name for name in plan.get("resources", ())):
        objects |= _build(path) if path.is_dir() else {_key(o): o for o in yaml.safe_load_all(path.read_text())}
    for made in plan.get("configMapGenerator", ()):
        data = dict(literal.split("=", 1) for literal in made.get("literals", ()))
        data |= {name: (folder / name).read_text() for name in made.get("files", ())}
        config = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": made["name"]}, "data": data}
        objects[_key(config)] = config
    for entry in plan.get("patches", ()):
        patch = yaml.safe_load(entry.get("patch") or (folder / entry["path"]).read_text())
        if target := entry.get("target"):
            for (kind, name), found in objects.items():
                if kind == target["kind"] and re.fullmatch(target.get("name", name), name):
                    for step in copy.deepcopy(patch):
                        _edit(found, **step)
        elif patch.get("$patch") == "delete":
            del objects[_key(patch)]
        else:
            objects[_key(patch)] = _merged(objects[_key(patch)], patch)
    return objects


def _key(found):
    return found["kind"], found["metadata"]["name"]


def _edit(place, op, path, value):
    *way, last = (part.replace("~1", "/") for part in path.split("/")[1:])
    for part in way:
        place = place[int(part) if isinstance(place, list) else part]
    if last == "-":
        place.append(value)
        return
    key = int(last) if isinstance(place, list) else last
    if op == "test":
        assert place[key] == value, path
    place[key] = value


def _merged(old, new):
    if isinstance(old, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    if isinstance(old, list):
        return list(_merged(*({item["name"]: item for item in items} for items in (old, new))).values())
    return new


def pod_templates(objects):
    templates = [each["spec"]["template"] for each in objects if each["kind"] == "Deployment"]
    groups = [each["spec"]["leaderWorkerTemplate"] for each in objects if each["kind"] == "LeaderWorkerSet"]
    return templates + [group[f"{host}Template"] for group in groups for host in ("leader", "worker")]


def arguments(container, variables):
    return [re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], each) for each in container["args"]]


def ports(container):
    return {port["name"]: port["containerPort"] for port in container.get("ports", ())}


def selects(selector, pod):
    labels = pod["metadata"]["labels"]
    assert all(each["operator"] == "In" for each in selector.get("matchExpressions", ()))
    listed = all(labels.get(each["key"]) in each["values"] for each in selector.get("matchExpressions", ()))
    return listed and selector["matchLabels"].items() <= labels.items()


class Namespace(NamedTuple):
    """Any pod of another namespace."""

    labels: dict


class Shape:
    """What `kubectl apply -k` makes of one folder. Generated names have no hash."""

    def __init__(self, name, *components):
        self.objects = _build(FOLDER / name)
        for component in components:
            self.objects = _build(FOLDER / component, self.objects)
        self.pods = pod_templates(self.objects.values())

    def all(self, kind):
        return [found for found in self.objects.values() if found["kind"] == kind]

    def one(self, kind, name):
        return self.objects[kind, name]

    def selected(self, selector):
        return [pod for pod in self.pods if selects(selector, pod)]

    def admits(self, source, pod, port):
        """Whether the network policies let `source`, a pod or a `Namespace`, reach that port."""
        specs = [each["spec"] for each in self.all("NetworkPolicy") if selects(each["spec"]["podSelector"], pod)]
        names = {name for each in pod["spec"]["containers"] for name, number in ports(each).items() if number == port}

        def is_source(peer):
            if isinstance(source, Namespace):
                return "namespaceSelector" in peer and selects(
                    peer["namespaceSelector"], {"metadata": source._asdict()}
                )
            return "podSelector" in peer and selects(peer["podSelector"], source)

        def opens(rule):
            return "ports" not in rule or any(each["port"] in (port, *names) for each in rule["ports"])

        rules = [rule for spec in specs for rule in spec["ingress"]]
        return not specs or any(opens(rule) and any(map(is_source, rule["from"])) for rule in rules)
