"""Reads the command line and runs one command."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from importlib import metadata

from pdserve.cli import launch_line
from pdserve.cli.options import CommandParser
from pdserve_engine.errors import SetupError

# Each module has `add_arguments(parser, command)` and `run(args) -> int`, and is loaded only when it is needed.
COMMANDS = {
    "up": ("up.command", "Run a router and its workers on this machine, with the flags of all of them."),
    "prefill": ("servers.worker", "Run a prefill worker."),
    "decode": ("servers.worker", "Run a decode worker."),
    "encode": ("servers.worker", "Run an encoder, which turns media into embeddings for prefill workers."),
    "router": ("servers.router", "Run a router."),
    "chat": ("callers.chat", "Ask a running router a question, and stream the answer."),
    "batch": ("callers.batch", "Answer a file of requests in OpenAI's batch format, or go on with one that stopped."),
    "status": ("callers.status", "Show a router's workers."),
    "check": ("callers.check", "Test that each pair of workers answers as one engine does, and time its link."),
    "bench": ("callers.bench", "Measure an OpenAI endpoint or a router's gRPC under load."),
    "plan": ("callers.plan", "Predict the load that each split of some workers sustains, and plain servers too."),
}
_TAKE_ENGINE_FLAGS = ("up", "prefill", "decode", "encode")


def command_parser(command: str) -> CommandParser:
    module_name, description = COMMANDS[command]
    module = importlib.import_module(f"pdserve.cli.{module_name}")
    epilog = (
        "Other flags go to vLLM, under the names that `vllm serve` uses." if command in _TAKE_ENGINE_FLAGS else None
    )
    parser = CommandParser(prog=f"pdserve {command}", description=description, epilog=epilog, allow_abbrev=False)
    module.add_arguments(parser, command)
    parser.set_defaults(command=command, run=module.run)
    return parser


def parse(argv: Sequence[str]) -> argparse.Namespace:
    if not argv or argv[0] not in COMMANDS:
        top = CommandParser(prog="pdserve", description="Disaggregated prefill/decode serving on vLLM.")
        top.add_argument("--version", action="version", version=metadata.version("pdserve"))
        commands = top.add_subparsers(required=True, metavar="COMMAND")
        for name, (_, description) in COMMANDS.items():
            commands.add_parser(name, help=description)
        top.parse_args(argv or ["--help"])
    command, *rest = argv
    parser = command_parser(command)
    if command not in (*_TAKE_ENGINE_FLAGS, "router"):
        return parser.parse_args(rest)
    parser.allow_negations()
    model, flags = launch_line.read(rest)
    if command == "router":
        args = parser.parse_args([model] * bool(model) + flags)
        files, overridden = launch_line.files(rest), launch_line.overridden(rest)
        args.source = launch_line.Source(files, lambda: parse(argv), parser.flag_of, overridden)
        return args
    args, engine_flags = parser.parse_known_args([model, *flags])
    args.engine_flags = engine_flags
    return args


def main() -> None:
    try:
        args = parse(sys.argv[1:])
        code = args.run(args)
    except SetupError as error:
        print(f"pdserve: {error}", file=sys.stderr)
        code = 2
    except KeyboardInterrupt:
        code = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 141
    sys.exit(code)
