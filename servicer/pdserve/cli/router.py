"""`pdserve router`."""

import argparse

from pdserve import net
from pdserve.cli import options, serving
from pdserve.cli.options import add, count, port, positive_seconds, seconds
from pdserve.router.config import RouterConfig
from pdserve.router.server import RouterServer
from pdserve_engine.errors import SetupError

# The flag, its field in RouterConfig, its type and its help.
_SETTINGS = (
    ("--http-port", "http_port", port, "The port of the OpenAI front."),
    ("--grpc-port", "grpc_port", port, "The gRPC port."),
    (
        "--short-prompt-bytes",
        "short_prompt_bytes",
        options.number(int, 0),
        "Keep prompts with no media, up to this size, wholly on decode. A token id counts as 4 bytes.",
    ),
    ("--max-requests", "max_requests", count, "Requests taken at once."),
    ("--max-attempts", "max_attempts", count, "Attempts without progress before a request fails."),
    ("--worker-wait", "worker_wait_seconds", seconds, "How long a request waits when a role has no worker."),
    (
        "--worker-timeout",
        "worker_timeout_seconds",
        options.number(float, 1),
        "A worker that is silent for longer is lost.",
    ),
    (
        "--caller-timeout",
        "caller_timeout_seconds",
        positive_seconds,
        "A caller that reads nothing for longer is dropped.",
    ),
    ("--dns-interval", "dns_seconds", positive_seconds, "How often workers' names are resolved again."),
    ("--grace", "grace_seconds", seconds, "How long open requests get after SIGTERM."),
)


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    for role in ("prefill", "decode"):
        text = f"A {role} worker, or a DNS name for many. Repeatable."
        add(parser, f"--{role}", "HOST:PORT", text, type=options.address, action="append", default=[])
    for flag, field, kind, text in _SETTINGS:
        metavar = "SECONDS" if field.endswith("_seconds") else "N"
        add(parser, flag, metavar, text, dest=field, type=kind, default=getattr(RouterConfig, field))
    parser.add_argument(
        "--decode-fallback", action="store_true", help="With no prefill worker, let decode do both legs."
    )
    parser.add_argument(
        "--sidecar",
        action="store_true",
        help="Use prefill only for requests that name a worker in the x-prefiller-host-port header.",
    )
    options.add_server(parser)
    options.add_api_key(parser, "Require one of the API keys in this file, which has one to a line.")
    options.add_client_tls(parser, "worker-", "workers")


def run(args: argparse.Namespace) -> int:
    if not args.decode or not (args.prefill or args.sidecar or args.decode_fallback):
        raise SetupError("name the workers: pdserve router --prefill HOST:PORT --decode HOST:PORT")
    if args.sidecar and args.short_prompt_bytes:
        raise SetupError("with --sidecar the header decides where a prompt runs: drop --short-prompt-bytes")
    ports = {"--http-port": args.http_port, "--grpc-port": args.grpc_port, "--metrics-port": args.metrics_port}
    net.require_free(args.host, ports)
    config = RouterConfig(
        prefill=args.prefill,
        decode=args.decode,
        host=args.host,
        metrics_port=args.metrics_port,
        tls=options.server_tls(args),
        worker_tls=options.client_tls(args, "worker_"),
        api_keys=options.api_keys(args),
        sidecar=args.sidecar,
        decode_fallback=args.decode_fallback,
        **{field: getattr(args, field) for _, field, _, _ in _SETTINGS},
    )

    async def main(started: serving.Started) -> int:
        await RouterServer(config).run(started())
        return 0

    return serving.serve(args, main)
