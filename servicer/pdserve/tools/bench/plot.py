"""Draws results: latency and throughput against load."""

import math
import warnings
from pathlib import Path
from typing import Any

from pdserve.tools.bench import report
from pdserve.tools.bench.results import Level, Results

SUFFIXES = (".png", ".svg", ".pdf")


def _times(axes: Any, levels: list[Level], name: str) -> None:
    spreads = [report.TIMES[name](level) for level in levels]
    for percentile in ("p50", "p90", "p99"):
        axes.plot([getattr(each, percentile) if each else math.nan for each in spreads], marker="o", label=percentile)
    if name == "First token" and any(level.turns for level in levels):
        for turns, pick in report.TURNS.items():
            medians = [each.p50 if (each := pick(level)) else math.nan for level in levels]
            axes.plot(medians, marker="s", linestyle="--", label=f"p50, {turns.strip()}")
    axes.set(title=name, ylabel="milliseconds")
    axes.legend()


def save(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    levels = results.levels
    figure = Figure(figsize=(10, 7), layout="constrained")
    figure.suptitle(report.title(results)[:120], parse_math=False)
    first, between, tokens, requests = panels = figure.subplots(2, 2).flatten()
    _times(first, levels, "First token")
    _times(between, levels, "Between tokens")
    tokens.plot([level.output_tokens_per_second for level in levels], marker="o")
    tokens.set(title="Output tokens", ylabel="per second")
    requests.plot([level.requests_per_second for level in levels], marker="o", label="succeeded")
    if results.goodput_limits:
        requests.plot([level.good_requests_per_second or 0 for level in levels], marker="s", label="within the limits")
    requests.set(title="Requests", ylabel="per second")
    requests.legend()
    sent = "conversations started" if levels[0].turns else "requests sent"
    load = (
        "times the trace's own speed" if levels[0].speed else f"{sent} per second" if levels[0].rate else "concurrency"
    )
    ticks = [f"{level.speed or level.rate or level.concurrency or 0:g}" for level in levels]
    for axes in panels:
        axes.set_xticks(range(len(levels)), ticks)
        axes.set_xlabel(load)
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.grid(alpha=0.3)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A model's name may be in any script.
        figure.savefig(path, dpi=120)
