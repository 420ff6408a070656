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

from pdserve.tools.bench.report import number
from pdserve_engine.process import device
from scripts.compare import agreement, peers, shares, targets
from scripts.compare.config import AUTO, OURS, STACKS, Config
from scripts.compare.mixes import MIXES
from scripts.compare.overload import CALLERS
from scripts.compare.samples import Samples
from scripts.compare.scale import FEW, MANY
from scripts.compare.simulated import ROUTERS

FORMAT, VERSION = "pdserve-compare", 1

_PLOTTED_SIDE_BY_SIDE = {
    "repeated_photo_first_token_ms": "First token, repeated 12-megapixel photo, ms",
    "repeated_video_first_token_ms": "First token, repeated 30-second video, ms",
    "conversation_text_first_token_ms": "First token, text turn after five pictures, ms",
    "beside_videos_first_token_ms": "First token, text beside new videos, ms",
    "picture_first_token_ms": "First token, cold 1080p picture, ms",
    "picture_second_token_ms": "Second token, cold 1080p picture, ms",
    "text_first_token_ms": "First token, cold 2,000-token text, ms",
    "text_second_token_ms": "Second token, cold 2,000-token text, ms",
    "streams_cpu_us_per_token": "CPU outside the engine cores, 64 streams, µs per token",
    "streams_tokens_per_second": "Output tokens per second, 64 streams",
    "interference_p99_ms": "Between-token p99 beside pictures, ms",
    "interference_max_ms": "Longest gap beside pictures, ms",
}
_SIDE_BY_SIDE = {
    **_PLOTTED_SIDE_BY_SIDE,
    "repeated_photo_first_showing_ms": "First token, that photo when it was new, ms",
    "repeated_video_first_showing_ms": "First token, that video when it was new, ms",
    "conversation_picture_first_token_ms": "First token, later turn with a new picture, ms",
    "beside_videos_p90_ms": "First token p90, text beside new videos, ms",
    "beside_videos_video_first_token_ms": "First token of those videos, ms",
    "idle_cores": "Cores used while idle",
}
_PLOTTED_PLACEMENT = {
    **{f"{mix.name}_per_second": f"Requests per second, {mix.label}" for mix in MIXES},
    "goodput_per_second": "Goodput, streams beside pictures, per second",
    "follow_up_first_token_ms": "First token, follow-up turn, ms",
}
_PLOTTED = _PLOTTED_SIDE_BY_SIDE | _PLOTTED_PLACEMENT
_PLACEMENT = {
    **_PLOTTED_PLACEMENT,
    **{f"{mix.name}_gap_p99_ms": f"Between-token p99, {mix.label}, ms" for mix in MIXES},
    "goodput_offered_per_second": "Goodput: requests offered per second",
    "goodput_without_gap_limit_per_second": "Goodput with no limit on gaps, per second",
    "goodput_first_token_limit_ms": "Goodput: limit on the first token, ms",
    "goodput_first_token_p90_ms": "Goodput: first token p90, ms",
    "goodput_gap_limit_ms": "Goodput: limit on the longest gap, ms",
    "goodput_longest_gap_ms": "Goodput: the median request's longest gap, ms",
}
_PLACED = {**{mix.name: mix.label for mix in MIXES}, "goodput": "goodput", "follow_up": "follow-up turns"}
_SHARES = {
    f"{name}_{placement}_percent": f"{label.capitalize()}: {where}, %"
    for name, label in _PLACED.items()
    for placement, where in shares.PLACEMENTS.items()
}
_OURS_ALONE = {
    "admission_identity_ms": "Decode's CPU to admit 12 megapixels by identity, ms",
    "admission_reprocess_ms": "Decode's CPU to admit 12 megapixels by reprocessing, ms",
    "admission_identity_ms:decode/engine": "Its engine core's CPU besides, by identity, ms",
    "admission_reprocess_ms:decode/engine": "Its engine core's CPU besides, by reprocessing, ms",
    **{f"overload_{n}_callers_per_second": f"Requests per second with {n} callers" for n in CALLERS},
    "overload_per_second": "Requests per second at 3 times the peak",
    "overload_unloaded_first_token_ms": "First token, unloaded, ms",
    "overload_urgent_first_token_ms": "First token at top priority, at 3 times the peak, ms",
    "overload_longest_pause_ms": "Longest pause in a stream under overload, ms",
    **{f"scale_{n}_cpu_us_per_token": f"Router CPU at {n:,} scripted streams, µs per token" for n in (FEW, MANY)},
    **{f"scale_{n}_kb_per_stream": f"Router memory at {n:,} scripted streams, KB per stream" for n in (FEW, MANY)},
    **{
        f"trace_{name}_{figure}_ms": f"First token on the trace, simulated, {how}: {figure}, ms"
        for name, how in (("hashed", "by hash"), ("cost", "by cost"), ("routers", f"by cost, {ROUTERS} routers"))
        for figure in ("mean", "p99")
    },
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
    """Writes a Markdown table, padded so that it reads in a terminal too, or "" if there are only headings."""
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
            "" if v.ratio is None else f"{v.ratio:.3f}",
            v.target,
            "met" if v.met else "missed",
        ]
        for v in targets.judge(samples)
    ]
    tables = (
        _measured(samples, "Median (least to most)", _SIDE_BY_SIDE, STACKS),
        _measured(samples, "Median (least to most)", _PLACEMENT, STACKS),
        _measured(samples, "Where requests ran", _SHARES, [AUTO]),
        _measured(samples, "Median (least to most)", _OURS_ALONE, [OURS]),
        _measured(
            samples, "Two generators against pdserve", _AGREEMENT, [agreement.VLLM_BENCH, agreement.PDSERVE_BENCH]
        ),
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
            axes.barh(position, median, color="#2b7bba" if stack in (OURS, AUTO) else "#b5b5b5")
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
