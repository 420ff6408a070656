"""The targets, each a ratio of two medians from one run."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from scripts.compare import goodput, new_media
from scripts.compare.config import (
    AUTO,
    BASELINE,
    ENCODING,
    ENGINE,
    OURS,
    PEERS,
    PLAIN,
    RUST,
    SINGLE,
    SINGLE_TIERED,
    SMG,
    TIERED,
    VLLM_ROUTER,
)
from scripts.compare.mixes import MIXES
from scripts.compare.overload import CALLERS
from scripts.compare.samples import Samples
from scripts.compare.simulated import ROUTERS, WORKERS

_RELATIONS: dict[str, Callable[[float, float], bool]] = {
    "below": operator.lt,
    "at most": operator.le,
    "at least": operator.ge,
    "1 ±": lambda ratio, bound: abs(ratio - 1) <= bound,
}
_PAUSE_MS = 1000
# What is sent, its figure, the most that it may take of one server's time, and whether it must also beat the routers.
_MEDIA = (
    ("repeated 12-megapixel photo", "repeated_photo", 0.5, True),
    ("repeated 30-second video", "repeated_video", 0.25, True),
    ("text beside new videos", "beside_videos", 0.5, False),
)
# The most that may be added to the engine's time for new media, as a share of what the best peer adds.
_ADDED = {"picture": 0.5, "photo": 0.5, "pages": 0.25}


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


@dataclass(frozen=True)
class _Judge:
    """Each method yields a verdict if the run has the figures for it, and otherwise nothing."""

    samples: Samples

    def beside(
        self, measure: str, figure: str, others: Sequence[str], relation: str, bound: float, ours: float | None = None
    ) -> Iterator[Verdict]:
        """Against the best of the other stacks. `ours` stands in for pdserve's value of the same figure."""
        ours = self.samples.median(figure, OURS) if ours is None else ours
        theirs = {stack: value for stack in others if (value := self.samples.median(figure, stack)) is not None}
        if ours is not None and theirs:
            best = (max if relation == "at least" else min)(theirs, key=theirs.__getitem__)
            note = f" (best of {len(theirs)})" if len(others) > 1 else ""
            yield _verdict(measure, best + note, ours, theirs[best], relation, bound)

    def within(
        self, measure: str, figure: str, against: str, other: str, relation: str, bound: float
    ) -> Iterator[Verdict]:
        """Against another of pdserve's own figures."""
        ours, theirs = self.samples.median(figure, OURS), self.samples.median(other, OURS)
        if ours is not None and theirs:
            yield _verdict(measure, against, ours, theirs, relation, bound)

    def turns(self) -> Iterator[Verdict]:
        yield from self.beside("First token, agent turn, ms", "turn_first_token_ms", PEERS, "at most", 0.5)
        yield from self.beside("Second token, agent turn, ms", "turn_second_token_ms", PEERS, "at most", 0.6)
        measure = "First token, agent turn with screenshots, ms"
        yield from self.beside(measure, "screenshots_first_token_ms", PEERS, "at most", 0.33)

    def new_text(self) -> Iterator[Verdict]:
        median = self.samples.median
        for server in (SINGLE, RUST):
            engine, ours, theirs = (median("text_first_token_ms", stack) for stack in (ENGINE, OURS, server))
            if engine and ours and theirs:
                measure = "Added to the engine's time, 2,000 new tokens, ms"
                yield _verdict(measure, server, ours - engine, theirs - engine, "at most", 0.5)
            ours, theirs = (median("text_second_token_ms", stack) for stack in (OURS, server))
            if ours and theirs and (link := median("text_link_ms", ENGINE)):
                measure = "Second token, 2,000 new tokens, ms"
                yield _verdict(measure, f"{server} and the link", ours, theirs + link, "at most", 1)

    def tokens(self) -> Iterator[Verdict]:
        for name, protocol in (("streams", "HTTP"), ("grpc_streams", "gRPC")):
            if ours := self.samples.median(f"{name}_cpu_us_per_token", OURS):
                measure = f"CPU outside the engine cores, {protocol}, µs per token"
                yield from self.beside(measure, "streams_cpu_us_per_token", PEERS, "at most", 0.33, ours)
        http, grpc = (f"router_{protocol}_tokens_per_second" for protocol in ("http", "grpc"))
        yield from self.beside("One router core, tokens per second, HTTP", http, [BASELINE], "at least", 4)
        yield from self.within("One router core, tokens per second, gRPC", grpc, "HTTP", http, "at least", 1)
        for name, protocol in (("http", "HTTP"), ("grpc", "gRPC")):
            measure = f"One router core, short requests per second, {protocol}"
            yield from self.beside(measure, f"router_{name}_requests_per_second", [BASELINE], "at least", 2)

    def placement(self) -> Iterator[Verdict]:
        rates = [(f"Requests per second under auto, {mix.label}", mix.name, 0.97) for mix in MIXES]
        rates += [(f"Goodput under auto, gaps of {gap} ms", f"goodput_{gap}", 1.5) for gap in goodput.GAPS_MS]
        for measure, name, bound in rates:
            if (ours := self.samples.median(f"{name}_per_second", AUTO)) is not None:
                yield from self.beside(measure, f"{name}_per_second", [PLAIN], "at least", bound, ours)
        for mix in MIXES:
            if ratio := self.samples.median(f"{mix.name}_predicted_ratio", OURS):
                yield _verdict(f"`pdserve plan` over the measured rate, {mix.label}", "1", ratio, 1, "1 ±", 0.25)

    def media(self) -> Iterator[Verdict]:
        routers = (SMG, VLLM_ROUTER)
        for what, name, bound, ahead_of_routers in _MEDIA:
            first = (f"First token, {what}, ms", f"{name}_first_token_ms")
            yield from self.beside(*first, [SINGLE], "at most", bound)
            yield from self.beside(*first, routers, "below", 1) if ahead_of_routers else ()
        admit = ("Decode's CPU to admit 12 megapixels, ms", "admission_identity_ms")
        yield from self.within(*admit, "reprocessing", "admission_reprocess_ms", "at most", 1 / 50)

    def new_media(self) -> Iterator[Verdict]:
        median = self.samples.median
        for name, bound in _ADDED.items():
            measure = f"Added to the engine's time, {new_media.KINDS[name].label}, ms"
            if engine := median(figure := f"{name}_first_token_ms", ENGINE):
                for whole in self.beside(measure, figure, PEERS, "at most", bound):
                    yield _verdict(measure, whole.against, whole.ours - engine, whole.theirs - engine, "at most", bound)
        yield from self.beside("First token, new video, ms", "video_first_token_ms", PEERS, "at most", 0.5)
        for kind in new_media.PREPARED:
            if ours := median(f"prepared_{kind.name}_first_token_ms", OURS):
                measure = f"First token, prepared {kind.label}, ms"
                yield from self.beside(measure, f"{kind.name}_first_token_ms", [SINGLE], "at most", 0.1, ours)

    def encoders(self) -> Iterator[Verdict]:
        measure, figure = "First token of eight pages, with encoders, ms", "costly_pages_first_token_ms"
        if ours := self.samples.median(figure, ENCODING):
            yield from self.beside(measure, figure, [OURS], "at most", 0.7, ours)

    def tiers(self) -> Iterator[Verdict]:
        agents = ("Mean first token of agents, with tiers, ms", "agents_first_token_ms")
        for measure, figure, other, relation, bound in (
            (*agents, OURS, "at most", 0.25),
            (*agents, SINGLE_TIERED, "at most", 0.6),
            ("First token, video after a restart, ms", "seen_video_first_token_ms", SINGLE_TIERED, "at most", 0.15),
            ("Requests per second with tiers, no repeats", "unique_per_second", OURS, "at least", 0.97),
        ):
            if ours := self.samples.median(figure, TIERED):
                yield from self.beside(measure, figure, [other], relation, bound, ours)

    def overload(self) -> Iterator[Verdict]:
        rate, urgent = "Requests per second at 3 times the peak", "First token at top priority, overloaded, ms"
        # The peak is the better of the two loads' medians. The better of each round's two would rise with their noise.
        loads = (f"overload_{n}_callers_per_second" for n in CALLERS)
        peak = max(loads, key=lambda figure: self.samples.median(figure, OURS) or 0)
        yield from self.within(rate, "overload_per_second", "the peak", peak, "at least", 0.95)
        allowance = ("twice unloaded, and one slot", "overload_urgent_allowance_ms")
        yield from self.within(urgent, "overload_urgent_first_token_ms", *allowance, "at most", 1)
        if pauses := self.samples.rounds("overload_longest_pause_ms", OURS):
            yield _verdict("Longest pause under overload, ms", "the limit", max(pauses), _PAUSE_MS, "below", 1)

    def simulated(self) -> Iterator[Verdict]:
        for figure, bound in (("mean", 0.6), ("p99", 1)):
            ours = (f"First token on the trace, simulated: {figure}, ms", f"trace_cost_{figure}_ms")
            yield from self.within(*ours, "by hash", f"trace_hashed_{figure}_ms", "at most", bound)
        measure = f"First token on the trace, simulated, {ROUTERS} routers: mean, ms"
        yield from self.within(measure, "trace_routers_mean_ms", "one router", "trace_cost_mean_ms", "at most", 1.15)
        for name in ("split", "auto"):
            if taken := self.samples.median(f"choosing_{name}_ms", OURS):
                yield _verdict(f"Choosing among {WORKERS} workers, {name}, ms", "the limit", taken, 1, "below", 1)


def judge(samples: Samples) -> list[Verdict]:
    """Judges each target whose figures this run has measured."""
    of = _Judge(samples)
    kinds = [of.turns, of.new_text, of.tokens, of.placement, of.media, of.new_media]
    kinds += [of.encoders, of.tiers, of.overload, of.simulated]
    return [verdict for kind in kinds for verdict in kind()]
