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
from scripts.compare import agreement, chunks, goodput, new_media, peers, routers, shares, targets
from scripts.compare.config import (
    AUTO,
    BASELINE,
    DYNAMO,
    ENCODING,
    ENGINE,
    OURS,
    PLAIN,
    SINGLE_TIERED,
    STACKS,
    TIERED,
    Config,
)
from scripts.compare.mixes import MIXES
from scripts.compare.overload import CALLERS
from scripts.compare.samples import Samples
from scripts.compare.simulated import ROUTERS

FORMAT, VERSION = "pdserve-compare", 2

_EMULATED = "The engines' times are emulated: Qwen3-8B on an H100. The column `engine` is that GPU's own share."
_COLUMNS = (ENGINE, BASELINE, *STACKS, SINGLE_TIERED, TIERED, ENCODING)
_PROTOCOLS = {"http": "HTTP", "grpc": "gRPC"}
_PROMPTS = {"turn": "agent turn", "screenshots": "agent turn with screenshots", "text": "2,000 new tokens"}

_LATENCY = {
    f"{name}_{figure}": f"{what}, {label}{unit}"
    for name, label in _PROMPTS.items()
    for figure, what, unit in (
        ("first_token_ms", "First token", ", ms"),
        ("second_token_ms", "Second token", ", ms"),
        ("link_ms", "The link's time", ", ms"),
        ("prompt_tokens", "Prompt tokens", ""),
    )
}
_STREAMS = {
    **{
        f"{name}_{figure}": f"{what}, {protocol}"
        for name, protocol in (("streams", "HTTP"), ("grpc_streams", "gRPC"))
        for figure, what in (
            ("cpu_us_per_token", "CPU outside the engine cores, µs per token"),
            ("tokens_per_chunk", "Tokens per chunk"),
            ("tokens_per_second", "Output tokens per second"),
        )
    },
    "idle_cores": "Cores used while idle",
}
_ROUTER = {
    f"router_{name}_{figure}": f"{what}, {protocol}"
    for name, protocol in _PROTOCOLS.items()
    for figure, what in (
        ("tokens_per_second", "Tokens per second of a router's CPU"),
        ("tokens_per_chunk", "Tokens per chunk"),
        ("delivered_per_second", "Tokens delivered per second"),
        ("requests_per_second", "Short requests per second of a router's CPU"),
    )
}
_LOADS = {
    **{mix.name: mix.label for mix in MIXES},
    **{f"goodput_{gap}": f"goodput with gaps of {gap} ms" for gap in goodput.GAPS_MS},
}
_PLACEMENT = {
    f"{name}_{figure}": f"{label.capitalize()}: {what}"
    for name, label in _LOADS.items()
    for figure, what in (
        ("per_second", "requests per second"),
        ("from_second_token", "the same, if an answer starts at its second token"),
        ("chunk_tokens", "chunk size"),
        ("gap_p99_ms", "between-token p99, ms"),
        ("first_token_p90_ms", "first token p90, ms"),
        ("longest_gap_ms", "the median request's longest gap, ms"),
    )
}
_TUNING = {
    f"{name}_per_second_at_{size}": f"{label.capitalize()}: chunks of {size:,}"
    for name, label in _LOADS.items()
    for size in chunks.SIZES
}
_SHARES = {
    f"{name}_{placement}_percent": f"{label.capitalize()}: {where}, %"
    for name, label in _LOADS.items()
    for placement, where in shares.PLACEMENTS.items()
}
_MEDIA = {
    "repeated_photo_first_token_ms": "First token, repeated 12-megapixel photo, ms",
    "repeated_photo_first_showing_ms": "First token, that photo when it was new, ms",
    "repeated_video_first_token_ms": "First token, repeated 30-second video, ms",
    "repeated_video_first_showing_ms": "First token, that video when it was new, ms",
    **{f"{name}_first_token_ms": f"First token, {kind.label}, new, ms" for name, kind in new_media.KINDS.items()},
    **{f"{name}_prompt_tokens": f"Prompt tokens, {kind.label}" for name, kind in new_media.KINDS.items()},
    **{f"prepared_{k.name}_first_token_ms": f"First token, {k.label}, prepared, ms" for k in new_media.PREPARED},
    "beside_videos_first_token_ms": "First token, text beside new videos, ms",
    "beside_videos_p90_ms": "First token p90, text beside new videos, ms",
    "beside_videos_video_first_token_ms": "First token of those videos, ms",
    "costly_pages_first_token_ms": "First token, eight pages with an encoder as costly as the prompt, ms",
}
_TIERS = {
    "agents_new_first_token_ms": "Mean first token, agents' histories when they were new, ms",
    "agents_first_token_ms": "Mean first token, agents with 4 times the cache, ms",
    "unique_per_second": "Requests per second where nothing repeats",
    "unseen_video_first_token_ms": "First token, 30-second video, new, ms",
    "seen_video_first_token_ms": "First token, that video after a restart, ms",
}
_SIDE_BY_SIDE = (_LATENCY, _STREAMS, _ROUTER, _PLACEMENT, _MEDIA, _TIERS)
_PLOTTED = {
    figure: label
    for table in _SIDE_BY_SIDE
    for figure, label in table.items()
    if re.fullmatch(r".*_(first|second)_token_ms|streams_cpu.*|(mix|goodput)_.*_per_second", figure)
}
_FRONTS = {"one": "one router", "several": f"{routers.ROUTERS} routers"}
_OURS_ALONE = {
    **{
        f"routers_{name}_{burst}_{figure}_ms": f"First token of long prompts, {burst} at once, {label}: {figure}, ms"
        for burst in routers.BURSTS
        for name, label in _FRONTS.items()
        for figure in ("mean", "p90")
    },
    "admission_identity_ms": "Decode's CPU to admit 12 megapixels by identity, ms",
    "admission_reprocess_ms": "Decode's CPU to admit 12 megapixels by reprocessing, ms",
    "admission_identity_ms:decode/engine": "Its engine core's CPU besides, by identity, ms",
    "admission_reprocess_ms:decode/engine": "Its engine core's CPU besides, by reprocessing, ms",
    **{f"overload_{n}_callers_per_second": f"Requests per second with {n} callers" for n in CALLERS},
    "overload_per_second": "Requests per second at 3 times the peak",
    "overload_unloaded_first_token_ms": "First token, unloaded, ms",
    "overload_urgent_first_token_ms": "First token at top priority, at 3 times the peak, ms",
    "overload_longest_pause_ms": "Longest pause in a stream under overload, ms",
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


def markdown(samples: Samples, paced: bool) -> str:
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
        _EMULATED if paced else "",
        *(_measured(samples, "Median (least to most)", figures, _COLUMNS) for figures in _SIDE_BY_SIDE),
        _measured(samples, "Requests per second, one try each", _TUNING, [PLAIN]),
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


def plot(samples: Samples, paced: bool, path: Path) -> None:
    from matplotlib.figure import Figure

    path.unlink(missing_ok=True)
    if not (shown := [figure for figure in _PLOTTED if figure in samples.values]):
        return
    rows = (len(shown) + 1) // 2
    page = Figure(figsize=(12, 2.1 * rows + 0.3), layout="constrained")
    page.suptitle("Bars are medians, and dots are rounds." + " The engines' times are emulated." * paced, fontsize=10)
    for index, figure in enumerate(shown, 1):
        axes = page.add_subplot(rows, 2, index)
        stacks = [stack for stack in reversed(_COLUMNS) if samples.rounds(figure, stack)]
        if "cpu" in figure:  # The engine's figure in that row is GPU time.
            stacks = [stack for stack in stacks if stack != ENGINE]
        for position, stack in enumerate(stacks):
            rounds, median = samples.rounds(figure, stack), samples.median(figure, stack) or 0
            axes.barh(position, median, color="#2b7bba" if stack.startswith(OURS) else "#b5b5b5")
            axes.plot(rounds, [position] * len(rounds), "k.", markersize=4)
            axes.annotate(number(median), (max(rounds), position), (6, 0), textcoords="offset points", va="center")
        axes.set_yticks(range(len(stacks)), stacks)
        axes.set_title(_PLOTTED[figure], fontsize=10, loc="left")
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    page.savefig(path, dpi=110)


def write(samples: Samples, config: Config, failure: str | None) -> None:
    dynamo = [f"ai-dynamo=={peers.DYNAMO}, on vllm=={peers.DYNAMO_VLLM}"] if DYNAMO in config.stacks else []
    document = {
        "format": FORMAT,
        "version": VERSION,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "failure": failure,
        "machine": _machine(config),
        "software": [
            f"pdserve=={metadata.version('pdserve')}",
            f"vllm=={device.vllm_version()}",
            *peers.PACKAGES,
            *dynamo,
        ],
        "baseline": config.baseline and config.baseline.name,
        "emulated": config.paced,
        "model": Path(config.model).name if config.tiny else config.model,
        "engine_flags": config.engine_flags,
        "rounds": config.rounds,
        "interleaved": not config.in_turn,
        "figures": samples.as_json(),
        "targets": [dataclasses.asdict(verdict) for verdict in targets.judge(samples)],
    }
    (config.out / "results.json").write_text(json.dumps(document, indent=2) + "\n")
    warning = "This run failed, so these figures are incomplete.\n\n" if failure else ""
    (config.out / "results.md").write_text(warning + markdown(samples, config.paced), encoding="utf-8")
    plot(samples, config.paced, config.out / "results.png")
