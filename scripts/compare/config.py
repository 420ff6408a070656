"""A comparison's settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pdserve_engine.device import Device

OURS, SINGLE, CHUNKED = "pdserve", "vllm", "vllm-chunked"
PEERS = ("smg", "vllm-router")
STACKS = (SINGLE, CHUNKED, *PEERS, OURS)

_SIDE_BY_SIDE = (SINGLE, *PEERS, OURS)
# Each measure, and the stacks that it applies to. `scale` starts its own, with no model.
MEASURES = {
    "picture": _SIDE_BY_SIDE,
    "text": _SIDE_BY_SIDE,
    "streams": _SIDE_BY_SIDE,
    "interference": (CHUNKED, *PEERS, OURS),
    "admission": (OURS,),
    "agreement": (OURS,),
    "scale": (OURS,),
}


@dataclass(frozen=True, kw_only=True)
class Config:
    model: str
    tiny: bool
    """Whether it is the random test model, whose caches can be small."""
    engine_flags: Sequence[str]
    device: Device
    stacks: Sequence[str]
    measures: Sequence[str]
    rounds: int
    in_turn: bool
    start_seconds: float
    out: Path

    def measures_of(self, stack: str) -> list[str]:
        return [measure for measure in self.measures if stack in MEASURES[measure]]
