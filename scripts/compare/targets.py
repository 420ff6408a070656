"""The targets, each a ratio of two medians from one run."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from scripts.compare.config import CHUNKED, OURS, PEERS, SINGLE
from scripts.compare.samples import Samples
from scripts.compare.scale import FEW, MANY

_RELATIONS = {"below": operator.lt, "at most": operator.le, "at least": operator.ge}
_KB_PER_STREAM = 100


@dataclass(frozen=True)
class Verdict:
    measure: str
    against: str
    ours: float
    theirs: float
    ratio: float
    target: str
    met: bool


def _verdict(measure: str, against: str, ours: float, theirs: float, relation: str, bound: float) -> Verdict:
    ratio = ours / theirs
    return Verdict(measure, against, ours, theirs, ratio, f"{relation} {bound:g}", _RELATIONS[relation](ratio, bound))


def judge(samples: Samples) -> list[Verdict]:
    """Leaves out a target whose figures this run did not measure."""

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
    for kind in ("picture", "text"):
        found += beside(f"First token, {kind}, ms", f"{kind}_first_token_ms", PEERS, "below", 1)
        found += beside(f"First token, {kind}, ms", f"{kind}_first_token_ms", [SINGLE], "at most", 1.05)
        found += beside(f"Second token, {kind}, ms", f"{kind}_second_token_ms", PEERS, "at most", 1)
    found += beside("CPU outside the engine cores, µs per token", "streams_cpu_us_per_token", PEERS, "at most", 0.5)
    found += beside("Output tokens per second", "streams_tokens_per_second", PEERS, "at least", 1)
    admit = "Decode's CPU to admit 12 megapixels, ms"
    found += within(admit, "admission_identity_ms", "reprocessing", "admission_reprocess_ms", "at most", 1 / 50)
    found += beside("Between-token p99 beside pictures, ms", "interference_p99_ms", [CHUNKED], "below", 1)
    many, few = (f"scale_{streams}_cpu_us_per_token" for streams in (MANY, FEW))
    found += within(f"Router CPU at {MANY:,} streams, µs per token", many, f"{FEW} streams", few, "below", 1.2)
    if (memory := samples.median(f"scale_{MANY}_kb_per_stream", OURS)) is not None:
        measure = f"Router memory at {MANY:,} streams, KB per stream"
        found.append(_verdict(measure, "the limit", memory, _KB_PER_STREAM, "at most", 1))
    return found
