"""Prints, draws and stores a plan."""

import math
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct
from rich.console import Console

from pdserve.tools.bench.report import new_table, number
from pdserve.tools.plan import capacity
from pdserve.tools.plan.capacity import Rating
from pdserve.tools.plan.engine import Machine
from pdserve.tools.plan.simulate import GoodputLimits

_NOTE = "These figures are predictions from a simulation. Check the layout that you choose with `pdserve bench`."


class PlanReport(Struct, kw_only=True):
    """What `--json` writes."""

    version: int = 1
    note: str = _NOTE
    worker: Machine
    limits: GoodputLimits
    offered_requests_per_second: float | None
    layouts: list[Rating]
    recommended: Rating | None


def _advice(plan: PlanReport) -> str:
    best, limits, load = plan.recommended or capacity.best(plan.layouts), plan.limits, plan.offered_requests_per_second
    within = f"a first token within {limits.first_token_ms:g} ms and no gap over {limits.token_gap_ms:g} ms"
    if not (most := best.sustained_requests_per_second):
        return f"No layout is recommended: none gives {capacity.GOOD_SHARE:.0%} of requests {within}, at any load."
    what = f"{best.decode} plain servers"
    if best.prefill:
        encoders = f"{best.encoders} encode, " * bool(best.encoders)
        what = f"{encoders}{best.prefill} prefill and {best.decode} decode, with --placement {best.placement}"
    what += f", at --max-num-batched-tokens {best.step_tokens}" * bool(best.step_tokens)
    sustains = f"sustains {number(most)} requests a second, of which {capacity.GOOD_SHARE:.0%} have {within}"
    if plan.recommended:
        return f"Recommended: {what}. It {sustains}." + (f" That is {most / load:.1f} times the load." if load else "")
    assert load
    needed = math.floor((best.prefill + best.decode + best.encoders) * capacity.HEADROOM * load / most) + 1
    return (
        f"No layout is recommended, since none has {capacity.HEADROOM - 1:.0%} to spare at {number(load)} requests a "
        f"second. The best is {what}, which {sustains}. Try --workers {needed}."
    )


def _percent_good(rating: Rating) -> float:
    return 100 * rating.good_requests_per_second / rating.requests_per_second


def show(plan: PlanReport) -> None:
    times = ["First token\np99 ms", "Longest gap\np99 ms", "Request\nmean ms"]
    rows = new_table(1, "Layout", "Step\ntokens", "Sustains\n/s", "Within\nlimits %", *times)
    for each in plan.layouts:
        rates = (each.sustained_requests_per_second, _percent_good(each))
        values = (*rates, each.first_token_ms.p99, each.longest_gap_ms.p99, each.request_ms.mean)
        rows.add_row(str(each), str(each.step_tokens or "all"), *map(number, values))
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(rows)
    console.print(f"The last four columns are for the given load.\n\n{_advice(plan)}\n{plan.note}", soft_wrap=True)


def draw(plan: PlanReport, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogFormatter

    figure = Figure(figsize=(10, 7), layout="constrained")
    plain = next(each for each in plan.layouts if not each.prefill)
    figure.suptitle(f"Predicted by simulation, for {plain.decode} workers. Recommended: {plan.recommended or 'none'}")
    panels: dict[str, Callable[[Rating], float]] = {
        "The highest load that it sustains, requests per second": lambda each: each.sustained_requests_per_second,
        "Requests within the limits under the given load, %": _percent_good,
        "First token, p99 in ms": lambda each: each.first_token_ms.p99,
        "Longest gap between tokens, p99 in ms": lambda each: each.longest_gap_ms.p99,
    }
    for axes, (title, pick) in zip(figure.subplots(2, 2).flatten(), panels.items(), strict=True):
        for placement, marker in (("split", "s"), ("auto", "x")):
            found = [each for each in plan.layouts if each.placement == placement]
            axes.plot([each.prefill for each in found], list(map(pick, found)), marker=marker, label=placement)
        axes.axhline(pick(plain), color="gray", linestyle="--", label="plain servers")
        axes.set(title=title, xlabel="prefill workers")
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
        if axes is figure.axes[0] and plan.offered_requests_per_second:
            axes.axhline(plan.offered_requests_per_second, color="red", linestyle=":", label="the given load")
        if title.endswith("ms") and min(map(pick, plan.layouts)) > 0:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:,g}")
            axes.yaxis.set_minor_formatter(LogFormatter())
        else:
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=120)
