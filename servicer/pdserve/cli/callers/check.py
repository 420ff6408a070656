"""`pdserve check`: runs the checks of `tools/check` on a router's workers, and prints the results."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from pdserve.cli import options
from pdserve.cli.callers import connect
from pdserve.runtime.text import line
from pdserve.tools.check.run import PairReport, check_pairs
from pdserve_proto.v1 import router_pb2
from pdserve_proto.v1 import worker_pb2 as wb


def add_arguments(parser: options.CommandParser, command: str) -> None:
    parser.add_switch("--json", "Print every result as JSON.")
    options.add_router_client(parser)


def _fleet_faults(members: Sequence[router_pb2.Member]) -> list[str]:
    """Lists the workers that the router leaves out, apart from draining ones, and says if it has no pair at all."""
    lacking = [m for m in members if m.left_out and m.status.state != wb.WORKER_STATE_DRAINING]
    faults = [f"{member.address} is left out: {member.left_out}" for member in lacking]
    return faults if any(member.partners for member in members) else [*faults, "the router has no pair of workers"]


def _as_json(report: PairReport) -> dict[str, Any]:
    fields: dict[str, Any] = {**asdict(report), "passed": report.passed}
    if transfer := report.transfer:
        fields["transfer"] |= {"bytes_per_second": transfer.bytes_per_second, "pays": transfer.pays}
    return fields


def _table(reports: Sequence[PairReport]) -> Table:
    names = ("Same", "Noise", "Wrong", "Skipped", "Logprobs off by", "KV rate")
    addresses = [Column(role, overflow="fold") for role in ("Prefill", "Decode")]
    table = Table(*addresses, *(Column(name, justify="right") for name in names), "", box=None, pad_edge=False)
    for report in reports:
        largest = max((result.logprob_difference or 0 for result in report.results), default=0)
        table.add_row(
            report.prefill,
            report.decode,
            *(str(report.count(verdict)) for verdict in ("same", "noise", "wrong", "skipped")),
            f"{largest:.2g} of {report.tolerance:g}",
            f"{report.transfer.bytes_per_second / 1e9:.2f} GB/s" if report.transfer else "",
            "ok" if report.passed else "FAULT",
        )
    return table


def _remarks(report: PairReport) -> Iterator[str]:
    for result in report.results:
        if result.verdict in ("wrong", "failed"):
            yield f"{result.verdict} at {result.case}: {result.reason}"
    skipped = Counter(result.reason for result in report.results if result.verdict == "skipped")
    yield from (f"skipped {count}: {reason}" for reason, count in skipped.items())
    yield from (f"warning: {warning}" for warning in report.warnings)
    yield from (f"likely cause: {cause}" for cause in report.link_causes)


def run(args: argparse.Namespace) -> int:
    with connect.client(args) as client, Console(stderr=True).status("") as spinner:
        members = client.workers()
        reports = []
        for report in check_pairs(client, members, lambda doing: spinner.update(Text(doing))):
            reports.append(report)
            if not sys.stderr.isatty():  # The spinner shows only at a terminal.
                print(f"checked {report.prefill} to {report.decode}", file=sys.stderr)
    faults = _fleet_faults(members)
    passed = not faults and all(report.passed for report in reports)
    if args.json:
        print(json.dumps({"passed": passed, "faults": faults, "pairs": list(map(_as_json, reports))}, indent=2))
        return int(not passed)
    if reports:
        console = Console(markup=False, highlight=False)
        console.width = console.width if console.is_terminal else 200
        console.print(_table(reports))
    remarks = [f"{report.prefill} to {report.decode}: {remark}" for report in reports for remark in _remarks(report)]
    for text in (*remarks, *faults):
        print(line(text))
    print("Every pair answers as its decode worker does alone." if passed else "The check has found a fault.")
    return int(not passed)
