"""`pdserve status`: shows a router's workers, once or at an interval."""

import argparse
import sys
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from google.protobuf.json_format import MessageToJson
from rich.console import Console
from rich.table import Column, Table

from pdserve.cli import options
from pdserve.cli.callers import connect
from pdserve.runtime.text import line
from pdserve_engine.errors import SetupError
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import router_pb2
from pdserve_proto.v1 import worker_pb2 as wb

_WATCH_SECONDS = 2
# A program that reads the table needs each worker on one line.
_PIPED_WIDTH = 1000


def add_arguments(parser: options.CommandParser, command: str) -> None:
    parser.add_switch("--json", "Print RouterService's reply as JSON.")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--watch",
        metavar="SECONDS",
        nargs="?",
        const=_WATCH_SECONDS,
        type=options.number(float, 0.1, 86400),
        help=f"Show it again at this interval, or every {_WATCH_SECONDS} s, until Ctrl-C. With --json, one line each.",
    )
    mode.add_argument("--check", action="store_true", help="Exit with status 1 if the router can serve nothing.")
    parser.add("--model", "NAME", "With --check: exit with status 1 unless this model or adapter can be served.")
    options.add_router_client(parser)


def _health(member: router_pb2.Member) -> str:
    if not member.HasField("info"):
        return "down"
    if member.out:
        return "out"
    if member.leaving or member.status.state == wb.WORKER_STATE_DRAINING:
        return "draining"
    return "left-out" if member.left_out else "serving"


def _row(member: router_pb2.Member) -> list[str]:
    role = pb.Role.Name(member.role).removeprefix("ROLE_").lower() if member.role else "-"
    status, info = member.status, member.info
    if not member.HasField("status"):
        about = [*"-" * 5, next(iter(info.model_names), "-"), info.version or "-"] * member.HasField("info")
        return [role, member.address, _health(member), *about]
    return [
        role,
        member.address,
        _health(member),
        f"{status.requests}/{info.max_requests}",
        str(status.running),
        str(status.waiting),
        f"{status.kv_blocks_used / info.kv_blocks:.0%}" if info.kv_blocks else "-",
        f"{status.cached_tokens / status.prompt_tokens:.0%}" if status.prompt_tokens else "-",
        next(iter(info.model_names), "-"),
        info.version or "-",
    ]


def _tier(tier: wb.Tier, prompt_tokens: int) -> str:
    used, size = (f"{count / (1 << 30):.3g}" for count in (tier.used_bytes, tier.size_bytes))
    hits = f"{tier.hit_tokens:,} tokens" + f" ({tier.hit_tokens / max(1, prompt_tokens):.0%})" * bool(prompt_tokens)
    return f"{used} of {size} GiB {'in RAM' if tier.name == 'ram' else 'on disk'}, with hits of {hits}"


def _notes(reply: router_pb2.ListWorkersResponse) -> Iterator[str]:
    models = {member.address: member.info.model_names[:1] for member in reply.members}
    for member in reply.members:
        if tiers := [_tier(each, member.status.prompt_tokens) for each in member.status.tiers]:
            yield f"{member.address} keeps {', and '.join(tiers)}"
        for address, reason in sorted(member.status.failing_encoders.items()):
            yield f"{member.address} does not use the encoder {address} for now: {reason}"
        for name, reason in sorted(member.failing_adapters.items()):
            yield f"{member.address} does not serve the adapter {name}: {reason}"
        if member.left_out:
            state = "gets no new requests" if _health(member) == "draining" else "is left out"
            yield f"{member.address} {state}: {member.left_out}"
        elif member.role == pb.ROLE_PREFILL:
            for address, reason in sorted(member.mismatches.items()):
                if models.get(address) == models[member.address]:
                    yield f"{member.address} is not paired with {address}: {reason}"
            for address, reason in sorted(member.failing_partners.items()):
                yield f"{member.address} is not used with {address}, since the pair fails and is being probed: {reason}"
    if reply.config_problem:
        yield f"The router's file is not in force as it is written, since {reply.config_problem}"
    if reply.models and reply.models != [reply.default_model]:
        failing = ", which cannot be served, so they fail" * (reply.default_model not in reply.models)
        yield f"Requests that name no model go to {reply.default_model}{failing}"
    if reply.unready:
        yield f"The router is not ready: {reply.unready}"
    load = f"{reply.open_requests} requests open, {reply.queued} queued"
    yield f"Router {reply.version}: {load}, serving {', '.join(reply.models) or 'no model'}"


def _show(reply: router_pb2.ListWorkersResponse, args: argparse.Namespace) -> None:
    if args.json:
        forms: dict[str, Any] = {"preserving_proto_field_name": True, "always_print_fields_with_no_presence": True}
        print(MessageToJson(reply, indent=None if args.watch else 2, **forms), flush=True)
        return
    numbers = [Column(name, justify="right") for name in ("Requests", "Running", "Waiting", "KV used", "Cache hits")]
    address, model = (Column(name, overflow="fold") for name in ("Address", "Model"))
    table = Table("Role", address, "Health", *numbers, model, "Release", box=None, pad_edge=False)
    for member in reply.members:
        table.add_row(*map(line, _row(member)))
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    console.print(table)
    for note in _notes(reply):
        print(line(note), flush=True)


def _ask(args: argparse.Namespace) -> router_pb2.ListWorkersResponse:
    with connect.client(args) as client:
        return client.status()


def _watch(reply: router_pb2.ListWorkersResponse | SetupError, args: argparse.Namespace) -> None:
    """Shows the status until Ctrl-C. If the router stops answering, the error is shown and the watch goes on."""
    screen, problems = Console(highlight=False), Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    while True:
        if not args.json:
            screen.clear()
            screen.print(f"{datetime.now():%H:%M:%S}")
        if isinstance(reply, SetupError):
            problems.print(f"pdserve: {reply}")
        else:
            _show(reply, args)
        time.sleep(args.watch)
        try:
            reply = _ask(args)
        except SetupError as error:
            reply = error


def run(args: argparse.Namespace) -> int:
    if args.model is not None and not args.check:
        raise SetupError("--model needs --check")
    reply = _ask(args)
    (_watch if args.watch else _show)(reply, args)
    if missing := args.model is not None and args.model not in reply.models:
        print(line(f"pdserve: the model {args.model!r} cannot be served"), file=sys.stderr)
    return 1 if args.check and (reply.unready or missing) else 0
