"""A comparison's settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pdserve_engine.process.device import Device

OURS, SINGLE, CHUNKED = "pdserve", "vllm", "vllm-chunked"
AUTO, PAIR = "pdserve-auto", "vllm-pair"
PEERS = ("smg", "vllm-router")
STACKS = (SINGLE, CHUNKED, PAIR, *PEERS, OURS, AUTO)

_SIDE_BY_SIDE = (SINGLE, *PEERS, OURS)
# Each measure, and the stacks that it applies to.
MEASURES = {
    "picture": _SIDE_BY_SIDE,
    "text": _SIDE_BY_SIDE,
    "conversation": _SIDE_BY_SIDE,
    "repeated-photo": _SIDE_BY_SIDE,
    "repeated-video": _SIDE_BY_SIDE,
    "beside-videos": (SINGLE, OURS),
    "streams": _SIDE_BY_SIDE,
    "interference": (CHUNKED, *PEERS, OURS),
    "mixes": (PAIR, OURS, AUTO),
    "goodput": (PAIR, OURS, AUTO),
    "follow-up": (SINGLE, AUTO),
    "plan": (OURS,),
    "admission": (OURS,),
    "agreement": (OURS,),
    "overload": (OURS,),
    "scale": (OURS,),
    "choosing": (OURS,),
    "trace": (OURS,),
}
# These measures have their stacks to themselves, since all the stacks together would not fit in memory.
OF_PLACEMENT = frozenset({"mixes", "goodput", "follow-up", "plan"})
# These measures use none of the stacks above, and start whatever they need.
WITHOUT_MODEL = frozenset({"scale", "choosing", "trace"})
ON_THEIR_OWN = WITHOUT_MODEL | {"overload"}


@dataclass(frozen=True, kw_only=True)
class Config:
    """What the command line of `make bench` asks for."""

    model: str
    tiny: bool
    """Whether the model is the random test model, whose caches can be small."""
    engine_flags: Sequence[str]
    device: Device
    stacks: Sequence[str]
    measures: Sequence[str]
    rounds: int
    in_turn: bool
    start_seconds: float
    out: Path
    trace: Path | None = None

    def measures_of(self, stack: str) -> list[str]:
        return [measure for measure in self.measures if stack in MEASURES[measure]]
