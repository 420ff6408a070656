"""`pdserve status`."""

import argparse

from google.protobuf.json_format import MessageToJson
from rich.console import Console
from rich.table import Column, Table

from pdserve.cli import connect, options
from pdserve.text import printable
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import router_pb2
from pdserve_proto.v1 import worker_pb2 as wb


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    parser.add_argument("--json", action="store_true", help="Print RouterService's reply as JSON.")
    options.add_router_client(parser)


def _row(member: router_pb2.Member) -> list[str]:
    role = pb.Role.Name(member.role).removeprefix("ROLE_").lower()
    if not member.HasField("status"):
        return [role, member.address, "down"]
    status, info = member.status, member.info
    return [
        role,
        member.address,
        wb.WorkerState.Name(status.state).removeprefix("WORKER_STATE_").lower(),
        f"{status.requests}/{info.max_requests}",
        str(status.running),
        str(status.waiting),
        f"{status.kv_blocks_used / max(1, info.kv_blocks):.0%}",
    ]


def run(args: argparse.Namespace) -> int:
    with connect.client(args) as client:
        members = client.workers()
    if args.json:
        reply = router_pb2.ListWorkersResponse(members=members)
        print(MessageToJson(reply, preserving_proto_field_name=True, always_print_fields_with_no_presence=True))
        return 0
    numbers = [Column(name, justify="right") for name in ("Requests", "Running", "Waiting", "KV used")]
    table = Table("Role", Column("Address", overflow="fold"), "Health", *numbers, box=None, pad_edge=False)
    for member in members:
        table.add_row(*_row(member))
    Console(markup=False, highlight=False).print(table)
    for member in members:
        if member.left_out:
            print(printable(f"{member.address} is left out: {member.left_out}"))
    return 0
