"""`pdserve router`: turns flags into a `RouterConfig`, and serves it."""

import argparse
import dataclasses
import ssl
import sys
from pathlib import Path

import msgspec

from pdserve.cli import options
from pdserve.cli.options import CommandParser, count, port, positive_seconds, seconds
from pdserve.cli.servers import serving
from pdserve.cli.servers.reloading import Reloader
from pdserve.fronts.server import RouterServer
from pdserve.router.config import LEAST_MAX_REQUESTS, WORKER_WAIT_SECONDS, RouterConfig
from pdserve.transport import net
from pdserve.transport.tls import Tls
from pdserve_engine.errors import SetupError, unsupported
from pdserve_engine.process.tasks import Background

_CORS_LISTS = ("allowed_origins", "allowed_methods", "allowed_headers")


def _strings(text: str) -> list[str]:
    try:
        return msgspec.json.decode(text, type=list[str])
    except (msgspec.DecodeError, UnicodeError):
        raise argparse.ArgumentTypeError(f"""{text!r} is not a JSON list of strings, such as '["*"]'""") from None


def _add_numbers(parser: CommandParser) -> None:
    def setting(flag: str, text: str, kind: options.Kind, field: str) -> None:
        metavar = "SECONDS" if field.endswith("_seconds") else "N"
        parser.add(flag, metavar, text, kind, getattr(RouterConfig, field), dest=field)

    setting("--http-port", "The port of the HTTP front.", port, "http_port")
    setting("--grpc-port", "The gRPC port.", port, "grpc_port")
    text = "Keep prompts with no media, up to this size, wholly on decode. A token id counts as 4 bytes."
    setting("--short-prompt-bytes", text, options.number(int, 0), "short_prompt_bytes")
    text = "A smaller item stays on prefill, where it is quicker than on an encoder. A sample of sound counts as one."
    setting("--encode-from-pixels", text, options.number(int, 0), "encode_from_pixels")
    text = "Under --placement auto, the longest gap that a stream should have between tokens."
    setting("--token-gap-ms", text, options.number(float, 1), "token_gap_ms")
    text = f"Requests taken at once. Default: what the workers and the queue hold, and at least {LEAST_MAX_REQUESTS}."
    setting("--max-requests", text, count, "max_requests")
    setting("--max-queued", "Prompts that may wait for room on the workers.", count, "max_queued")
    setting("--queue-timeout", "How long a new request may wait for room.", positive_seconds, "queue_timeout_seconds")
    text = "MiB of requests over 64 KiB held at once, and the same of their media files. Allow eight times as much."
    setting("--body-budget", text, count, "body_budget_mib")
    setting("--max-attempts", "Attempts without progress before a request fails.", count, "max_attempts")
    text = "How long a request waits when a role has no worker. Default: --queue-timeout if its model was being served"
    setting("--worker-wait", f"{text}, and otherwise {WORKER_WAIT_SECONDS}.", seconds, "worker_wait_seconds")
    text = "A worker that is silent for longer is lost."
    setting("--worker-timeout", text, options.number(float, 1), "worker_timeout_seconds")
    text = "A caller that reads nothing for longer is dropped."
    setting("--caller-timeout", text, positive_seconds, "caller_timeout_seconds")
    setting("--dns-interval", "How often workers' names are resolved again.", positive_seconds, "dns_seconds")
    text = "Send a comment on a stream that has been idle for this long. 0: never."
    setting("--sse-keep-alive-interval", text, seconds, "keep_alive_seconds")
    setting("--grace", "How long open requests get after SIGTERM.", seconds, "grace_seconds")


def _add_http(parser: CommandParser) -> None:
    parser.add_switch("--strict-fields", "Refuse a request with a field that vLLM does not know.")
    for field in _CORS_LISTS:
        what, default = field.removeprefix("allowed_"), msgspec.json.encode(getattr(RouterConfig, field)).decode()
        text = f"The {what} that CORS allows, as a JSON list."
        parser.add(f"--allowed-{what}", "JSON", text, _strings, default)
    parser.add_switch("--allow-credentials", "Let CORS requests carry credentials.")


def _routes(text: str) -> list[str]:
    routes = [route.strip() for route in text.split(",") if route.strip()]
    if not all(route.startswith("/") for route in routes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of paths, such as /v1/models,/version")
    return routes


def _add_access_log(parser: CommandParser) -> None:
    parser.add_switch("--disable-access-log", "Log no line for each request.")
    parser.add_switch("--disable-uvicorn-access-log", "The same as --disable-access-log.")
    text = "Leave these paths or gRPC methods, with commas between them, out of the access log. Probes always are."
    parser.add("--disable-access-log-for-endpoints", "PATHS", text, _routes, [])


def add_arguments(parser: CommandParser, command: str) -> None:
    for role in ("prefill", "decode"):
        text = f"{role.title()} workers, or DNS names for many. Repeatable."
        parser.add_list(f"--{role}", "HOST:PORT", text, options.address)
    parser.add_list("--encode", "HOST:PORT", "Encoders, which are optional. Repeatable.", options.address)
    parser.add_list("--worker", "HOST:PORT", "Workers of whichever role they have. Repeatable.", options.address)
    text = "The model or adapter of requests that name none. Default: the model that came first."
    parser.add("--default-model", "NAME", text, default="")
    _add_numbers(parser)
    text = "split: prefill, then decode. auto: or both legs on one worker, where that is predicted to be faster."
    parser.add("--placement", "MODE", text, choices=("split", "auto"), default=RouterConfig.placement)
    parser.add_switch("--decode-fallback", "With no prefill worker, let decode do both legs.")
    parser.add_switch("--sidecar", "Use prefill only for requests that name a worker in one of llm-d's headers.")
    _add_http(parser)
    options.add_server(parser)
    text = "Require one of the API keys in this file, which has a key on each line, and after it any name and limits."
    options.add_api_key(parser, text)
    text = "Let all API keys share the prefix cache and the media memory. Each can then tell what others have sent."
    parser.add_switch("--share-caches", text)
    text = "Serve the routes that empty caches and load adapters to callers that have one of the keys in this file."
    parser.add("--admin-key-file", "FILE", text, Path)
    _add_access_log(parser)
    options.add_client_tls(parser, "worker-", "workers")
    _add_vllm_names(parser)


def _add_vllm_names(parser: CommandParser) -> None:
    parser.add("--port", "N", "The same as --http-port.", port, argparse.SUPPRESS, dest="http_port")
    text = "Require one of these keys. Any user can read a command line, so prefer --api-key-file."
    parser.add_list("--api-key", "KEY", text)
    parser.add("--ssl-certfile", "FILE", "As --tls-cert. Without --ssl-keyfile, it holds the key too.")
    parser.add("--ssl-keyfile", "FILE", "As --tls-key.")
    parser.add("--ssl-ca-certs", "FILE", "With --ssl-cert-reqs 2, as --tls-client-ca.")
    parser.add("--ssl-cert-reqs", "N", "2 requires client certificates, and 0 does not.", int, 0)
    text = "Has no effect: certificates are always read again when their files change."
    parser.add_switch("--enable-ssl-refresh", text)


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


def _check(args: argparse.Namespace) -> None:
    if not (args.worker or (args.decode and (args.prefill or args.sidecar or args.decode_fallback))):
        raise SetupError("name the workers: pdserve router --prefill HOST:PORT --decode HOST:PORT")
    check_placement(args)


def _config(args: argparse.Namespace) -> RouterConfig:
    _check(args)
    ports = {"--http-port": args.http_port, "--grpc-port": args.grpc_port, "--metrics-port": args.metrics_port}
    net.require_free(args.host, ports)
    keys = options.fixed_keys(args, args.api_key)
    # Most flags are parsed straight into the field of their name.
    fields = {field.name: vars(args)[field.name] for field in dataclasses.fields(RouterConfig) if field.name in args}
    return dataclasses.replace(
        RouterConfig(**fields),
        tls=_tls(args),
        worker_tls=options.client_tls(args, "worker_"),
        api_keys=list(keys),
        key_terms=keys,
        api_key_file=None if args.api_key_file is None else Path(args.api_key_file),
        access_log=not (args.disable_access_log or args.disable_uvicorn_access_log),
        unlogged_routes=frozenset(args.disable_access_log_for_endpoints),
    )


def run(args: argparse.Namespace) -> int:
    async def main() -> int:
        server = RouterServer(_config(args))
        async with Background() as tasks:
            tasks.spawn(Reloader(server.router, args, _check).run())
            await server.run(serving.drain_on_signal())
        return 0

    return serving.serve(args, main)
