"""Prints results as a table."""

from collections.abc import Callable, Iterator

from rich import box
from rich.console import Console
from rich.table import Table

from pdserve.runtime.text import line
from pdserve.tools.bench.config import Step
from pdserve.tools.bench.results import Level, Results, Spread

TURNS: dict[str, Callable[[Level], Spread | None]] = {
    "  first turn": lambda level: level.turns.first_turn_ms if level.turns else None,
    "  later turns": lambda level: level.turns.later_turns_ms if level.turns else None,
}
TIMES: dict[str, Callable[[Level], Spread | None]] = {
    "First token": lambda level: level.first_token_ms,
    **TURNS,
    "Second token": lambda level: level.second_token_ms,
    "Between tokens": lambda level: level.between_tokens_ms,
    "Per token": lambda level: level.per_token_ms,
    "Whole request": lambda level: level.request_ms,
}
_BUSY_CORES = 0.9
_BUSY_SECONDS = 1


def load_name(load: Step | Level) -> str:
    if load.speed:
        return f"speed {load.speed:g}"
    return f"{load.rate:g} per second" if load.rate else f"{load.concurrency} at once"


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def title(results: Results) -> str:
    at = f"{results.endpoint} ({results.protocol}, {results.api})"
    return line(f"{results.model} at {at}" if results.model else at)


def new_table(names: int, *headings: str) -> Table:
    """Makes an empty table whose first `names` columns hold words, and whose other columns hold numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index < names else "right", overflow="fold")
    return table


def _throughput(results: Results) -> Table:
    headings = ["Load", "Requests", "Failed", "Mean\nprompt", "Mean\ncached", "Mean\noutput", "Requests\n/s"]
    table = new_table(1, *headings, "Output\ntokens/s", *(["Goodput\n/s"] if results.goodput_limits else []))
    for level in results.levels:
        succeeded = max(1, level.requests - level.failed)
        means = [total / succeeded for total in (level.prompt_tokens, level.cached_tokens, level.output_tokens)]
        rates = [level.requests_per_second, level.output_tokens_per_second]
        rates += [level.good_requests_per_second or 0] if results.goodput_limits else []
        counts = [f"{count:,.0f}" for count in (level.requests, level.failed, *means)]
        table.add_row(load_name(level), *counts, *map(number, rates))
    return table


def _times(results: Results) -> Table:
    table = new_table(2, "Milliseconds", "Load", "Mean", "p50", "p90", "p99", "Max")
    for name, pick in TIMES.items():
        for level in results.levels:
            if found := pick(level):
                values = (found.mean, found.p50, found.p90, found.p99, found.max)
                table.add_row(name, load_name(level), *map(number, values))
                name = ""
    return table


def _notes(results: Results) -> Iterator[str]:
    if count := results.workload.get("too_long_requests"):
        fate = "skipped" if results.workload.get("too_long") == "skip" else "cut"
        context = results.workload.get("context_tokens")
        yield line(f"Too long for a context of {context} tokens, and {fate}: {count} of the trace's requests.")
    for level in results.all_levels:
        name = "warm-up" if level is results.warm_up else load_name(level)
        for failure in level.failures:
            yield line(f"{name}: {failure.count} failed with {failure.cause}: {failure.example}")
        if level.generator_cores > _BUSY_CORES and level.seconds > _BUSY_SECONDS:
            yield f"{name}: the load generator used a whole core, so it may be what limits these figures"
    if results.failure_rate:
        verdict = "Passed" if results.passed else "Failed"
        allowed = f"--max-failure-rate is {results.max_failure_rate:g}"
        yield f"{verdict}: {results.failure_rate:.2%} of the requests failed, and {allowed}."


def show(results: Results) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(title(results), soft_wrap=True)
    for table in (_throughput(results), _times(results)):
        if table.row_count:
            console.print("", table)
    if notes := "\n".join(_notes(results)):
        console.print(f"\n{notes}", soft_wrap=True)
