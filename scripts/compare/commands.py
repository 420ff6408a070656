"""The command lines of each stack. All get the same model, engine flags and environment."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from pdserve.cli.up import layout
from pdserve.cli.up.children import PDSERVE
from pdserve.transport import net
from pdserve_engine.process import device
from pdserve_engine.vllm import cpu
from pdserve_engine.vllm.startup import demand, environment
from scripts.compare import peers
from scripts.compare.config import AUTO, CHUNKED, OURS, PAIR, SINGLE, Config

HOST = "127.0.0.1"
_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
# Small caches let every stack stay in memory at once. Each holds all that one measure repeats: at most a
# 12-megapixel photo, which is 11,750 tokens and 0.27 GiB of pixels.
_TINY_FLAGS = ("--kv-cache-memory-bytes", str(128 << 20), "--mm-processor-cache-gb=0.3")
_demand = functools.cache(demand.read_apart)
_SMG_ENVIRONMENT = {
    "SMG_VLLM_MM_PROCESSOR": "inprocess",
    "SMG_VLLM_SERVICER_WARMUP": "0",
    # SMG's KV event publisher would listen on every address, and one worker to a role leaves nothing to route by.
    "SMG_VLLM_SERVICER_KV_EVENTS": "0",
}


@dataclass(frozen=True)
class Command:
    """One process of a stack."""

    name: str
    line: Sequence[str]
    port: int
    """The port that the process listens on once it is up."""
    env: Mapping[str, str] = field(default_factory=dict)
    metrics_port: int | None = None
    grpc_port: int | None = None


@dataclass(frozen=True)
class Recipe:
    """The processes of a stack."""

    name: str
    model: str
    engines: Sequence[Command]
    router: Command | None = None
    starts_in_turn: bool = False

    @property
    def commands(self) -> list[Command]:
        return [*self.engines, *filter(None, [self.router])]


def _cpu_flags() -> list[str]:
    """The engine flags that a pdserve worker gives itself on a CPU, for the other stacks to use too."""
    flags = []
    for name, value in cpu.DEFAULTS.items():
        flag = name.replace("_", "-")
        flags += [f"--{flag}"] if value is True else [f"--no-{flag}"] if value is False else [f"--{flag}", str(value)]
    return flags


def _environment(config: Config) -> dict[str, str]:
    return {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", **environment.LOOPBACK, **environment.for_device(config.device)}


def _plan(config: Config) -> layout.Layout:
    flags = (*(_TINY_FLAGS if config.tiny else ()), *config.engine_flags)
    asked = _demand(tuple(config.engine_flags)) if config.engine_flags else demand.Demand()
    plan = layout.plan(config.model, asked, config.device, device.visible_gpus() if config.device == "cuda" else ())
    return replace(plan, flags=[*plan.flags, *flags])


def _vllm_serve(config: Config, role: str, name: str, extra: Sequence[str], env: Mapping[str, str]) -> Command:
    plan, port = _plan(config), net.free_port()
    line = [str(peers.BIN / "vllm"), "serve", plan.model, "--host", HOST, "--port", str(port)]
    line += _cpu_flags() if config.device == "cpu" else ()
    own = {
        "PYTHONPATH": f"{peers.ROOT}:{peers.ROOT / 'engine'}",  # For `peer_connector`.
        "VLLM_NIXL_SIDE_CHANNEL_HOST": HOST,
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(net.free_kv_port()),
    }
    return Command(
        name, [*line, *plan.flags, *extra], port, {**_environment(config), **plan.environments[role], **own, **env}
    )


def _pair(config: Config, extra: Sequence[str], env: Mapping[str, str]) -> list[Command]:
    commands = []
    for role, kv_role in _ROLES.items():
        transfer = {"kv_connector": "NixlConnector", "kv_role": kv_role, "kv_buffer_device": config.device}
        if config.device == "cpu":
            transfer["kv_connector_module_path"] = "scripts.compare.peer_connector"
        commands.append(_vllm_serve(config, role, role, ["--kv-transfer-config", json.dumps(transfer), *extra], env))
    return commands


def _by_role(scheme: str, pair: Sequence[Command]) -> list[str]:
    return [word for engine in pair for word in (f"--{engine.name}", f"{scheme}://{HOST}:{engine.port}")]


def _peer_router(program: Sequence[str]) -> Command:
    port = net.free_port()
    line = [str(peers.BIN / program[0]), *program[1:], "--host", HOST, "--port", str(port)]
    line += ["--prometheus-host", HOST, "--prometheus-port", str(net.free_port())]
    line += ["--worker-startup-check-interval", "1"]
    return Command("router", line, port)


def _our_worker(role: str, arguments: Sequence[str], env: Mapping[str, str]) -> Command:
    port, metrics = net.free_port(), net.free_port()
    line = [
        *PDSERVE,
        role,
        *arguments,
        f"--port={port}",
        f"--kv-port={net.free_kv_port()}",
        f"--metrics-port={metrics}",
    ]
    return Command(role, line, port, env, metrics)


def _our_router(workers: Sequence[Command], *flags: str) -> Command:
    port, metrics, grpc = net.free_port(), net.free_port(), net.free_port()
    line = [*PDSERVE, "router", f"--http-port={port}", f"--grpc-port={grpc}", f"--metrics-port={metrics}", *flags]
    line += [f"--{worker.name}={HOST}:{worker.port}" for worker in workers]
    return Command("router", line, port, metrics_port=metrics, grpc_port=grpc)


def auto(ours: Recipe, token_gap_ms: int | None = None) -> Recipe:
    """The same workers, behind a new router under `--placement auto`."""
    if token_gap_ms is None:
        router = _our_router(ours.engines, "--placement=auto")
    else:
        router = _our_router(ours.engines, "--placement=auto", f"--token-gap-ms={token_gap_ms}")
        router = replace(router, name="router-with-gap")
    return replace(ours, name=AUTO, router=router)


def scripted(step_ms: float, streams: int) -> Recipe:
    arguments = ["scripted", "--engine=scripted", f"--step-ms={step_ms}", f"--max-requests={2 * streams}"]
    workers = [_our_worker(role, arguments, {}) for role in _ROLES]
    return Recipe("scripted", "scripted", workers, _our_router(workers))


def narrow(config: Config, sequences: int, lease_seconds: int) -> Recipe:
    """The pdserve stack, with a decode worker that few requests can fill."""
    usual = recipe(OURS, config)
    extra = {"prefill": [], "decode": [f"--max-num-seqs={sequences}"]}
    lease = f"--kv-lease={lease_seconds}"
    engines = [replace(each, line=[*each.line, lease, *extra[each.name]]) for each in usual.engines]
    return replace(usual, name="narrow", engines=engines)


def recipe(name: str, config: Config) -> Recipe:
    plan = _plan(config)
    # SMG's servicer installs a vLLM plugin, which only SMG's engines should load.
    no_plugins = {"VLLM_PLUGINS": ""}
    if name in (SINGLE, CHUNKED):
        extra = ["--enable-chunked-prefill"] if name == CHUNKED else []
        return Recipe(name, plan.model, [_vllm_serve(config, "decode", "server", extra, no_plugins)])
    if name == AUTO:
        return auto(recipe(OURS, config))
    if name == PAIR:
        # One plain server takes the place of each of our workers, and on GPUs takes that worker's cards.
        engines = [
            _vllm_serve(config, role, f"server-{number}", ["--enable-chunked-prefill"], no_plugins)
            for number, role in enumerate(_ROLES, 1)
        ]
        urls = [f"http://{HOST}:{engine.port}" for engine in engines]
        # vllm-router's default policy has the servers render each prompt twice more, which would handicap them.
        router = _peer_router(["vllm-router", "--policy", "round_robin", "--worker-urls", *urls])
    elif name == OURS:
        engines = [
            _our_worker(role, [plan.model, *plan.flags], {**_environment(config), **plan.environments[role]})
            for role in _ROLES
        ]
        router = _our_router(engines)
    elif name == "smg":
        engines = _pair(config, ["--grpc"], _SMG_ENVIRONMENT)
        program = ["smg", "launch", "--pd-disaggregation", "--model-path", plan.model, "--mm-processing", "worker"]
        router = _peer_router([*program, "--worker-wedge-secs", "60", *_by_role("grpc", engines)])
    else:
        engines = _pair(config, [], no_plugins)
        router = _peer_router(["vllm-router", "--vllm-pd-disaggregation", *_by_role("http", engines)])
    return Recipe(name, plan.model, engines, router, plan.in_turn)
