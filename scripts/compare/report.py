"""Writes a run as Markdown tables, JSON and a plot."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from pdserve.bench.report import number
from pdserve_engine import device
from scripts.compare import agreement, peers, targets
from scripts.compare.config import OURS, STACKS, Config
from scripts.compare.samples import Samples
from scripts.compare.scale import FEW, MANY

FORMAT, VERSION = "pdserve-compare", 1

_PLOTTED = {
    "picture_first_token_ms": "First token, cold 1080p picture, ms",
    "picture_second_token_ms": "Second token, cold 1080p picture, ms",
    "text_first_token_ms": "First token, cold 2,000-token text, ms",
    "text_second_token_ms": "Second token, cold 2,000-token text, ms",
    "streams_cpu_us_per_token": "CPU outside the engine cores, 64 streams, µs per token",
    "streams_tokens_per_second": "Output tokens per second, 64 streams",
    "interference_p99_ms": "Between-token p99 beside pictures, ms",
    "interference_max_ms": "Longest gap beside pictures, ms",
}
_SIDE_BY_SIDE = {**_PLOTTED, "idle_cores": "Cores used while idle"}
_OURS_ALONE = {
    "admission_identity_ms": "Decode's CPU to admit 12 megapixels by identity, ms",
    "admission_reprocess_ms": "Decode's CPU to admit 12 megapixels by reprocessing, ms",
    "admission_identity_ms:decode/engine": "Its engine core's CPU besides, by identity, ms",
    "admission_reprocess_ms:decode/engine": "Its engine core's CPU besides, by reprocessing, ms",
    **{f"scale_{n}_cpu_us_per_token": f"Router CPU at {n:,} scripted streams, µs per token" for n in (FEW, MANY)},
    **{f"scale_{n}_kb_per_stream": f"Router memory at {n:,} scripted streams, KB per stream" for n in (FEW, MANY)},
}
_AGREEMENT = {
    "agreement_prompt_tokens": "Prompt tokens",
    "agreement_output_tokens": "Output tokens",
    "agreement_tokens_per_second": "Output tokens per second",
    "agreement_first_token_ms": "First token p50, ms",
    "agreement_between_tokens_ms": "Between tokens p50, ms",
    "agreement_per_token_ms": "Per token p50, ms",
}


def _table(rows: Sequence[Sequence[str]]) -> str:
    """Padded, so that it reads in a terminal too. Empty if there are only headings."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) if len(rows) > 1 else ""


def _measured(samples: Samples, heading: str, figures: Mapping[str, str], stacks: Sequence[str]) -> str:
    def cell(figure: str, stack: str) -> str:
        rounds, median = samples.rounds(figure, stack), samples.median(figure, stack)
        spread = f" ({number(min(rounds))} to {number(max(rounds))})" if len(rounds) > 1 else ""
        return "" if median is None else number(median) + spread

    stacks = [stack for stack in stacks if any(samples.rounds(figure, stack) for figure in figures)]
    rows = [[label, *(cell(figure, stack) for stack in stacks)] for figure, label in figures.items()]
    return _table([[heading, *stacks], *(row for row in rows if any(row[1:]))])


def markdown(samples: Samples) -> str:
    verdicts = [
        [
            v.measure,
            number(v.ours),
            v.against,
            number(v.theirs),
            f"{v.ratio:.3f}",
            v.target,
            "met" if v.met else "missed",
        ]
        for v in targets.judge(samples)
    ]
    tables = (
        _measured(samples, "Median (least to most)", _SIDE_BY_SIDE, STACKS),
        _measured(samples, "Median (least to most)", _OURS_ALONE, [OURS]),
        _measured(samples, "Two generators against pdserve", _AGREEMENT, [agreement.THEIRS, agreement.OURS]),
        _table([["Target", OURS, "Against", "Its figure", "Ratio", "Wanted", "Result"], *verdicts]),
    )
    return "\n\n".join(filter(None, tables)) + "\n"


def _machine(config: Config) -> dict[str, Any]:
    processor = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": processor[1] if processor else os.uname().machine,
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        "device": config.device,
        "gpus": len(device.visible_gpus()) if config.device == "cuda" else 0,
    }


def _plot(samples: Samples, path: Path) -> None:
    from matplotlib.figure import Figure

    path.unlink(missing_ok=True)
    if not (shown := [figure for figure in _PLOTTED if figure in samples.values]):
        return
    rows = (len(shown) + 1) // 2
    page = Figure(figsize=(12, 2.1 * rows + 0.3), layout="constrained")
    page.suptitle("Bars are medians, and dots are rounds", fontsize=10)
    for index, figure in enumerate(shown, 1):
        axes = page.add_subplot(rows, 2, index)
        stacks = [stack for stack in reversed(STACKS) if samples.rounds(figure, stack)]
        for position, stack in enumerate(stacks):
            rounds, median = samples.rounds(figure, stack), samples.median(figure, stack) or 0
            axes.barh(position, median, color="#2b7bba" if stack == OURS else "#b5b5b5")
            axes.plot(rounds, [position] * len(rounds), "k.", markersize=4)
            axes.annotate(number(median), (max(rounds), position), (6, 0), textcoords="offset points", va="center")
        axes.set_yticks(range(len(stacks)), stacks)
        axes.set_title(_PLOTTED[figure], fontsize=10, loc="left")
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    page.savefig(path, dpi=110)


def write(samples: Samples, config: Config, failure: str | None) -> None:
    document = {
        "format": FORMAT,
        "version": VERSION,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "failure": failure,
        "machine": _machine(config),
        "software": [f"pdserve=={metadata.version('pdserve')}", f"vllm=={device.vllm_version()}", *peers.PACKAGES],
        "model": Path(config.model).name if config.tiny else config.model,
        "engine_flags": config.engine_flags,
        "rounds": config.rounds,
        "interleaved": not config.in_turn,
        "figures": samples.as_json(),
        "targets": [dataclasses.asdict(verdict) for verdict in targets.judge(samples)],
    }
    (config.out / "results.json").write_text(json.dumps(document, indent=2) + "\n")
    warning = "This run failed, so these figures are incomplete.\n\n" if failure else ""
    (config.out / "results.md").write_text(warning + markdown(samples), encoding="utf-8")
    _plot(samples, config.out / "results.png")
