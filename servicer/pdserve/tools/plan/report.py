"""Prints, draws and stores a plan."""

from collections.abc import Callable
from pathlib import Path

from msgspec import Struct
from rich.console import Console

from pdserve.tools.bench.report import new_table, number
from pdserve.tools.plan.engine import Machine
from pdserve.tools.plan.simulate import GoodputLimits, Prediction

_NOTE = "These figures are predictions from a simulation. Check the layout that you choose with `pdserve bench`."


class PlanReport(Struct, kw_only=True):
    """What `--json` writes."""

    version: int = 1
    note: str = _NOTE
    worker: Machine
    limits: GoodputLimits
    layouts: list[Prediction]
    recommended: Prediction


def _advice(plan: PlanReport) -> str:
    best, limits = plan.recommended, plan.limits
    what = f"{best.decode} plain servers"
    if best.prefill:
        what = f"{best.prefill} prefill and {best.decode} decode, with --placement {best.placement}"
    share = best.good_requests_per_second / best.requests_per_second
    within = f"a first token within {limits.first_token_ms:g} ms and no gap over {limits.token_gap_ms:g} ms"
    return f"Recommended: {what}. {share:.0%} of its requests have {within}."


def show(plan: PlanReport) -> None:
    times = ["First token\nmean ms", "First token\np99 ms", "Longest gap\np99 ms", "Request\nmean ms"]
    rows = new_table(1, "Layout", "Requests\n/s", "Goodput\n/s", *times)
    for each in plan.layouts:
        first, rates = each.first_token_ms, (each.requests_per_second, each.good_requests_per_second)
        values = (*rates, first.mean, first.p99, each.longest_gap_ms.p99, each.request_ms.mean)
        rows.add_row(str(each), *map(number, values))
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(rows)
    console.print(f"\n{_advice(plan)}\n{plan.note}", soft_wrap=True)


def draw(plan: PlanReport, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 7), layout="constrained")
    plain = next(each for each in plan.layouts if not each.prefill)
    figure.suptitle(f"Predicted by simulation, for {plain.decode} workers. Recommended: {plan.recommended}")
    panels: dict[str, Callable[[Prediction], float]] = {
        "Goodput, requests per second": lambda each: each.good_requests_per_second,
        "Requests per second": lambda each: each.requests_per_second,
        "First token, p99 in ms": lambda each: each.first_token_ms.p99,
        "Longest gap between tokens, p99 in ms": lambda each: each.longest_gap_ms.p99,
    }
    for axes, (title, pick) in zip(figure.subplots(2, 2).flatten(), panels.items(), strict=True):
        for placement in ("split", "auto"):
            found = [each for each in plan.layouts if each.placement == placement]
            axes.plot([each.prefill for each in found], [pick(each) for each in found], marker="o", label=placement)
        axes.axhline(pick(plain), color="gray", linestyle="--", label="plain servers")
        axes.set(title=title, xlabel="prefill workers")
        axes.xaxis.get_major_locator().set_params(integer=True)
        if title.endswith("ms"):
            axes.set_yscale("symlog")
        else:
            axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=120)
