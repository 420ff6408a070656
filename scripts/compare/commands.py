"""The command lines of each stack. All get the same model, engine flags and environment."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pdserve import net
from pdserve.cli import layout
from pdserve.cli.children import PDSERVE
from pdserve_engine import device
from pdserve_engine.vllm import launch
from scripts.compare import peers
from scripts.compare.config import CHUNKED, OURS, SINGLE, Config

HOST = "127.0.0.1"
_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
# Small caches let every stack stay in memory at once. No measured request repeats, so none would be hit.
_TINY_FLAGS = ("--kv-cache-memory-bytes", str(128 << 20))
_TINY_MEDIA_CACHE = ("--mm-processor-cache-gb", "0.3")
_SMG_ENVIRONMENT = {
    "SMG_VLLM_MM_PROCESSOR": "inprocess",
    "SMG_VLLM_SERVICER_WARMUP": "0",
    # Its publisher would listen on every address, and with one worker to a role there is nothing to route by.
    "SMG_VLLM_SERVICER_KV_EVENTS": "0",
}


@dataclass(frozen=True)
class Command:
    name: str
    line: Sequence[str]
    port: int
    """It listens here once it is up."""
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Recipe:
    name: str
    model: str
    engines: Sequence[Command]
    router: Command | None = None
    in_turn: bool = False


def _cpu_flags() -> list[str]:
    """What a pdserve worker gives itself on a CPU."""
    flags = []
    for name, value in launch.CPU_DEFAULTS.items():
        flag = name.replace("_", "-")
        flags += [f"--{flag}"] if value is True else [f"--no-{flag}"] if value is False else [f"--{flag}", str(value)]
    return flags


def _environment(config: Config) -> dict[str, str]:
    shared = {"VLLM_NO_USAGE_STATS": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn", **launch.LOOPBACK_ENVIRONMENT}
    return shared | (launch.CPU_ENVIRONMENT if config.device == "cpu" else {})


def _plan(config: Config) -> layout.Layout:
    flags = [*(_TINY_FLAGS if config.tiny else ()), *config.engine_flags]
    return layout.plan(config.model, flags, config.device, device.visible_gpus() if config.device == "cuda" else ())


def _vllm_serve(config: Config, role: str, name: str, extra: Sequence[str], env: Mapping[str, str]) -> Command:
    plan, port = _plan(config), net.free_port()
    line = [str(peers.BIN / "vllm"), "serve", plan.model, "--host", HOST, "--port", str(port)]
    line += [*(_cpu_flags() if config.device == "cpu" else ()), *(_TINY_MEDIA_CACHE if config.tiny else ())]
    own = {
        # For the CPU worker class, which holds the two NIXL fixes.
        "PYTHONPATH": str(peers.ROOT / "engine"),
        "VLLM_NIXL_SIDE_CHANNEL_HOST": HOST,
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(net.free_port()),
    }
    return Command(
        name, [*line, *plan.flags, *extra], port, {**_environment(config), **plan.environments[role], **own, **env}
    )


def _pair(config: Config, extra: Sequence[str], env: Mapping[str, str]) -> list[Command]:
    commands = []
    for role, kv_role in _ROLES.items():
        transfer = {"kv_connector": "NixlConnector", "kv_role": kv_role, "kv_buffer_device": config.device}
        commands.append(_vllm_serve(config, role, role, ["--kv-transfer-config", json.dumps(transfer), *extra], env))
    return commands


def _peer_router(program: Sequence[str], scheme: str, pair: Sequence[Command]) -> Command:
    port = net.free_port()
    line = [str(peers.BIN / program[0]), *program[1:], "--host", HOST, "--port", str(port)]
    line += ["--prometheus-host", HOST, "--prometheus-port", str(net.free_port())]
    line += ["--worker-startup-check-interval", "1"]
    for engine in pair:
        line += [f"--{engine.name}", f"{scheme}://{HOST}:{engine.port}"]
    return Command("router", line, port)


def _our_worker(role: str, arguments: Sequence[str], env: Mapping[str, str]) -> Command:
    port = net.free_port()
    return Command(role, [*PDSERVE, role, *arguments, f"--port={port}", f"--kv-port={net.free_port()}"], port, env)


def _our_router(workers: Sequence[Command]) -> Command:
    port = net.free_port()
    line = [*PDSERVE, "router", f"--http-port={port}", f"--grpc-port={net.free_port()}"]
    return Command("router", line + [f"--{worker.name}={HOST}:{worker.port}" for worker in workers], port)


def scripted(step_ms: float, streams: int) -> Recipe:
    arguments = ["scripted", "--engine=scripted", f"--step-ms={step_ms}", f"--max-requests={2 * streams}"]
    workers = [_our_worker(role, arguments, {}) for role in _ROLES]
    return Recipe("scripted", "scripted", workers, _our_router(workers))


def recipe(name: str, config: Config) -> Recipe:
    plan = _plan(config)
    # SMG's servicer installs a vLLM plugin, which only SMG's engines should load.
    no_plugins = {"VLLM_PLUGINS": ""}
    if name in (SINGLE, CHUNKED):
        extra = ["--enable-chunked-prefill"] if name == CHUNKED else []
        return Recipe(name, plan.model, [_vllm_serve(config, "decode", "server", extra, no_plugins)])
    if name == OURS:
        # Our decode worker has no media cache, and refuses the flag.
        caches = {"prefill": _TINY_MEDIA_CACHE if config.tiny else (), "decode": ()}
        engines = [
            _our_worker(
                role, [plan.model, *caches[role], *plan.flags], {**_environment(config), **plan.environments[role]}
            )
            for role in _ROLES
        ]
        router = _our_router(engines)
    elif name == "smg":
        engines = _pair(config, ["--grpc"], _SMG_ENVIRONMENT)
        program = ["smg", "launch", "--pd-disaggregation", "--model-path", plan.model, "--mm-processing", "worker"]
        router = _peer_router([*program, "--worker-wedge-secs", "60"], "grpc", engines)
    else:
        engines = _pair(config, [], no_plugins)
        router = _peer_router(["vllm-router", "--vllm-pd-disaggregation"], "http", engines)
    return Recipe(name, plan.model, engines, router, plan.in_turn)
