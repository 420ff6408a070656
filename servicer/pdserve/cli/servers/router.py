"""`pdserve router`: turns flags into a `RouterConfig`, and serves it."""

import argparse
import ssl
import sys
from pathlib import Path

import msgspec

from pdserve.cli import options
from pdserve.cli.options import add, count, port, positive_seconds, seconds
from pdserve.cli.servers import serving
from pdserve.fronts.server import RouterServer
from pdserve.router.config import LEAST_MAX_REQUESTS, RouterConfig
from pdserve.transport import net
from pdserve.transport.tls import Tls
from pdserve_engine.errors import SetupError, unsupported

_CORS_LISTS = ("allowed_origins", "allowed_methods", "allowed_headers")
# Each row has a flag, its field in RouterConfig, its type and its help.
_SETTINGS = (
    ("--http-port", "http_port", port, "The port of the HTTP front."),
    ("--grpc-port", "grpc_port", port, "The gRPC port."),
    (
        "--short-prompt-bytes",
        "short_prompt_bytes",
        options.number(int, 0),
        "Keep prompts with no media, up to this size, wholly on decode. A token id counts as 4 bytes.",
    ),
    (
        "--token-gap-ms",
        "token_gap_ms",
        options.number(float, 1),
        "Under --placement auto, the longest that a prompt may hold up running streams.",
    ),
    (
        "--max-requests",
        "max_requests",
        count,
        f"Requests taken at once. Default: what the workers and the queue hold, and at least {LEAST_MAX_REQUESTS}.",
    ),
    ("--max-queued", "max_queued", count, "Prompts that may wait for room on the workers."),
    ("--queue-timeout", "queue_timeout_seconds", positive_seconds, "How long a new request may wait for room."),
    (
        "--body-budget",
        "body_budget_mib",
        count,
        "MiB of requests over 64 KiB held at once, and as much again of their media files. Allow seven times as much.",
    ),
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
    (
        "--sse-keep-alive-interval",
        "keep_alive_seconds",
        seconds,
        "Send a comment on a stream that has been idle for this long. 0: never.",
    ),
    ("--grace", "grace_seconds", seconds, "How long open requests get after SIGTERM."),
)


def _strings(text: str) -> list[str]:
    try:
        return msgspec.json.decode(text, type=list[str])
    except (msgspec.DecodeError, UnicodeError):
        raise argparse.ArgumentTypeError(f"""{text!r} is not a JSON list of strings, such as '["*"]'""") from None


def _add_http(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--strict-fields", action="store_true", help="Refuse a request with a field that vLLM does not know."
    )
    for field in _CORS_LISTS:
        what, default = field.removeprefix("allowed_"), msgspec.json.encode(getattr(RouterConfig, field)).decode()
        text = f"The {what} that CORS allows, as a JSON list."
        add(parser, f"--allowed-{what}", "JSON", text, type=_strings, default=default)
    parser.add_argument("--allow-credentials", action="store_true", help="Let CORS requests carry credentials.")


def _routes(text: str) -> list[str]:
    routes = [route.strip() for route in text.split(",") if route.strip()]
    if not all(route.startswith("/") for route in routes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of paths, such as /v1/models,/version")
    return routes


def _add_access_log(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--disable-access-log", action="store_true", help="Log no line for each request.")
    text = "The same as --disable-access-log."
    parser.add_argument("--disable-uvicorn-access-log", action="store_true", help=text)
    text = "Leave these paths or gRPC methods, with commas between them, out of the access log. Probes always are."
    add(parser, "--disable-access-log-for-endpoints", "PATHS", text, type=_routes, default=[])


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    for role in ("prefill", "decode"):
        text = f"{role.title()} workers, or DNS names for many. Repeatable."
        options.add_list(parser, f"--{role}", "HOST:PORT", text, type=options.address)
    for flag, field, kind, text in _SETTINGS:
        metavar = "SECONDS" if field.endswith("_seconds") else "N"
        add(parser, flag, metavar, text, dest=field, type=kind, default=getattr(RouterConfig, field))
    text = "split: prefill, then decode. auto: or both legs on one worker, where that is predicted to be faster."
    add(parser, "--placement", "MODE", text, choices=("split", "auto"), default=RouterConfig.placement)
    parser.add_argument(
        "--decode-fallback", action="store_true", help="With no prefill worker, let decode do both legs."
    )
    parser.add_argument(
        "--sidecar",
        action="store_true",
        help="Use prefill only for requests that name a worker in one of llm-d's headers.",
    )
    _add_http(parser)
    options.add_server(parser)
    options.add_api_key(
        parser, "Require one of the API keys in this file, which has KEY or KEY name=NAME on each line."
    )
    text = "Let all API keys share the prefix cache and the media memory. Each can then tell what others have sent."
    parser.add_argument("--share-caches", action="store_true", help=text)
    text = "Serve POST /reset_prefix_cache to callers that have one of the keys in this file."
    add(parser, "--admin-key-file", "FILE", text, type=Path)
    _add_access_log(parser)
    options.add_client_tls(parser, "worker-", "workers")
    _add_vllm_names(parser)


def _add_vllm_names(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--port", metavar="N", dest="http_port", type=port, default=argparse.SUPPRESS, help="The same as --http-port."
    )
    text = "Require one of these keys. Any user can read a command line, so prefer --api-key-file."
    options.add_list(parser, "--api-key", "KEY", text)
    add(parser, "--ssl-certfile", "FILE", "As --tls-cert. Without --ssl-keyfile, it holds the key too.")
    add(parser, "--ssl-keyfile", "FILE", "As --tls-key.")
    add(parser, "--ssl-ca-certs", "FILE", "With --ssl-cert-reqs 2, as --tls-client-ca.")
    add(parser, "--ssl-cert-reqs", "N", "2 requires client certificates, and 0 does not.", type=int, default=0)
    text = "Has no effect: certificates are always read again when their files change."
    parser.add_argument("--enable-ssl-refresh", action="store_true", help=text)


def _tls(args: argparse.Namespace) -> Tls | None:
    if not (args.ssl_certfile or args.ssl_keyfile or args.ssl_ca_certs or args.ssl_cert_reqs):
        return options.server_tls(args)
    if args.tls_cert or args.tls_key or args.tls_client_ca:
        raise SetupError("give the --ssl-* flags or the --tls-* flags, not both")
    if not args.ssl_certfile:
        raise SetupError("the other --ssl-* flags need --ssl-certfile")
    if args.ssl_cert_reqs not in (ssl.CERT_NONE, ssl.CERT_REQUIRED):
        raise unsupported("ssl_cert_reqs", "client certificates are required, with 2, or not asked for, with 0")
    if args.ssl_cert_reqs and not args.ssl_ca_certs:
        raise SetupError("--ssl-cert-reqs 2 needs --ssl-ca-certs")
    if args.ssl_ca_certs and not args.ssl_cert_reqs:
        print("warning: as in vLLM, --ssl-ca-certs checks no caller without --ssl-cert-reqs 2", file=sys.stderr)
    return Tls(
        args.ssl_certfile, args.ssl_keyfile or args.ssl_certfile, args.ssl_ca_certs if args.ssl_cert_reqs else None
    )


def credentials(args: argparse.Namespace) -> tuple[Tls | None, list[str]]:
    """Reads and checks the TLS settings and the API keys that the router will use with its callers."""
    return _tls(args), options.api_keys(args, args.api_key)


def check_placement(args: argparse.Namespace) -> None:
    if args.sidecar and args.short_prompt_bytes:
        raise SetupError("with --sidecar the header decides where a prompt runs: drop --short-prompt-bytes")
    if args.sidecar and args.placement == "auto":
        raise SetupError("with --sidecar the header decides where a prompt runs: drop --placement auto")
    if args.placement != "auto" and args.token_gap_ms != RouterConfig.token_gap_ms:
        raise SetupError("--token-gap-ms needs --placement auto")


def _config(args: argparse.Namespace) -> RouterConfig:
    if not args.decode or not (args.prefill or args.sidecar or args.decode_fallback):
        raise SetupError("name the workers: pdserve router --prefill HOST:PORT --decode HOST:PORT")
    check_placement(args)
    ports = {"--http-port": args.http_port, "--grpc-port": args.grpc_port, "--metrics-port": args.metrics_port}
    net.require_free(args.host, ports)
    keys = options.fixed_keys(args, args.api_key)
    return RouterConfig(
        prefill=args.prefill,
        decode=args.decode,
        host=args.host,
        metrics_port=args.metrics_port,
        tls=_tls(args),
        worker_tls=options.client_tls(args, "worker_"),
        api_keys=list(keys),
        key_names=keys,
        api_key_file=None if args.api_key_file is None else Path(args.api_key_file),
        share_caches=args.share_caches,
        admin_key_file=args.admin_key_file,
        access_log=not (args.disable_access_log or args.disable_uvicorn_access_log),
        unlogged_routes=frozenset(args.disable_access_log_for_endpoints),
        sidecar=args.sidecar,
        placement=args.placement,
        decode_fallback=args.decode_fallback,
        strict_fields=args.strict_fields,
        allow_credentials=args.allow_credentials,
        **{field: getattr(args, field) for field in _CORS_LISTS},
        **{field: getattr(args, field) for _, field, _, _ in _SETTINGS},
    )


def run(args: argparse.Namespace) -> int:
    async def main() -> int:
        await RouterServer(_config(args)).run(serving.drain_on_signal())
        return 0

    return serving.serve(args, main)
