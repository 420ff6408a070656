"""The manifests, the Dockerfile and the docs, against the real flags, limits and metric names."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from pdserve.cli import main
from pdserve.router.metrics import Metrics as RouterMetrics
from pdserve.worker.metrics import Metrics as WorkerMetrics
from pdserve_engine import limits
from pdserve_engine.config import EngineConfig
from pdserve_engine.vllm import flags

ROOT = Path(__file__).parents[2]
OBJECTS = [found for path in sorted(ROOT.glob("deploy/**/*.yaml")) for found in yaml.safe_load_all(path.read_text())]
VARIABLES = {"MODEL": "m", "MAX_MODEL_LEN": "4096", "POD_IP": "127.0.0.1"}


def of_kind(kind):
    return [found for found in OBJECTS if found["kind"] == kind]


def _containers():
    for deployment in of_kind("Deployment"):
        pod = deployment["spec"]["template"]["spec"]
        for spec in filter(lambda container: "args" in container, pod["containers"]):
            arguments = [re.sub(r"\$\((\w+)\)", lambda name: VARIABLES[name[1]], each) for each in spec["args"]]
            yield SimpleNamespace(pod=pod, spec=spec, args=main.parse(arguments))


CONTAINERS = list(_containers())
METRICS = {
    kind: {family.name + "_total" * (family.type == "counter") for family in metrics().registry.collect()}
    for kind, metrics in (("router", RouterMetrics), ("worker", WorkerMetrics))
}


def test_both_shapes_are_covered():
    assert sorted(each.args.command for each in CONTAINERS) == ["decode", "prefill", "router", "router"]
    assert sum(getattr(each.args, "sidecar", False) for each in CONTAINERS) == 1


@pytest.mark.parametrize("container", CONTAINERS, ids=lambda each: each.args.command)
def test_ports_probes_and_grace_periods_match_the_flags(container):
    args, spec = container.args, container.spec
    ports = {port["name"]: port["containerPort"] for port in spec["ports"]}
    assert set(ports.values()) == {value for name, value in vars(args).items() if name.endswith("port")}
    for probe, path in (("livenessProbe", "/health"), ("readinessProbe", "/ready")):
        assert (spec[probe]["httpGet"]["path"], ports[spec[probe]["httpGet"]["port"]]) == (path, args.metrics_port)
    if args.command == "router":
        needed = args.grace_seconds + spec["lifecycle"]["preStop"]["sleep"]["seconds"]
        workers = [
            f"{service['metadata']['name']}:{service['spec']['ports'][0]['port']}" for service in of_kind("Service")
        ]
        assert set(args.prefill + args.decode) <= {*workers, "127.0.0.1:9000"}
    else:
        needed = args.grace + args.kv_lease
        engine = EngineConfig(role=args.command, model=args.model, kv_port=args.kv_port, flags=args.engine_flags)
        assert flags.parse(engine, "cuda").max_model_len == 4096
        assert spec["resources"]["limits"]["nvidia.com/gpu"]
    assert container.pod["terminationGracePeriodSeconds"] > needed


def test_autoscaling_reads_metrics_that_its_pods_have():
    for scaler in of_kind("HorizontalPodAutoscaler"):
        kind = "router" if scaler["spec"]["scaleTargetRef"]["name"].endswith("router") else "worker"
        assert scaler["spec"]["metrics"][0]["pods"]["metric"]["name"] in METRICS[kind]


def test_the_network_policy_opens_every_port_but_nixls():
    (policy,) = of_kind("NetworkPolicy")
    opened = {port["port"] for rule in policy["spec"]["ingress"] for port in rule.get("ports", ())}
    used = {port["containerPort"] for each in CONTAINERS for port in each.spec["ports"] if port["name"] != "kv"}
    assert opened == used


def test_the_dockerfile_builds_the_images_that_the_manifests_name():
    text = (ROOT / "deploy/Dockerfile").read_text()
    assert {each.spec["image"] for each in CONTAINERS} <= {f"pdserve-{name}" for name in re.findall(r" AS (\w+)", text)}
    assert all((ROOT / source).exists() for line in re.findall(r"(?m)^COPY (.+) \S+$", text) for source in line.split())


def test_the_docs_list_every_metric_and_no_other():
    listed = set(re.findall(r"\| `(pdserve_\w+)", (ROOT / "docs/observability.md").read_text()))
    assert listed == METRICS["router"] | METRICS["worker"]


def test_the_docs_state_every_limit():
    text = (ROOT / "docs/limits.md").read_text()
    for name, value in vars(limits).items():
        if name.isupper() and name != "MIB":
            shown = f"{value // limits.MIB} MiB" if name.endswith("_BYTES") else f"{value:,}"
            assert f"| {shown}" in text, name
