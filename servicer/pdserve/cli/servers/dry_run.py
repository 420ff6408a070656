"""The report of `--dry-run`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from pdserve.cli.options import CommandParser
from pdserve.runtime.text import line
from pdserve.transport import net
from pdserve.worker.config import WorkerConfig
from pdserve_engine.config import Hosts


@dataclass(frozen=True)
class Report:
    title: str
    rows: Mapping[str, str]
    notes: Sequence[str] = ()


def add_flag(parser: CommandParser) -> None:
    text = "Make every check that needs no weights, print the layout, and start nothing."
    parser.add_switch("--dry-run", text)


def _span(first: int, count: int) -> str:
    return f"{first} to {first + count - 1}" if count > 1 else str(first)


def place(config: WorkerConfig, hosts: Hosts, gpus: int) -> dict[str, str]:
    """The report's rows about this host: its part in the worker, and the addresses that it listens on."""
    ranks, engine, rows = hosts.ranks, config.engine, {}
    if hosts.leader:
        address = net.join(hosts.leader, config.follower_port)
        rows["hosts"] = f"{'follows the leader' if hosts.follows else 'leads, and waits for the others'} at {address}"
    if gpus:
        rows["GPUs here"] = str(gpus)
    if ranks and ranks != range(1):
        rows["data ranks here"] = _span(ranks.start, len(ranks))
    if not hosts.follows:
        rows["gRPC"] = net.join(config.host, config.port)
    if ranks and engine.role != "encode":
        rows["KV transfers"] = f"{engine.kv_host}, port {_span(engine.kv_port + ranks.start, len(ranks))}"
    return rows


def show(reports: Sequence[Report]) -> None:
    width = max(len(label) for report in reports for label in report.rows)
    for report in reports:
        print(line(report.title))
        for label, text in report.rows.items():
            print(f"  {label:<{width}}  {line(text)}")
    show_notes(note for report in reports for note in report.notes)
    print("Nothing is refused. No weights were loaded, so it is not known whether they fit.")


def show_notes(notes: Iterable[str]) -> None:
    for note in dict.fromkeys(notes):
        print(f"Note: {note}")
