"""What the commands that call a router share."""

import argparse
import contextlib
from collections.abc import Iterator

from pdserve.cli import options
from pdserve.client import Client
from pdserve.contract.errors import Unreachable
from pdserve.runtime.text import line
from pdserve_engine.errors import ServeError, SetupError


@contextlib.contextmanager
def client(args: argparse.Namespace) -> Iterator[Client]:
    try:
        with Client(args.router, api_key=options.caller_key(args), tls=options.client_tls(args)) as connected:
            yield connected
    except Unreachable:
        hint = "start one with `pdserve up`, or check --router and the TLS flags"
        raise SetupError(f"cannot reach a router at {args.router}: {hint}") from None
    except ServeError as error:
        raise SetupError(line(error.message)) from None
