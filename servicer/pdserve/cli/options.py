"""Flags and value types that several commands share."""

import argparse
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from pdserve import net
from pdserve.text import read
from pdserve.tls import Tls
from pdserve_engine.errors import SetupError

API_KEY_VARIABLE = "PDSERVE_API_KEY"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SetupError(f"{message} (see `{self.prog} --help`)")


def number(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not (least <= value <= most and math.isfinite(value)):
            what = "a whole number" if kind is int else "a number"
            span = f"of at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
            raise argparse.ArgumentTypeError(f"{text!r} is not {what} {span}")
        return value

    return parse


port = number(int, 1, 65535)
count = number(int, 1, 2**30)
seconds = number(float, 0)
positive_seconds = number(float, 0.001)


def address(text: str) -> str:
    try:
        net.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def add(parser: argparse.ArgumentParser, flag: str, metavar: str, text: str, **options: Any) -> None:
    default = " Default: %(default)s." if options.get("default") not in (None, []) else ""
    parser.add_argument(flag, metavar=metavar, help=text + default, **options)


def add_server(parser: argparse.ArgumentParser) -> None:
    add(parser, "--host", "ADDRESS", "The address to listen on.", default="127.0.0.1")
    add(parser, "--metrics-port", "N", "Serve /metrics, /health and /ready here, in plain HTTP.", type=port)
    add(parser, "--tls-cert", "FILE", "Serve TLS with this PEM certificate.")
    add(parser, "--tls-key", "FILE", "The certificate's key.")
    add(parser, "--tls-client-ca", "FILE", "Require client certificates signed by this authority.")
    add(parser, "--log-format", "FORMAT", "text or json.", choices=("text", "json"), default="text")
    levels = ("debug", "info", "warning", "error")
    add(parser, "--log-level", "LEVEL", "debug, info, warning or error.", choices=levels, default="info")


def server_tls(args: argparse.Namespace) -> Tls | None:
    if args.tls_client_ca and not args.tls_cert:
        raise SetupError("--tls-client-ca needs --tls-cert and --tls-key")
    return Tls(args.tls_cert, args.tls_key, args.tls_client_ca) if args.tls_cert or args.tls_key else None


def add_client_tls(parser: argparse.ArgumentParser, prefix: str, peer: str) -> None:
    flag = f"--{prefix}tls"
    parser.add_argument(flag, action="store_true", help=f"Use TLS to {peer}. Any {flag}-* flag implies it.")
    add(parser, f"{flag}-ca", "FILE", "Trust this authority instead of the system's.")
    add(parser, f"{flag}-cert", "FILE", "Present this client certificate.")
    add(parser, f"{flag}-key", "FILE", "The client certificate's key.")
    add(parser, f"{flag}-server-name", "NAME", "Expect this name in certificates, not the one dialled.")


def client_tls(args: argparse.Namespace, prefix: str = "") -> Tls | None:
    values = [getattr(args, f"{prefix}tls_{name}") for name in ("cert", "key", "ca", "server_name")]
    return Tls(*values) if any(values) or getattr(args, f"{prefix}tls") else None


def add_api_key(parser: argparse.ArgumentParser, text: str) -> None:
    add(parser, "--api-key-file", "FILE", f"{text} Without it, ${API_KEY_VARIABLE} is read.")


def api_keys(args: argparse.Namespace) -> list[str]:
    """Keys come from a file or the environment, since any user can read a command line."""
    source = args.api_key_file or f"${API_KEY_VARIABLE}"
    given = read(Path(source)) if args.api_key_file else os.environ.get(API_KEY_VARIABLE)
    if given is None:
        return []
    keys = [line for line in map(str.strip, given.splitlines()) if line and not line.startswith("#")]
    if not keys or not all(key.isascii() and key.isprintable() and " " not in key for key in keys):
        raise SetupError(f"{source} must hold API keys, one to a line, in ASCII and with no spaces")
    return keys


def add_router_client(parser: argparse.ArgumentParser) -> None:
    add(parser, "--router", "HOST:PORT", "The router's gRPC address.", type=address, default="127.0.0.1:50051")
    add_api_key(parser, "Send the first key in this file.")
    add_client_tls(parser, "", "the router")
