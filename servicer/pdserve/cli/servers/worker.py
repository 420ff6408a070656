"""`pdserve prefill`, `decode` and `encode`: turn flags into a `WorkerConfig`, start an engine, and serve it."""

import argparse
import logging
import os
import resource
from collections.abc import Mapping

from pdserve.cli import options
from pdserve.cli.servers import dry_run, serving
from pdserve.telemetry import tracing
from pdserve.transport import net
from pdserve.worker import kv_path
from pdserve.worker.config import ENCODER_MAX_REQUESTS, LEAST_MAX_REQUESTS, WorkerConfig
from pdserve.worker.media.url_policy import HostPolicy
from pdserve.worker.multi_host import Follower, follower_host, lead
from pdserve.worker.server import EncoderServer, WorkerServer
from pdserve_engine.config import KV_CACHE_DIR_BYTES, EngineConfig, Hosts
from pdserve_engine.errors import SetupError, gathering, refusal, refuse_all
from pdserve_engine.process import device
from pdserve_engine.scripted.engine import ScriptedEngine
from pdserve_engine.vllm import launch
from pdserve_engine.vllm.compat import releases
from pdserve_engine.vllm.startup import environment

logger = logging.getLogger(__name__)

_PORTS = {"prefill": 50061, "decode": 50071, "encode": 50081}
_KV_PORTS = {"prefill": (5600, 5590), "decode": (5700, 5690)}
# An encoder has no flags for these settings.
_WITHOUT_KV = {
    **dict.fromkeys(("kv_cache_dir", "kv_cache_dir_size", "data_parallel_supervisor_port")),
    "kv_host": "127.0.0.1",
    "kv_port": 0,
    "kv_lease": 0,
    "follower_port": 0,
    "allow_media_host": (),
    "allowed_media_domains": (),
}
_MILLION = 1_000_000
_FOR_THE_LEADER = (
    *("port", "data_parallel_supervisor_port", "max_requests", "engine_timeout", "progress_timeout", "pixel_budget"),
    *("allow_media_host", "allowed_media_domains", "tls_cert", "tls_key", "tls_client_ca"),
    *("encoder_tls", "encoder_tls_ca", "encoder_tls_cert", "encoder_tls_key", "encoder_tls_server_name"),
)


def _add_kv(parser: options.CommandParser, command: str) -> None:
    kv_port, follower_port = _KV_PORTS[command]
    text = f"NIXL's port; each data-parallel rank adds one. Default: ${environment.KV_PORT}, or {kv_port}."
    parser.add_argument(
        "--kv-port", metavar="N", help=text, type=options.port, default=os.environ.get(environment.KV_PORT) or kv_port
    )
    text = f"This machine's address for KV transfers. Default: ${environment.KV_HOST}, or found from --host."
    parser.add("--kv-host", "ADDRESS", text)
    text = "How long prefill holds unread KV. A hand-off is good for two thirds of it. Give both roles the same."
    parser.add("--kv-lease", "SECONDS", text, options.number(int, 6), EngineConfig.lease_seconds)
    text = "Also keep KV and media identities in this folder, which workers may share. Its files reveal prompts."
    parser.add("--kv-cache-dir", "FOLDER", text)
    text = f"The most that --kv-cache-dir holds. Default: {KV_CACHE_DIR_BYTES >> 30}."
    parser.add("--kv-cache-dir-size", "GIB", text, options.number(float, 0.001, 1e9))
    text = "Also serve /health, /ready and /readyz here, as vLLM's supervisor of data-parallel ranks does."
    parser.add("--data-parallel-supervisor-port", "N", text, options.port)
    text = "Where the first host of a worker that spans hosts waits for the others. Give every host the same."
    parser.add("--follower-port", "N", text, options.port, follower_port)


def add_arguments(parser: options.CommandParser, command: str) -> None:
    parser.add("model", "MODEL", "A Hugging Face name or a folder. It comes first, or as --model.")
    parser.add("--port", "N", "The gRPC port.", options.port, _PORTS[command])
    if command == "encode":
        parser.set_defaults(**_WITHOUT_KV)
        text = f"Items taken at once. Prefill processes any more itself. Default: {ENCODER_MAX_REQUESTS}."
        parser.add("--max-requests", "N", text, options.count)
    else:
        _add_kv(parser, command)
        text = "Let media URLs reach this name, address or network although it is not public. Repeatable."
        parser.add_list("--allow-media-host", "HOST", text)
        parser.add_list("--allowed-media-domains", "HOST", "Let media URLs and their redirects reach only these hosts.")
        text = (
            f"Choices taken at once, running and queued. Default: all that it runs, and at least {LEAST_MAX_REQUESTS}."
        )
        parser.add("--max-requests", "N", text, options.count)
    text = "Millions of pixels that are decoded at once, over all requests. Other pictures and videos wait their turn."
    parser.add("--pixel-budget", "N", text, options.count, EngineConfig.pixel_budget // _MILLION)
    text = "How long open requests get after SIGTERM before they resume elsewhere."
    parser.add("--grace", "SECONDS", text, options.seconds, WorkerConfig.grace_seconds)
    text = "An engine step that takes longer counts as a stall."
    parser.add("--engine-timeout", "SECONDS", text, options.positive_seconds, EngineConfig.stall_seconds)
    text = "A call that makes no progress for this long fails, and its router tries another worker."
    parser.add("--progress-timeout", "SECONDS", text, options.number(float, 1), WorkerConfig.progress_timeout_seconds)
    text = "vllm, or scripted: an engine with no model, for tests and timing."
    parser.add("--engine", "NAME", text, choices=("vllm", "scripted"), default="vllm")
    parser.add_switch("--any-vllm-version", f"Try a vLLM other than {releases.SPAN}.")
    dry_run.add_flag(parser)
    options.add_server(parser)
    if command == "prefill":
        options.add_client_tls(parser, "encoder-", "encoders")


def _media_redirects() -> bool:
    value = os.environ.get("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "1").strip()
    if value not in ("0", "1"):
        raise SetupError("$VLLM_MEDIA_URL_ALLOW_REDIRECTS has to be 0 or 1")
    return value == "1"


def _engine_config(args: argparse.Namespace) -> EngineConfig:
    if not args.model:
        raise SetupError(f"name the model first: pdserve {args.command} MODEL [flags]")
    if args.kv_cache_dir == "" or (args.kv_cache_dir_size and not args.kv_cache_dir):
        raise SetupError("give --kv-cache-dir a folder")
    return EngineConfig(
        role=args.command,
        model=args.model,
        kv_host=args.kv_host or net.reachable_host(os.environ.get(environment.KV_HOST) or args.host),
        kv_port=args.kv_port,
        lease_seconds=args.kv_lease,
        stall_seconds=args.engine_timeout,
        pixel_budget=args.pixel_budget * _MILLION,
        kv_cache_dir=args.kv_cache_dir,
        kv_cache_dir_bytes=int((args.kv_cache_dir_size or 0) * (1 << 30)) or KV_CACHE_DIR_BYTES,
        flags=args.engine_flags,
        any_vllm_version=args.any_vllm_version,
        json_logs=args.log_format == "json",
        otlp_endpoint=tracing.endpoint(),
        dry_run=args.dry_run,
    )


def _config(args: argparse.Namespace, engine: EngineConfig) -> WorkerConfig:
    HostPolicy(args.allow_media_host, args.allowed_media_domains)  # Refuses a bad host before the weights load.
    return WorkerConfig(
        engine=engine,
        host=args.host,
        port=args.port,
        follower_port=args.follower_port,
        metrics_port=args.metrics_port,
        supervisor_port=args.data_parallel_supervisor_port,
        tls=(tls := options.server_tls(args)),
        # A worker that got media over TLS must not send it on in the clear.
        encoder_tls=(options.client_tls(args, "encoder_") or tls) if args.command == "prefill" else None,
        allowed_media_hosts=args.allow_media_host,
        allowed_media_domains=args.allowed_media_domains,
        media_redirects=_media_redirects(),
        max_requests=args.max_requests,
        grace_seconds=args.grace,
        progress_timeout_seconds=args.progress_timeout,
    )


def _require_ports(config: WorkerConfig, hosts: Hosts) -> None:
    engine = config.engine
    hosts = Hosts(range(0)) if engine.role == "encode" else hosts
    kv = {f"--kv-port (data-parallel rank {r} adds {r})" if r else "--kv-port": engine.kv_port + r for r in hosts.ranks}
    own = {"--port": None if hosts.follows else config.port, "--metrics-port": config.metrics_port}
    own["--data-parallel-supervisor-port"] = config.supervisor_port
    link = {"--follower-port": config.follower_port if hosts.leader and not hosts.follows else None}
    net.require_free(config.host, own | kv | link)
    net.require_free(follower_host(config), link)
    net.require_free(engine.kv_host, {f"{flag}, --kv-host": port for flag, port in kv.items()})


def _require_gpus(needed: int) -> None:
    if needed and needed > (visible := len(device.visible_gpus())):
        raise SetupError(
            f"this host's ranks need {needed} GPUs and {visible} are visible: lower the parallel sizes, or span hosts"
        )


def _describe(engine: EngineConfig) -> str:
    return f"{engine.role} worker of {engine.model} on vLLM {device.vllm_version()}"


def _refuse_unused(args: argparse.Namespace, hosts: Hosts) -> None:
    add_arguments(plain := options.CommandParser(), args.command)
    unused = dict.fromkeys(_FOR_THE_LEADER, "a --headless host serves no requests") if hosts.follows else {}
    if hosts.leader is None:
        unused["follower_port"] = "this worker does not span hosts"
    refuse_all([refusal(name, why) for name, why in unused.items() if vars(args).get(name) != plain.get_default(name)])


def preview(args: argparse.Namespace, place: Mapping[str, str] | None = None) -> dry_run.Report:
    """Makes each check that `run` makes before weights load. `place` stands in for this host's ranks and ports."""
    engine, problems = _engine_config(args), list[str]()
    config, hosts, gpus, rows, notes = None, Hosts(range(1)), 0, {"engine": args.engine}, list[str]()
    with gathering(problems):
        config = _config(args, engine)
    with gathering(problems):
        if args.engine == "vllm":
            settings = launch.resolve(engine)
            hosts, gpus, notes = settings.hosts, settings.gpus, [*settings.notes]
            with gathering(problems):
                rows = launch.preview(settings)
        else:
            ScriptedEngine(engine)  # Making the engine refuses the flags that it does not have.
        with gathering(problems):
            _refuse_unused(args, hosts)
        with gathering(problems):
            _require_gpus(gpus)
        if config:
            _require_ports(config, hosts)
            rows |= dry_run.place(config, hosts, gpus) if place is None else place
    refuse_all(problems)
    return dry_run.Report(_describe(engine) if args.engine == "vllm" else f"{engine.role} worker", rows, notes)


def run(args: argparse.Namespace) -> int:
    if args.dry_run:
        dry_run.show([preview(args)])
        return 0

    async def main() -> int:
        net.raise_limit(resource.RLIMIT_MEMLOCK)  # RDMA pins what it registers. The engine's processes inherit this.
        config = _config(args, _engine_config(args))
        settings = launch.resolve(config.engine) if args.engine == "vllm" else None
        hosts = settings.hosts if settings else Hosts(range(1))
        _refuse_unused(args, hosts)
        _require_gpus(settings.gpus if settings else 0)
        _require_ports(config, hosts)
        for note in settings.notes if settings else ():
            logger.warning(note)
        for problem in kv_path.survey(on_gpu=bool(settings and settings.on == "cuda")).rdma_problems:
            logger.warning("this worker sees RDMA devices that it cannot use for KV", extra={"cause": problem})
        if hosts.leader and hosts.follows:
            worker = _describe(config.engine)
            follower = Follower(config, hosts.leader, worker, lambda: launch.start_headless(config.engine))
            return 0 if await follower.run(serving.drain_on_signal()) else 1
        if args.command == "encode":
            encoder = await (launch.start_encoder(settings) if settings else ScriptedEngine.start(config.engine))
            return 0 if await EncoderServer(config, encoder).run(serving.drain_on_signal()) else 1
        starting = launch.start(settings) if settings else ScriptedEngine.start(config.engine)
        engine = await (lead(config, _describe(config.engine), starting) if hosts.leader else starting)
        return 0 if await WorkerServer(config, engine).run(serving.drain_on_signal()) else 1

    return serving.serve(args, main)
