"""The command lines of each stack. All get the same model, engine flags and environment."""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pdserve.cli.up import layout
from pdserve.cli.up.children import PDSERVE
from pdserve.transport import net
from pdserve_engine.process import device
from pdserve_engine.vllm import cpu
from pdserve_engine.vllm.startup import demand, environment
from scripts.compare import chunks, peers
from scripts.compare.config import (
    AUTO,
    BASELINE,
    DYNAMO,
    ENCODING,
    OURS,
    PLAIN,
    RUST,
    SINGLE,
    SINGLE_TIERED,
    SMG,
    TIERED,
    VLLM_ROUTER,
    Config,
)
from scripts.paced import launch, pace

HOST = "127.0.0.1"
_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
# Small caches let every stack stay in memory at once. Each holds all that one measure repeats: at most a
# 12-megapixel photo, which is 11,750 tokens and 0.27 GiB of pixels.
_TINY_FLAGS = ("--kv-cache-memory-bytes", str(128 << 20), "--mm-processor-cache-gb=0.3")
_demand = functools.cache(demand.read_apart)
# SMG's servicer installs a vLLM plugin, which only SMG's engines should load.
_NO_PLUGINS = {"VLLM_PLUGINS": ""}
# vLLM's docs offer this for long prompts.
_FAST_TOKENIZER = {"VLLM_USE_FASTOKENS": "1"}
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
    usual = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", **environment.LOOPBACK, **environment.for_device(config.device)}
    return usual | (launch.ENVIRONMENT if config.paced else {}) | {"DO_NOT_TRACK": "1"}


def _plan(config: Config) -> layout.Layout:
    flags = (*(launch.FLAGS if config.paced else _TINY_FLAGS if config.tiny else ()), *config.engine_flags)
    asked = _demand(tuple(config.engine_flags)) if config.engine_flags else demand.Demand()
    plan = layout.plan(config.model, asked, config.device, device.visible_gpus() if config.device == "cuda" else ())
    return replace(plan, flags=[*plan.flags, *flags])


def _peer_engine(config: Config, role: str, name: str, start: Sequence[str], port: int) -> Command:
    """A peer's engine, with the settings that our worker of this role has."""
    plan = _plan(config)
    own = {
        "PYTHONPATH": f"{peers.ROOT}:{peers.ROOT / 'engine'}",  # For `peer_connector`.
        "VLLM_NIXL_SIDE_CHANNEL_HOST": HOST,
    }
    line = [*start, *(_cpu_flags() if config.device == "cpu" else ()), *plan.flags]
    return Command(name, line, port, {**_environment(config), **plan.environments[role], **own, **_NO_PLUGINS})


def _with(command: Command, *flags: str, **env: str) -> Command:
    return replace(command, line=[*command.line, *flags], env={**command.env, **env})


def _vllm_serve(config: Config, role: str, name: str) -> Command:
    port = net.free_port()
    start = [str(peers.BIN / "vllm"), "serve", _plan(config).model, "--host", HOST, "--port", str(port)]
    return _with(_peer_engine(config, role, name, start, port), **_FAST_TOKENIZER)


def _with_nixl(config: Config, engine: Command) -> Command:
    transfer = {"kv_connector": "NixlConnector", "kv_role": _ROLES[engine.name], "kv_buffer_device": config.device}
    if config.device == "cpu":
        transfer["kv_connector_module_path"] = "scripts.compare.peer_connector"
    side_channel = str(net.free_kv_port())
    return _with(engine, "--kv-transfer-config", json.dumps(transfer), VLLM_NIXL_SIDE_CHANNEL_PORT=side_channel)


def _pair(config: Config) -> list[Command]:
    return [_with_nixl(config, _vllm_serve(config, role, role)) for role in _ROLES]


def _by_role(scheme: str, pair: Sequence[Command]) -> list[str]:
    return [word for engine in pair for word in (f"--{engine.name}", f"{scheme}://{HOST}:{engine.port}")]


def _peer_router(program: str, *flags: str) -> Command:
    port = net.free_port()
    line = [str(peers.BIN / program), *flags, "--host", HOST, "--port", str(port)]
    line += ["--prometheus-host", HOST, "--prometheus-port", str(net.free_port())]
    line += ["--worker-startup-check-interval", "1"]
    return Command("router", line, port)


def _smg(config: Config) -> tuple[list[Command], Command]:
    """With its tokenizer caches. Its engines process media, which is faster here than its router with a pixel cache."""
    engines = [_with(engine, "--grpc", **_SMG_ENVIRONMENT) for engine in _pair(config)]
    # These engines need SMG's plugin, and leave tokenizing to the router.
    unset = _NO_PLUGINS | _FAST_TOKENIZER
    engines = [replace(each, env={k: v for k, v in each.env.items() if k not in unset}) for each in engines]
    flags = ["launch", "--pd-disaggregation", "--model-path", _plan(config).model, "--mm-processing", "worker"]
    flags += ["--tokenizer-cache-enable-l0", "--tokenizer-cache-enable-l1", "--worker-wedge-secs", "60"]
    flags += ["--mm-per-request-image-limit", "999"]
    return engines, _peer_router("smg", *flags, *_by_role("grpc", engines))


def _vllm_router(config: Config) -> tuple[list[Command], Command]:
    """Round-robin, since its default policy has the servers render each prompt twice more."""
    engines = _pair(config)
    flags = ["--vllm-pd-disaggregation", "--policy", "round_robin", *_by_role("http", engines)]
    return engines, _peer_router("vllm-router", *flags)


def _dynamo(config: Config) -> tuple[list[Command], Command]:
    """With the tokenizer that its docs advise for agents, its tokenizer cache, and no etcd or NATS."""
    python, port = str(peers.DYNAMO_BIN / "python"), net.free_port()
    planes = ["--discovery-backend=file", "--request-plane=tcp", "--event-plane=zmq"]
    shared = {"DYN_FILE_KV": str((config.out / "logs" / f"dynamo-{port}").resolve()), "DO_NOT_TRACK": "1"}
    engines = []
    for role in _ROLES:
        start = [python, "-m", "dynamo.vllm", f"--model={config.model}", f"--disaggregation-mode={role}", *planes]
        engine = _with_nixl(config, _peer_engine(config, role, role, start, net.free_port()))
        engines.append(_with(engine, "--enable-multimodal", DYN_SYSTEM_PORT=str(engine.port), **shared))
    line = [python, "-m", "dynamo.frontend", f"--http-host={HOST}", f"--http-port={port}", *planes]
    return engines, Command("router", [*line, "--tokenizer=fastokens"], port, shared | {"DYN_TOKENIZER_CACHE": "1"})


def _plain_server(config: Config, role: str, number: int) -> Command:
    """A server that takes the place of one of our workers, and on GPUs takes that worker's cards."""
    flags = ["--enable-chunked-prefill", f"--max-num-batched-tokens={max(chunks.SIZES)}"]
    flags += ["--scheduler-cls=scripts.compare.chunk_scheduler.Scheduler"]
    server = _vllm_serve(config, role, f"server-{number}")
    return _with(server, *flags, **{chunks.VARIABLE: str(chunks.file(config.out))})


def _balancer(servers: Sequence[Command]) -> Command:
    urls = [f"http://{HOST}:{server.port}" for server in servers]
    return _peer_router("vllm-router", "--policy", "round_robin", "--worker-urls", *urls)


def _our_worker(program: Sequence[str], name: str, arguments: Sequence[str], env: Mapping[str, str]) -> Command:
    port, metrics = net.free_port(), net.free_port()
    ports = [f"--port={port}", f"--metrics-port={metrics}"]
    ports += [f"--kv-port={net.free_kv_port()}"] if layout.role_of(name) in _ROLES else []
    return Command(name, [*program, layout.role_of(name), *arguments, *ports], port, env, metrics)


def _our_workers(config: Config, names: Sequence[str]) -> list[Command]:
    plan, program = _plan(config), launch.PDSERVE if config.paced else PDSERVE
    environments = [{**_environment(config), **plan.environments.get(layout.role_of(name), {})} for name in names]
    arguments = [plan.model, *plan.flags]
    return [_our_worker(program, name, arguments, env) for name, env in zip(names, environments, strict=True)]


def _our_router(workers: Sequence[Command], *flags: str) -> Command:
    port, metrics, grpc = net.free_port(), net.free_port(), net.free_port()
    line = [*PDSERVE, "router", f"--http-port={port}", f"--grpc-port={grpc}", f"--metrics-port={metrics}", *flags]
    line += [f"--{layout.role_of(worker.name)}={HOST}:{worker.port}" for worker in workers]
    return Command("router", line, port, metrics_port=metrics, grpc_port=grpc)


def auto(ours: Recipe, token_gap_ms: int | None = None) -> Recipe:
    """The same workers, behind a new router under `--placement auto`."""
    if token_gap_ms is None:
        router = _our_router(ours.engines, "--placement=auto")
    else:
        router = _our_router(ours.engines, "--placement=auto", f"--token-gap-ms={token_gap_ms}")
        router = replace(router, name=f"router-{token_gap_ms}-ms")
    return replace(ours, name=AUTO, router=router)


def another_router(ours: Recipe, name: str) -> Recipe:
    return replace(ours, router=replace(_our_router(ours.engines), name=name))


def widened(pair: Recipe, config: Config, workers: int) -> Recipe:
    """The same two engines and more, behind a new router. The workers that pdserve gains are all prefill."""
    numbers = range(len(pair.engines) + 1, workers + 1)
    if pair.name == PLAIN:
        engines = [*pair.engines, *(_plain_server(config, "decode", number) for number in numbers)]
        router = _balancer(engines)
    else:
        engines = [*pair.engines, *_our_workers(config, [f"prefill-{number}" for number in numbers])]
        router = _our_router(engines)
    return replace(pair, engines=engines, router=replace(router, name=f"router-of-{workers}"))


def scripted(step_ms: float, streams: int, sources: Path | None = None) -> Recipe:
    """A router and two workers with no model. With `sources`, they run the packages in that folder."""
    env = {"PYTHONPATH": os.pathsep.join(str(sources / each) for each in peers.SOURCES)} if sources else {}
    arguments = ["scripted", "--engine=scripted", f"--step-ms={step_ms}", f"--max-requests={2 * streams}"]
    workers = [_our_worker(PDSERVE, role, arguments, env) for role in _ROLES]
    return Recipe(BASELINE if sources else OURS, "scripted", workers, _with(_our_router(workers), **env))


def narrow(config: Config, sequences: int, lease_seconds: int) -> Recipe:
    """The pdserve stack, with a decode worker that few requests can fill."""
    usual = recipe(OURS, config)
    extra = {"prefill": [], "decode": [f"--max-num-seqs={sequences}"]}
    engines = [_with(each, f"--kv-lease={lease_seconds}", *extra[each.name]) for each in usual.engines]
    return replace(usual, name="narrow", engines=engines)


def tiered(config: Config, folder: Path, cache_tokens: int, ram_tokens: int) -> list[Recipe]:
    """Our pair with small caches, the same with tiers on prefill, and one server with vLLM's own tiers."""
    small, ram = f"--kv-cache-memory-bytes={cache_tokens * pace.TINY_KV_BYTES}", ram_tokens * pace.TINY_KV_BYTES
    plain, kept, decode = (_with(each, small) for each in _our_workers(config, ["prefill", "prefill", "decode"]))
    kept = _with(kept, f"--kv-offloading-size={ram / 2**30}", f"--kv-cache-dir={folder / 'ours'}")
    disk = {"type": "fs", "root_dir": str(folder / "vllm")}
    # Its chunks are as large as ours, which is faster than its default of one block.
    extra = {
        "spec_name": "TieringOffloadingSpec",
        "cpu_bytes_to_use": ram,
        "block_size": 256,
        "secondary_tiers": [disk],
    }
    transfer = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}
    server = _with(_vllm_serve(config, "decode", "server"), small, f"--kv-transfer-config={json.dumps(transfer)}")
    return [
        Recipe(OURS, config.model, [plain, decode], _our_router([plain, decode])),
        Recipe(TIERED, config.model, [kept, decode], _our_router([kept, decode])),
        Recipe(SINGLE_TIERED, config.model, [_with(server, PYTHONHASHSEED="0")]),
    ]


def encoding(config: Config, encoders: int, media_token_seconds: float) -> list[Recipe]:
    """Our pair, and the same workers with encoders behind another router."""
    names = [*_ROLES, *(f"encode-{number}" for number in range(encoders))]
    workers = [_with(each, **{pace.MEDIA_VARIABLE: str(media_token_seconds)}) for each in _our_workers(config, names)]
    stacks = ((OURS, workers[: len(_ROLES)]), (ENCODING, workers))
    return [Recipe(name, config.model, some, _our_router(some)) for name, some in stacks]


def recipe(name: str, config: Config) -> Recipe:
    plan = _plan(config)
    if name == AUTO:
        return auto(recipe(OURS, config))
    if name in (SINGLE, RUST):
        server = _vllm_serve(config, "decode", "server")
        if name == RUST:
            server = _with(server, VLLM_USE_RUST_FRONTEND="1", VLLM_RUST_FRONTEND_PATH=str(peers.rust_front_end()))
        return Recipe(name, plan.model, [server])
    if name == PLAIN:
        engines = [_plain_server(config, role, number) for number, role in enumerate(_ROLES, 1)]
        router = _balancer(engines)
    elif name == OURS:
        engines = _our_workers(config, list(_ROLES))
        router = _our_router(engines)
    else:
        engines, router = {SMG: _smg, VLLM_ROUTER: _vllm_router, DYNAMO: _dynamo}[name](config)
    return Recipe(name, plan.model, engines, router, plan.in_turn)
