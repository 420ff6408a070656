"""Flags and value types that several commands share."""

import argparse
import math
import os
from collections.abc import Callable, Sequence, Set
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit

from pdserve.router import keys
from pdserve.runtime.text import read
from pdserve.transport import net
from pdserve.transport.tls import Tls
from pdserve_engine.errors import SetupError

API_KEY_VARIABLE = "PDSERVE_API_KEY"
VLLM_API_KEY_VARIABLE = "VLLM_API_KEY"

Kind = Callable[[str], Any]
"""Parses a flag's value."""


class CommandParser(argparse.ArgumentParser):
    """Raises `SetupError` where argparse would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise SetupError(f"{message} (see `{self.prog} --help`)")

    def parse_args(self, args: Sequence[str] | None = None) -> argparse.Namespace:  # type: ignore[override]
        """Refuses unknown flags by name alone, since the value of a misspelt `--api-key` is a key."""
        parsed, unknown = self.parse_known_args(args)
        if unknown:
            flags = [word.partition("=")[0] for word in unknown if word.startswith("-")]
            self.error(f"unrecognized arguments: {' '.join(dict.fromkeys(flags or unknown))}")
        return parsed

    @property
    def flags(self) -> Set[str]:
        return self._option_string_actions.keys()

    def flag_of(self, name: str) -> str:
        return next(action.option_strings[0] for action in self._actions if action.dest == name)

    def add(self, flag: str, metavar: str, text: str, kind: Kind = str, default: Any = None, **more: Any) -> None:
        """Adds a flag that takes a value. Its help names the default."""
        text += "" if default in (None, "", [], argparse.SUPPRESS) else " Default: %(default)s."
        self.add_argument(flag, metavar=metavar, help=text, type=kind, default=default, **more)

    def add_list(self, flag: str, metavar: str, text: str, kind: Kind = str) -> None:
        """Adds a flag that takes several values and may be repeated."""
        self.add(flag, metavar, text, kind, [], nargs="+", action="extend")

    def add_switch(self, flag: str, text: str) -> None:
        self.add_argument(flag, action="store_true", help=text)

    def allow_negations(self) -> None:
        """Gives each switch the `--no-` form that vLLM's have, which is how a file's `false` arrives."""
        for action in [action for action in self._actions if action.const is True]:
            if (flag := f"--no-{action.option_strings[0][2:]}") not in self.flags:
                self.add_argument(flag, dest=action.dest, action="store_false", help=argparse.SUPPRESS)


def number(kind: type, least: float, most: float = math.inf) -> Kind:
    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not (least <= value <= most and math.isfinite(value)):
            what = "a whole number" if kind is int else "a number"
            span = f"of at least {least:g}" if most == math.inf else f"from {least:g} to {most:.16g}"
            raise argparse.ArgumentTypeError(f"{text!r} is not {what} {span}")
        return value

    return parse


port = number(int, 1, 65535)
count = number(int, 1, 2**30)
seconds = number(float, 0)
positive_seconds = number(float, 0.001)


def several(kind: Kind) -> Kind:
    return lambda text: [kind(item) for item in text.split(",")]


def address(text: str) -> str:
    try:
        net.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def url(text: str) -> str:
    try:
        parts = urlsplit(text)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and parts.hostname.encode("idna"):
            return text
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("give a URL that starts with http:// or https://")


def _guard_file(text: str) -> str:
    """Refuses an empty file name, as an unset shell variable gives. Ignoring the flag would let every caller in."""
    if not text:
        raise argparse.ArgumentTypeError("give a file, or leave the flag out to let every caller in")
    return text


def add_config(parser: CommandParser) -> None:
    """Lists `--config` in the help. `launch_line` reads the file and removes the flag before any parser runs."""
    parser.add("--config", "FILE", "Read flags from this YAML file, as `vllm serve` does. The command line beats it.")


def add_server(parser: CommandParser) -> None:
    add_config(parser)
    parser.add("--host", "ADDRESS", "The address to listen on.", default="127.0.0.1")
    parser.add("--metrics-port", "N", "Serve /metrics, /health and /ready here, in plain HTTP.", port)
    parser.add("--tls-cert", "FILE", "Serve TLS with this PEM certificate.")
    parser.add("--tls-key", "FILE", "The certificate's key.")
    parser.add("--tls-client-ca", "FILE", "Require client certificates signed by this authority.", _guard_file)
    parser.add("--log-format", "FORMAT", "text or json.", choices=("text", "json"), default="text")
    levels = ("debug", "info", "warning", "error")
    parser.add("--log-level", "LEVEL", "debug, info, warning or error.", str.lower, "info", choices=levels)


def server_tls(args: argparse.Namespace) -> Tls | None:
    if args.tls_client_ca and not args.tls_cert:
        raise SetupError("--tls-client-ca needs --tls-cert and --tls-key")
    return Tls(args.tls_cert, args.tls_key, args.tls_client_ca) if args.tls_cert or args.tls_key else None


def add_client_tls(parser: CommandParser, prefix: str, peer: str) -> None:
    flag = f"--{prefix}tls"
    parser.add_switch(flag, f"Use TLS to {peer}. Any {flag}-* flag implies it.")
    parser.add(f"{flag}-ca", "FILE", "Trust this authority instead of the system's.")
    parser.add(f"{flag}-cert", "FILE", "Present this client certificate.")
    parser.add(f"{flag}-key", "FILE", "The client certificate's key.")
    parser.add(f"{flag}-server-name", "NAME", "Expect this name in certificates, not the one dialled.")


def client_tls(args: argparse.Namespace, prefix: str = "") -> Tls | None:
    values = [getattr(args, f"{prefix}tls_{name}") for name in ("cert", "key", "ca", "server_name")]
    return Tls(*values) if any(values) or getattr(args, f"{prefix}tls") else None


def add_api_key(parser: CommandParser, text: str) -> None:
    text = f"{text} Without it, ${API_KEY_VARIABLE} or else ${VLLM_API_KEY_VARIABLE} is read."
    parser.add("--api-key-file", "FILE", text)


def api_keys(args: argparse.Namespace, given: Sequence[str] = ()) -> list[str]:
    """The API keys from the command line and the key file, or from the environment if neither is given."""
    file = args.api_key_file
    return [*fixed_keys(args, given), *(() if file is None else keys.parse(read(Path(file)), file))]


def fixed_keys(args: argparse.Namespace, given: Sequence[str]) -> dict[str, keys.Terms]:
    """Maps each API key from the command line or the environment to its name and limits."""
    if not all(key.strip() and key.isascii() and key.isprintable() for key in given):
        raise SetupError("--api-key has to be text in ASCII, and not empty")
    if given or args.api_key_file is not None:
        return {key.strip(): keys.Terms() for key in given}
    if API_KEY_VARIABLE in os.environ:
        return keys.parse(os.environ[API_KEY_VARIABLE], f"${API_KEY_VARIABLE}")
    # As in vLLM, $VLLM_API_KEY holds one key, and counts as unset if it is empty.
    key = os.environ.get(VLLM_API_KEY_VARIABLE, "")
    if key and not (key.strip() and key.isascii() and key.strip().isprintable()):
        raise SetupError(f"${VLLM_API_KEY_VARIABLE} must hold one API key, in ASCII")
    return {key.strip(): keys.Terms()} if key else {}


def add_caller_credentials(parser: CommandParser, peer: str = "the router") -> None:
    add_api_key(parser, "Send the first key in this file.")
    add_client_tls(parser, "", peer)


def caller_key(args: argparse.Namespace) -> str | None:
    return next(iter(api_keys(args)), None)


def url_tls(args: argparse.Namespace) -> Tls | None:
    """The TLS settings for `--url`. They are refused with a URL that would not use them."""
    if (tls := client_tls(args)) and not args.url.startswith("https:"):
        raise SetupError("the TLS flags need a --url that starts with https://")
    return tls


def add_router_client(parser: CommandParser) -> None:
    parser.add("--router", "HOST:PORT", "The router's gRPC address.", address, "127.0.0.1:50051")
    add_caller_credentials(parser)
