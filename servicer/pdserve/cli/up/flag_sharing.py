"""Hands each of `pdserve up`'s flags to the process that it is for."""

import argparse
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass

from pdserve.cli import launch_line, main, options
from pdserve.cli.launch_line import Setting
from pdserve.cli.servers import router
from pdserve_engine.errors import refusal

_BY_HAND = "start `pdserve router`, `pdserve prefill` and `pdserve decode` yourself"
REFUSED = {
    **dict.fromkeys(
        ("--prefill", "--decode", "--encode", "--worker", "--sidecar"), f"`up` starts its own workers; {_BY_HAND}"
    ),
    **dict.fromkeys(("--kv-port", "--kv-host", "--follower-port"), f"`up` picks the workers' addresses; {_BY_HAND}"),
    "--data-parallel-supervisor-port": "the router answers /health and /ready for all that `up` runs",
    **{
        f"--{peer}-tls{end}": f"`up` keeps its workers on loopback; {_BY_HAND}"
        for peer in ("worker", "encoder")
        for end in ("", "-ca", "-cert", "-key", "-server-name")
    },
}
# These flags go to every process. Others that both kinds define, such as --host and --tls-cert, go to the router alone.
_FOR_ALL = ("--max-requests", "--grace", "--log-format", "--log-level")
_SECRET = ("--api-key", "--hf-token")


@dataclass(frozen=True)
class Shares:
    router: Sequence[Setting]
    workers: Sequence[Setting]
    refusals: Sequence[str]


def _parser(command: str) -> options.CommandParser:
    parser = main.command_parser(command)
    parser.allow_negations()
    return parser


def share_out(flags: Sequence[str]) -> Shares:
    routers, given = _parser("router").flags, launch_line.settings(flags)
    taken = [each for each in given if each.flag not in REFUSED]
    return Shares(
        [each for each in taken if each.flag in routers],
        [each for each in taken if each.flag not in routers or each.flag in _FOR_ALL],
        [refusal(each.flag, REFUSED[each.flag]) for each in given if each.flag in REFUSED],
    )


def router_arguments(shares: Shares) -> argparse.Namespace:
    args = _parser("router").parse_args(launch_line.words(shares.router))
    router.credentials(args)
    router.check_placement(args)
    return args


def worker_arguments(shares: Shares) -> tuple[argparse.Namespace, list[str]]:
    """Returns the workers' parsed flags, and the words that they pass on to the engine."""
    return _parser("decode").parse_known_args(["", *launch_line.words(shares.workers)])


def for_role(shares: Shares, role: str) -> Sequence[Setting]:
    """The settings for one role. An encoder gets only the flags that it has, and keeps its own limit on requests."""
    others = {*_parser("decode").flags} - {*_parser("encode").flags} | {"--max-requests"} if role == "encode" else ()
    return [each for each in shares.workers if each.flag not in others]


def command_line(settings: Sequence[Setting]) -> list[str]:
    """Writes a child's flags. Any user can read those, so secrets go in a `--config` file in this process's memory."""
    hidden = [each for each in settings if each.flag in _SECRET and each.values]
    line = launch_line.words(each for each in settings if each not in hidden)
    if not hidden:
        return line
    secrets: dict[str, list[str]] = {}
    for each in hidden:
        secrets.setdefault(each.flag, []).extend(each.values)
    if tokens := secrets.get("--hf-token"):
        del tokens[:-1]
    os.write(file := os.memfd_create("secrets"), json.dumps(secrets).encode())
    return [*line, f"--config=/proc/{os.getpid()}/fd/{file}"]
