"""`pdserve prefill` and `pdserve decode`."""

import argparse

from pdserve import net, tracing
from pdserve.cli import options, serving
from pdserve.cli.options import add
from pdserve.worker.config import WorkerConfig
from pdserve.worker.server import WorkerServer
from pdserve_engine.config import EngineConfig
from pdserve_engine.errors import SetupError
from pdserve_engine.fetch import HostPolicy
from pdserve_engine.scripted import ScriptedEngine
from pdserve_engine.vllm import launch

_PORTS = {"prefill": (50061, 5600), "decode": (50071, 5700)}


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    port, kv_port = _PORTS[command]
    parser.add_argument("model", metavar="MODEL", help="A Hugging Face name or a folder. It comes first.")
    add(parser, "--port", "N", "The gRPC port.", type=options.port, default=port)
    add(parser, "--kv-port", "N", "NIXL's port; each data-parallel rank adds one.", type=options.port, default=kv_port)
    add(parser, "--kv-host", "ADDRESS", "This machine's address for KV transfers. Found from --host if not given.")
    add(
        parser,
        "--allow-media-host",
        "HOST",
        "Let media URLs reach this name, address or network although it is not public. Repeatable.",
        action="append",
        default=[],
    )
    add(
        parser,
        "--max-requests",
        "N",
        "Choices taken at once, running and queued.",
        type=options.count,
        default=WorkerConfig.max_requests,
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
    parser.add_argument("--any-vllm-version", action="store_true", help="Try a vLLM other than 0.32.")
    options.add_server(parser)


def _config(args: argparse.Namespace) -> WorkerConfig:
    if not args.model:
        raise SetupError(f"name the model first: pdserve {args.command} MODEL [flags]")
    HostPolicy(args.allow_media_host)
    net.require_free(args.host, {"--port": args.port, "--metrics-port": args.metrics_port, "--kv-port": args.kv_port})
    kv_host = args.kv_host or net.reachable_host(args.host)
    net.require_free(kv_host, {"--kv-port, --kv-host": args.kv_port})
    engine = EngineConfig(
        role=args.command,
        model=args.model,
        kv_host=kv_host,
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
        metrics_port=args.metrics_port,
        tls=options.server_tls(args),
        allowed_media_hosts=args.allow_media_host,
        max_requests=args.max_requests,
        grace_seconds=args.grace,
    )


def run(args: argparse.Namespace) -> int:
    config = _config(args)

    async def main(started: serving.Started) -> int:
        engine = await (launch.start if args.engine == "vllm" else ScriptedEngine.start)(config.engine)
        return 0 if await WorkerServer(config, engine).run(started()) else 1

    return serving.serve(args, main)
