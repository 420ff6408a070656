"""The targets, each a ratio of two medians from one run."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from scripts.compare.config import AUTO, CHUNKED, OURS, PAIR, PEERS, SINGLE
from scripts.compare.mixes import MIXES
from scripts.compare.overload import CALLERS
from scripts.compare.samples import Samples
from scripts.compare.scale import FEW, MANY
from scripts.compare.simulated import ROUTERS, WORKERS

_RELATIONS: dict[str, Callable[[float, float], bool]] = {
    "below": operator.lt,
    "at most": operator.le,
    "at least": operator.ge,
    "1 ±": lambda ratio, bound: abs(ratio - 1) <= bound,
}
_KB_PER_STREAM, _PAUSE_MS = 100, 1000
# What is sent, its figure, the most that it may take of one server's time, and whether it must also beat the peers.
_FIRST_TOKENS = (
    ("repeated 12-megapixel photo", "repeated_photo", 0.5, True),
    ("repeated 30-second video", "repeated_video", 0.25, True),
    ("text turn after five pictures", "conversation_text", 1, False),
    ("text beside new videos", "beside_videos", 0.5, False),
    ("new picture", "picture", 0.95, True),
    ("new text", "text", 1, True),
)


@dataclass(frozen=True)
class Verdict:
    """One row of the table of targets."""

    measure: str
    against: str
    ours: float
    theirs: float
    ratio: float | None
    """Our figure over the other one, or None if that is 0."""
    target: str
    met: bool


def _verdict(measure: str, against: str, ours: float, theirs: float, relation: str, bound: float) -> Verdict:
    ratio = ours / theirs if theirs else None
    # Anything is more than any multiple of nothing, but nothing against nothing meets no target.
    met = ours > 0 and relation == "at least" if ratio is None else _RELATIONS[relation](ratio, bound)
    return Verdict(measure, against, ours, theirs, ratio, f"{relation} {bound:g}", met)


def _of_placement(samples: Samples) -> Iterator[Verdict]:
    def auto(measure: str, figure: str, other: str, relation: str, bound: float) -> Iterator[Verdict]:
        ours, theirs = samples.median(figure, AUTO), samples.median(figure, other)
        if ours is not None and theirs is not None:
            yield _verdict(measure, other, ours, theirs, relation, bound)

    for mix in MIXES:
        yield from auto(
            f"Requests per second under auto, {mix.label}", f"{mix.name}_per_second", PAIR, "at least", 0.95
        )
    for other, bound in ((PAIR, 1.3), (OURS, 1)):
        yield from auto("Goodput under auto, per second", "goodput_per_second", other, "at least", bound)
    yield from auto("First token under auto, follow-up turn, ms", "follow_up_first_token_ms", SINGLE, "at most", 1)
    if turns := sum(samples.rounds("follow_up_turns", AUTO)):
        moved = sum(samples.rounds("follow_up_handoffs", AUTO))
        yield _verdict("Hand-offs under auto, all follow-up turns", "the turns", moved, turns, "at most", 0)
    for mix in MIXES:
        predicted, measured = (samples.median(f"{mix.name}_{n}", OURS) for n in ("predicted_per_second", "per_second"))
        if predicted is not None and measured:
            yield _verdict(
                f"Requests per second by `pdserve plan`, {mix.label}", "measured", predicted, measured, "1 ±", 0.25
            )


def judge(samples: Samples) -> list[Verdict]:
    """Judges each target whose figures this run has measured."""

    def beside(measure: str, figure: str, others: Sequence[str], relation: str, bound: float) -> Iterator[Verdict]:
        ours = samples.median(figure, OURS)
        theirs = {stack: value for stack in others if (value := samples.median(figure, stack))}
        if ours is not None and theirs:
            best = (max if relation == "at least" else min)(theirs, key=theirs.__getitem__)
            note = "" if len(others) == 1 else " (better peer)" if len(theirs) == len(others) else " (only peer run)"
            yield _verdict(measure, best + note, ours, theirs[best], relation, bound)

    def within(measure: str, figure: str, against: str, other: str, relation: str, bound: float) -> Iterator[Verdict]:
        ours, theirs = samples.median(figure, OURS), samples.median(other, OURS)
        if ours is not None and theirs:
            yield _verdict(measure, against, ours, theirs, relation, bound)

    found: list[Verdict] = []
    for what, name, bound, ahead_of_peers in _FIRST_TOKENS:
        first = (f"First token, {what}, ms", f"{name}_first_token_ms")
        found += beside(*first, [SINGLE], "at most", bound)
        found += beside(*first, PEERS, "below", 1) if ahead_of_peers else ()
    found += beside("CPU outside the engine cores, µs per token", "streams_cpu_us_per_token", PEERS, "at most", 0.5)
    admit = "Decode's CPU to admit 12 megapixels, ms"
    found += within(admit, "admission_identity_ms", "reprocessing", "admission_reprocess_ms", "at most", 1 / 50)
    for kind in ("picture", "text"):
        found += beside(f"Second token, new {kind}, ms", f"{kind}_second_token_ms", PEERS, "at most", 1)
    found += beside("Output tokens per second", "streams_tokens_per_second", PEERS, "at least", 1)
    found += beside("Between-token p99 beside pictures, ms", "interference_p99_ms", [CHUNKED], "below", 1)
    rate, urgent = "Requests per second at 3 times the peak", "First token at top priority, overloaded, ms"
    # The peak is the better of the two loads' medians. The better of each round's two would rise with their noise.
    peak = max((f"overload_{n}_callers_per_second" for n in CALLERS), key=lambda n: samples.median(n, OURS) or 0)
    found += within(rate, "overload_per_second", "the peak", peak, "at least", 0.95)
    allowance = ("twice unloaded, and one slot", "overload_urgent_allowance_ms")
    found += within(urgent, "overload_urgent_first_token_ms", *allowance, "at most", 1)
    if pauses := samples.rounds("overload_longest_pause_ms", OURS):
        found.append(_verdict("Longest pause under overload, ms", "the limit", max(pauses), _PAUSE_MS, "below", 1))
    many, few = (f"scale_{streams}_cpu_us_per_token" for streams in (MANY, FEW))
    found += within(f"Router CPU at {MANY:,} streams, µs per token", many, f"{FEW} streams", few, "below", 1.2)
    if (memory := samples.median(f"scale_{MANY}_kb_per_stream", OURS)) is not None:
        measure = f"Router memory at {MANY:,} streams, KB per stream"
        found.append(_verdict(measure, "the limit", memory, _KB_PER_STREAM, "at most", 1))
    for figure, bound in (("mean", 0.6), ("p99", 1)):
        measure = f"First token on the trace, simulated: {figure}, ms"
        found += within(measure, f"trace_cost_{figure}_ms", "by hash", f"trace_hashed_{figure}_ms", "at most", bound)
    measure = f"First token on the trace, simulated, {ROUTERS} routers: mean, ms"
    found += within(measure, "trace_routers_mean_ms", "one router", "trace_cost_mean_ms", "at most", 1.15)
    for name in ("split", "auto"):
        if taken := samples.median(f"choosing_{name}_ms", OURS):
            found.append(_verdict(f"Choosing among {WORKERS} workers, {name}, ms", "the limit", taken, 1, "below", 1))
    return [*found, *_of_placement(samples)]
