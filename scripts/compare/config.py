"""A comparison's settings."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from pathlib import Path

from pdserve_engine.process.device import Device

OURS, AUTO = "pdserve", "pdserve-auto"
SINGLE, RUST, PLAIN = "vllm", "vllm-rust", "vllm-plain"
SMG, VLLM_ROUTER, DYNAMO = "smg", "vllm-router", "dynamo"
PEERS = (SINGLE, RUST, SMG, VLLM_ROUTER, DYNAMO)
STACKS = (*PEERS, PLAIN, OURS, AUTO)
# Two more columns of the report: the emulated engine's own figures, and the router of the commit `--baseline`.
ENGINE, BASELINE = "engine", "baseline"
# The stacks of the measures `tiers` and `encoders`.
TIERED, SINGLE_TIERED, ENCODING = "pdserve-tiers", "vllm-tiers", "pdserve-encoders"

_WITH_MEDIA = (SINGLE, SMG, VLLM_ROUTER, OURS)
# Each measure, and the stacks that it applies to.
MEASURES = {
    "turn": (*PEERS, OURS),
    "screenshots": (*PEERS, OURS),
    "text": (*PEERS, OURS),
    "streams": (*PEERS, OURS),
    "router": (OURS,),
    "mixes": (PLAIN, OURS, AUTO),
    "goodput": (PLAIN, OURS, AUTO),
    "routers": (OURS,),
    **dict.fromkeys(("picture", "photo", "pages", "video"), _WITH_MEDIA),
    "prepared": (OURS,),
    "repeated-photo": _WITH_MEDIA,
    "repeated-video": _WITH_MEDIA,
    "beside-videos": (SINGLE, OURS),
    "encoders": (OURS,),
    "tiers": (SINGLE, OURS),
    "plan": (OURS,),
    "admission": (OURS,),
    "agreement": (OURS,),
    "overload": (OURS,),
    "choosing": (OURS,),
    "trace": (OURS,),
}
HEADLINE = ("turn", "screenshots", "text", "streams", "router", "mixes", "goodput")
# A CPU that computes its model is too slow for these.
NEED_A_GPUS_PACE = frozenset({"turn", "screenshots", "mixes", "plan", "goodput", "routers"})
ONLY_PACED = frozenset({"goodput", "routers", "encoders", "tiers"})
# These measures have their stacks to themselves, since all the stacks together would not fit in memory.
OF_PLACEMENT = frozenset({"mixes", "goodput", "routers", "plan"})
# These measures use none of the stacks above, and start whatever they need.
WITHOUT_MODEL = frozenset({"router", "choosing", "trace"})
ON_THEIR_OWN = WITHOUT_MODEL | {"overload", "encoders", "tiers"}

# The measures of media, which take the most memory.
_HEAVY = {name for name, stacks in MEASURES.items() if stacks is _WITH_MEDIA} | {"prepared", "beside-videos"}
# All the paced stacks at once would not fit in 24 GB, and would be timed while they page. Each of these groups fits.
# A group is some stacks, and the measures that they take together.
_FITTING = (
    ({SINGLE, RUST, SMG, DYNAMO, OURS}, MEASURES.keys() - _HEAVY - {"screenshots"}),
    ({SINGLE, SMG, DYNAMO, OURS}, {"screenshots"}),
    ({RUST}, {"screenshots"}),
    ({SINGLE, SMG, OURS}, _HEAVY),
    ({VLLM_ROUTER}, MEASURES.keys()),
)
_STACKS_THAT_FIT = 3


@dataclass(frozen=True, kw_only=True)
class Config:
    """What the command line of `make bench` asks for."""

    model: str
    tiny: bool
    """Whether the model is the random test model, whose caches can be small."""
    paced: bool
    """Whether the engines wait as long as a GPU would, instead of computing."""
    engine_flags: Sequence[str]
    device: Device
    stacks: Sequence[str]
    measures: Sequence[str]
    rounds: int
    in_turn: bool
    start_seconds: float
    out: Path
    trace: Path | None = None
    baseline: Path | None = None
    """The sources of an earlier commit, whose router the measure `router` takes too."""

    def measures_of(self, stack: str) -> list[str]:
        return [measure for measure in self.measures if stack in MEASURES[measure]]

    def groups(self, measures: Set[str]) -> list["Config"]:
        """These of the run's measures, split by which stacks are up together."""
        parts: Sequence[tuple[Set[str], Set[str]]] = [(set(STACKS), measures)]
        too_many = len({*PEERS, OURS}.intersection(self.stacks)) > _STACKS_THAT_FIT
        if self.in_turn:
            parts = [({stack}, measures) for stack in self.stacks]
        elif self.paced and too_many and measures.isdisjoint(OF_PLACEMENT):
            parts = _FITTING
        groups = []
        for stacks, some in parts:
            wanted = [name for name in self.measures if name in measures and name in some]
            needed = [name for name in self.stacks if name in stacks and any(name in MEASURES[m] for m in wanted)]
            groups += [replace(self, stacks=needed, measures=wanted)] if needed else []
        return groups
