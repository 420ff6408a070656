"""`pdserve prefill` and `pdserve decode`."""

import argparse
import os

from pdserve import net, tracing
from pdserve.cli import options, serving
from pdserve.cli.options import add
from pdserve.worker.config import LEAST_MAX_REQUESTS, WorkerConfig
from pdserve.worker.hosts import Follower, follower_host, lead
from pdserve.worker.media_hosts import HostPolicy
from pdserve.worker.server import WorkerServer
from pdserve_engine import device
from pdserve_engine.config import EngineConfig, Hosts
from pdserve_engine.errors import SetupError, refusal
from pdserve_engine.scripted import ScriptedEngine
from pdserve_engine.vllm import launch
from pdserve_engine.vllm.compat import releases

_PORTS = {"prefill": (50061, 5600, 5590), "decode": (50071, 5700, 5690)}
_FOR_THE_LEADER = (
    "port",
    "allow_media_host",
    "allowed_media_domains",
    "max_requests",
    "engine_timeout",
    "tls_cert",
    "tls_key",
    "tls_client_ca",
)


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    port, kv_port, follower_port = _PORTS[command]
    parser.add_argument(
        "model", metavar="MODEL", help="A Hugging Face name or a folder. It comes first, or as --model."
    )
    add(parser, "--port", "N", "The gRPC port.", type=options.port, default=port)
    add(parser, "--kv-port", "N", "NIXL's port; each data-parallel rank adds one.", type=options.port, default=kv_port)
    add(parser, "--kv-host", "ADDRESS", "This machine's address for KV transfers. Found from --host if not given.")
    add(
        parser,
        "--follower-port",
        "N",
        "Where the first host of a worker that spans hosts waits for the others. Give every host the same.",
        type=options.port,
        default=follower_port,
    )
    add(
        parser,
        "--allow-media-host",
        "HOST",
        "Let media URLs reach this name, address or network although it is not public. Repeatable.",
        nargs="+",
        action="extend",
        default=[],
    )
    add(
        parser,
        "--allowed-media-domains",
        "HOST",
        "Let media URLs and their redirects reach only these hosts.",
        nargs="+",
        action="extend",
        default=[],
    )
    add(
        parser,
        "--max-requests",
        "N",
        f"Choices taken at once, running and queued. Default: all that it runs, and at least {LEAST_MAX_REQUESTS}.",
        type=options.count,
    )
    add(
        parser,
        "--grace",
        "SECONDS",
        "How long open requests get after SIGTERM before they resume elsewhere.",
        type=options.seconds,
        default=WorkerConfig.grace_seconds,
    )
    add(
        parser,
        "--kv-lease",
        "SECONDS",
        "How long prefill holds unread KV. A hand-off is good for two thirds of it. Give both roles the same.",
        type=options.number(int, 6),
        default=EngineConfig.lease_seconds,
    )
    add(
        parser,
        "--engine-timeout",
        "SECONDS",
        "An engine step that takes longer counts as a stall.",
        type=options.positive_seconds,
        default=EngineConfig.stall_seconds,
    )
    add(
        parser,
        "--engine",
        "NAME",
        "vllm, or scripted: an engine with no model, for tests and timing.",
        choices=("vllm", "scripted"),
        default="vllm",
    )
    parser.add_argument("--any-vllm-version", action="store_true", help=f"Try a vLLM other than {releases.SPAN}.")
    options.add_server(parser)


def _media_redirects() -> bool:
    value = os.environ.get("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "1").strip()
    if value not in ("0", "1"):
        raise SetupError("$VLLM_MEDIA_URL_ALLOW_REDIRECTS has to be 0 or 1")
    return value == "1"


def _config(args: argparse.Namespace) -> WorkerConfig:
    if not args.model:
        raise SetupError(f"name the model first: pdserve {args.command} MODEL [flags]")
    HostPolicy(args.allow_media_host, args.allowed_media_domains)
    engine = EngineConfig(
        role=args.command,
        model=args.model,
        kv_host=args.kv_host or net.reachable_host(args.host),
        kv_port=args.kv_port,
        lease_seconds=args.kv_lease,
        stall_seconds=args.engine_timeout,
        flags=args.engine_flags,
        any_vllm_version=args.any_vllm_version,
        json_logs=args.log_format == "json",
        otlp_endpoint=tracing.endpoint(),
    )
    return WorkerConfig(
        engine=engine,
        host=args.host,
        port=args.port,
        follower_port=args.follower_port,
        metrics_port=args.metrics_port,
        tls=options.server_tls(args),
        allowed_media_hosts=args.allow_media_host,
        allowed_media_domains=args.allowed_media_domains,
        media_redirects=_media_redirects(),
        max_requests=args.max_requests,
        grace_seconds=args.grace,
    )


def _require_ports(config: WorkerConfig, hosts: Hosts) -> None:
    engine = config.engine
    kv = {f"--kv-port (data-parallel rank {r} adds {r})" if r else "--kv-port": engine.kv_port + r for r in hosts.ranks}
    own = {"--port": None if hosts.follows else config.port, "--metrics-port": config.metrics_port}
    link = {"--follower-port": config.follower_port if hosts.leader and not hosts.follows else None}
    net.require_free(config.host, own | kv | link)
    net.require_free(follower_host(config), link)
    net.require_free(engine.kv_host, {f"{flag}, --kv-host": port for flag, port in kv.items()})


def _describe(config: WorkerConfig) -> str:
    return f"{config.engine.role} worker of {config.engine.model} on vLLM {device.vllm_version()}"


def _refuse_unused(args: argparse.Namespace, hosts: Hosts) -> None:
    add_arguments(plain := argparse.ArgumentParser(), args.command)
    unused = dict.fromkeys(_FOR_THE_LEADER, "a --headless host serves no requests") if hosts.follows else {}
    if hosts.leader is None:
        unused["follower_port"] = "this worker does not span hosts"
    if problems := [
        refusal(name, why) for name, why in unused.items() if getattr(args, name) != plain.get_default(name)
    ]:
        raise SetupError(*problems)


def run(args: argparse.Namespace) -> int:
    async def main(started: serving.Started) -> int:
        config = _config(args)
        settings = launch.resolve(config.engine) if args.engine == "vllm" else None
        hosts = settings.hosts if settings else Hosts(range(1))
        _refuse_unused(args, hosts)
        _require_ports(config, hosts)
        if hosts.leader and hosts.follows:
            follower = Follower(config, hosts.leader, _describe(config), lambda: launch.start_headless(config.engine))
            return 0 if await follower.run(started()) else 1
        starting = launch.start(settings) if settings else ScriptedEngine.start(config.engine)
        engine = await (lead(config, _describe(config), starting) if hosts.leader else starting)
        return 0 if await WorkerServer(config, engine).run(started()) else 1

    return serving.serve(args, main)
