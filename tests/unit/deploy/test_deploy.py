"""The manifests, the Dockerfile and the docs, against the real flags, limits and metric names."""

import re
from types import SimpleNamespace

import pytest
import yaml

from pdserve.cli import main
from pdserve.fronts.http.app import DIALECTS
from pdserve.router.llm_d import PREFILL_HEADERS
from pdserve.router.reporting.by_model import ModelMetrics
from pdserve.router.reporting.metrics import RouterMetrics
from pdserve.worker.metrics import WorkerMetrics
from pdserve_engine import limits
from pdserve_engine.config import EngineConfig
from pdserve_engine.vllm.startup import flags
from tests.support.hosts import manifests
from tests.support.hosts.manifests import MONITORING, Namespace, Shape, selects
from tests.support.paths import ROOT

ROLES = ("prefill", "decode")
CALLER, PROMETHEUS = Namespace({"pdserve/caller": "true"}), Namespace({"pdserve/monitoring": "true"})
VARIABLES = {"MODEL": "m", "MAX_MODEL_LEN": "4096", "POD_IP": "127.0.0.1"}
VARIABLES |= {"LWS_GROUP_SIZE": "2", "LWS_LEADER_ADDRESS": "leader", "LWS_WORKER_INDEX": "1"}
SHAPES = {name: Shape(name) for name in manifests.SHAPES}
every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=list(SHAPES))


def _containers():
    for name, shape in SHAPES.items():
        for pod in shape.pods:
            for spec in filter(lambda container: container["image"].startswith("pdserve"), pod["spec"]["containers"]):
                args = main.parse(manifests.arguments(spec, VARIABLES))
                yield SimpleNamespace(name=name, shape=shape, pod=pod, spec=spec, args=args)


CONTAINERS = list(_containers())
every_container = pytest.mark.parametrize("container", CONTAINERS, ids=lambda each: f"{each.name}-{each.args.command}")
REGISTRIES = {"router": RouterMetrics().registry, "worker": WorkerMetrics().registry}
ModelMetrics(REGISTRIES["router"], look_up=None)
METRICS = {
    kind: {family.name + "_total" * (family.type == "counter") for family in registry.collect()}
    for kind, registry in REGISTRIES.items()
}


def test_every_shape_is_covered():
    folders = {folder.name for folder in manifests.FOLDER.iterdir()}
    assert folders == {*SHAPES, "one-host", "workers", "shared-models", "rdma", "tiers", "encoders"}
    for name in SHAPES:
        assert {each.args.command for each in CONTAINERS if each.name == name} == {"prefill", "decode", "router"}


@every_container
def test_ports_probes_and_grace_periods_match_the_flags(container):
    args, spec = container.args, container.spec
    ports = manifests.ports(spec)
    events_port = ports.pop("kv-events", None)
    unused = set() if "followers" in ports else {getattr(args, "follower_port", 0)}
    unused |= {args.port} if "--headless" in spec["args"] else set()
    given = {value for name, value in vars(args).items() if name.endswith("_port") or name == "port"}
    assert set(ports.values()) == given - unused - {None}
    for probe, path in (("livenessProbe", "/health"), ("readinessProbe", "/ready")):
        assert (spec[probe]["httpGet"]["path"], ports[spec[probe]["httpGet"]["port"]]) == (path, args.metrics_port)
    if args.command == "router":
        needed = args.grace_seconds + spec["lifecycle"]["preStop"]["sleep"]["seconds"]
        services = container.shape.all("Service")
        workers = [f"{service['metadata']['name']}:{service['spec']['ports'][0]['port']}" for service in services]
        assert set(args.prefill + args.decode) <= {*workers, "127.0.0.1:9000"}
    else:
        needed = args.grace + args.kv_lease
        engine = EngineConfig(role=args.command, model=args.model, kv_port=args.kv_port, flags=args.engine_flags)
        parsed = flags.parse(engine, "cuda").args
        assert parsed.max_model_len == 4096
        assert spec["resources"]["limits"]["nvidia.com/gpu"] * parsed.nnodes == parsed.tensor_parallel_size
        events = parsed.kv_events_config
        assert (events and events.endpoint) == (events_port and f"tcp://*:{events_port}")
    assert container.pod["spec"]["terminationGracePeriodSeconds"] > needed


@every_container
def test_every_file_that_a_container_uses_is_on_a_volume(container):
    spec = container.spec
    mounts = {mount["mountPath"]: mount["name"] for mount in spec["volumeMounts"]}
    assert set(mounts.values()) <= {volume["name"] for volume in container.pod["spec"]["volumes"]}
    assert set(re.findall(r"=(/[\w-]+)/", " ".join(spec["args"]))) <= mounts.keys()
    if container.args.command != "router":
        env = {variable["name"]: variable for variable in spec["env"]}
        assert mounts[env["HF_HOME"]["value"]] == "models"
        assert env["HF_TOKEN"]["valueFrom"]["secretKeyRef"]["optional"]


@every_container
def test_prometheus_is_told_of_each_metrics_port_and_may_reach_it(container):
    shape, pod, port = container.shape, container.pod, container.args.metrics_port
    services = [each for each in shape.all("Service") if selects({"matchLabels": each["spec"]["selector"]}, pod)]
    told = {each["metadata"].get("annotations", {}).get("prometheus.io/port") for each in (pod, *services)}
    assert str(port) in told or "--headless" in container.spec["args"]
    assert shape.admits(PROMETHEUS, pod, port)


@every_shape
def test_workers_are_replaced_one_at_a_time_with_no_spare_gpu(shape):
    workers = [each["spec"] for each in shape.all("Deployment") if each["metadata"]["name"].endswith(ROLES)]
    steps = [spec["strategy"]["rollingUpdate"] for spec in workers]
    steps += [each["spec"]["rolloutStrategy"]["rollingUpdateConfiguration"] for each in shape.all("LeaderWorkerSet")]
    assert steps == [{"maxUnavailable": 1, "maxSurge": 0}] * 2
    for spec in workers:
        pod = spec["template"]["spec"]
        probe = pod["containers"][0]["startupProbe"]
        longest = pod["terminationGracePeriodSeconds"] + probe["periodSeconds"] * probe["failureThreshold"]
        assert spec["progressDeadlineSeconds"] > longest
    assert all(scaler["spec"]["minReplicas"] > 1 for scaler in shape.all("HorizontalPodAutoscaler"))


@every_container
def test_each_pod_has_one_disruption_budget(container):
    budgets = container.shape.all("PodDisruptionBudget")
    assert sum(selects(budget["spec"]["selector"], container.pod) for budget in budgets) == 1


@every_shape
def test_autoscaling_reads_metrics_that_exist_and_that_the_adapter_serves(shape):
    rules = yaml.safe_load((MONITORING / "adapter.yaml").read_text())["rules"]
    served = {kind: " ".join(rule["seriesQuery"] for rule in rules[kind]) for kind in ("custom", "external")}
    for scaler in shape.all("HorizontalPodAutoscaler"):
        role = scaler["metadata"]["name"].removeprefix("pdserve-")
        own, *others = scaler["spec"]["metrics"]
        assert own["pods"]["metric"]["name"] in METRICS["router" if role == "router" else "worker"]
        assert own["pods"]["metric"]["name"] in served["custom"]
        external = [other["external"]["metric"]["name"] for other in others]
        assert external == ["pdserve_queued_for_role"] * (role != "router")
        assert all(other["external"]["metric"]["selector"] == {"matchLabels": {"role": role}} for other in others)
        assert all(name in METRICS["router"] and name in served["external"] for name in external)


@every_container
def test_the_network_rules_open_each_port_to_those_who_need_it_and_to_no_others(container):
    shape, pod, ports = container.shape, container.pod, manifests.ports(container.spec)
    others = {"caller": CALLER, "prometheus": PROMETHEUS, "stranger": Namespace({})}
    others |= {each["metadata"]["labels"].get("role", "picker"): each for each in shape.pods}
    for name, port in ports.items():
        needed = {"grpc": {"router"}, "kv-events": {"picker"}}.get(name, set())
        needed |= {"prometheus"} if name.endswith("metrics") else set()
        needed |= {"caller"} if port in (8000, 50051) else set()
        needed |= {"picker"} if port == 8000 else set()
        admitted = {who for who, source in others.items() if shape.admits(source, pod, port)}
        assert admitted == {*ROLES, *needed} & others.keys(), name


@pytest.mark.parametrize("name", ["llm-d", "llm-d-kv-events"])
def test_the_gateway_the_pool_and_the_picker_lead_to_each_other(name):
    shape = SHAPES[name]
    (pool,), (route,) = shape.all("InferencePool"), shape.all("HTTPRoute")
    reference = pool["spec"]["endpointPickerRef"]
    (picker,) = shape.selected({"matchLabels": shape.one("Service", reference["name"])["spec"]["selector"]})
    port = reference["port"]["number"]
    assert {f"--pool-name={pool['metadata']['name']}", f"--grpc-port={port}"} <= {
        *picker["spec"]["containers"][0]["args"]
    }
    assert shape.admits(CALLER, picker, port) and not shape.admits(Namespace({}), picker, port)
    members = shape.selected(pool["spec"]["selector"])
    assert sorted(pod["metadata"]["labels"]["llm-d.ai/role"] for pod in members) == sorted(ROLES)

    scheduled, rest = route["spec"]["rules"]
    assert scheduled["backendRefs"][0]["name"] == pool["metadata"]["name"]
    assert {match["path"]["value"] for match in scheduled["matches"]} <= {dialect.path for dialect in DIALECTS}
    assert shape.one("Service", rest["backendRefs"][0]["name"])["spec"]["selector"]["role"] == "decode"
    assert set(rest["filters"][0]["requestHeaderModifier"]["remove"]) == set(PREFILL_HEADERS)

    text = shape.one("ConfigMap", "pdserve-picker")["data"]["picker-config.yaml"]
    declared = {plugin["type"] for plugin in yaml.safe_load(text)["plugins"]}
    assert set(re.findall(r"(?:pluginRef|ProducerName|prefill): ([\w-]+)", text)) <= declared
    published = {manifests.ports(pod["spec"]["containers"][0]).get("kv-events") for pod in members} - {None}
    assert {int(port) for port in re.findall(r"socketPort: (\d+)", text)} == published


@pytest.mark.parametrize("file", ["alerts.yaml", "dashboard.json"])
def test_monitoring_reads_only_metrics_that_exist(file):
    used = set(re.findall(r"pdserve_\w+", (MONITORING / file).read_text()))
    assert used
    families = {re.sub(r"_(bucket|sum|count)$", "", name).replace("_created", "_total") for name in used}
    assert families <= METRICS["router"] | METRICS["worker"]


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
            shown = f"{value // limits.MIB:,} MiB" if name.endswith("_BYTES") else f"{value:,}"
            assert re.search(rf"\| {re.escape(shown)}(?!,?\d)", text), name


def _with(component, role):
    shape = Shape("fleet", component)
    pod = shape.one("Deployment", f"pdserve-{role}")["spec"]["template"]
    return shape, pod, main.parse(manifests.arguments(pod["spec"]["containers"][0], VARIABLES))


def test_the_tiers_fit_their_volumes():
    shape, pod, args = _with("tiers", "prefill")
    volumes = {each["name"]: each for each in pod["spec"]["volumes"]}
    claim = shape.one("PersistentVolumeClaim", volumes["kv"]["persistentVolumeClaim"]["claimName"])
    assert flags.read(args.engine_flags).args.kv_offloading_size < int(volumes["shm"]["emptyDir"]["sizeLimit"][:-2])
    assert args.kv_cache_dir_size < int(claim["spec"]["resources"]["requests"]["storage"][:-2])
    assert {"name": "kv", "mountPath": "/kv"} in pod["spec"]["containers"][0]["volumeMounts"]
    assert str(args.kv_cache_dir).startswith("/kv/")


def test_routers_and_prefill_reach_the_encoders_over_tls_and_callers_do_not():
    (shape, encoder, args), (_, prefill, calling), (_, router, routing) = (
        _with("encoders", role) for role in ("encode", "prefill", "router")
    )
    assert shape.selected({"matchLabels": shape.one("Service", "pdserve-encode")["spec"]["selector"]}) == [encoder]
    assert routing.encode == [f"pdserve-encode:{args.port}"] and args.tls_client_ca and calling.encoder_tls_cert
    assert [shape.admits(each, encoder, args.port) for each in (prefill, router, CALLER)] == [True, True, False]
