"""What the commands that call a router share."""

import argparse
import contextlib
import re
from collections.abc import Iterator

from pdserve.cli import options
from pdserve.client import Client
from pdserve_engine.errors import Kind, ServeError, SetupError


def printable(text: str) -> str:
    """Text from a model or a server must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text.replace("\r", ""))


@contextlib.contextmanager
def client(args: argparse.Namespace) -> Iterator[Client]:
    key = next(iter(options.api_keys(args)), None)
    try:
        with Client(args.router, api_key=key, tls=options.client_tls(args)) as connected:
            yield connected
    except ServeError as error:
        if error.kind is Kind.UNAVAILABLE and "failed to connect" in error.message:
            hint = "start one with `pdserve up`, or check --router and the TLS flags"
            raise SetupError(f"cannot reach a router at {args.router}: {hint}") from None
        raise SetupError(printable(" ".join(error.message.split()))) from None
