"""`pdserve batch`: reads the flags, runs `tools/batch`, and says how it has ended."""

import argparse
import os
import sys
from pathlib import Path
from urllib.parse import urlsplit

import uvloop

from pdserve.cli import options
from pdserve.client.many import CONCURRENCY
from pdserve.client.retries import RETRIES_FOR_MANY
from pdserve.contract.errors import Unreachable
from pdserve.tools.batch import run as batch
from pdserve.tools.batch.sender import Target, cause
from pdserve_engine.errors import SetupError

_GO_ON = "The results so far are kept, and the same command goes on from there."


def _file(text: str) -> Path:
    if text.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError("give a file on this machine, not a URL")
    if text == "-" or (os.path.exists(text or ".") and not os.path.isfile(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a plain file, which a batch needs to go on after a stop")
    return Path(text)


def _router_url(text: str) -> str:
    parts = urlsplit(options.url(text))
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise argparse.ArgumentTypeError("give a URL with no password and no query")
    return text.rstrip("/").removesuffix("/v1")


def add_arguments(parser: options.CommandParser, command: str) -> None:
    for name, text in {"input": "The requests, one to a line.", "output": "The results, in the input's order."}.items():
        parser.add_argument(f"-{name[0]}", f"--{name}-file", metavar="FILE", help=text, type=_file, required=True)
    parser.add("--url", "URL", "The router's HTTP front, with or without /v1.", _router_url, "http://127.0.0.1:8000")
    parser.add("--concurrency", "N", "The most requests that are open at once.", options.count, CONCURRENCY)
    text = "How often a request is sent again after a failure that may pass."
    parser.add("--max-retries", "N", text, options.number(int, 0), RETRIES_FOR_MANY)
    parser.add("--timeout", "SECONDS", "A request fails if one attempt takes longer.", options.positive_seconds, 3600)
    parser.add_switch("--retry-failed", "Also send the requests that have failed in an earlier run.")
    options.add_caller_credentials(parser)


def _config(args: argparse.Namespace) -> batch.BatchConfig:
    if os.path.realpath(args.input_file) in {os.path.realpath(f"{args.output_file}{end}") for end in ("", ".partial")}:
        raise SetupError(f"the results would overwrite {args.input_file}: choose another --output-file")
    target = Target(args.url, options.caller_key(args), options.url_tls(args), args.max_retries, args.timeout)
    return batch.BatchConfig(args.input_file, args.output_file, target, args.concurrency, args.retry_failed)


def run(args: argparse.Namespace) -> int:
    try:
        failures = uvloop.run(batch.run(_config(args)))
    except Unreachable as error:
        raise SetupError(f"the router at {args.url} has not come back ({error.message}). {_GO_ON}") from None
    except KeyboardInterrupt:
        print(_GO_ON, file=sys.stderr)
        raise
    for result in failures:
        print(f"{result.custom_id[:200]!r} failed: {cause(result.error)}", file=sys.stderr)
    advice = " With --retry-failed, the same command sends the failed requests again." * bool(failures)
    print(f"Wrote {args.output_file}.{advice}", file=sys.stderr)
    return int(bool(failures))
