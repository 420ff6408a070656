"""What a worker's work takes. Workers measure it, and routers and `pdserve plan` predict with it."""

from typing import Self

from msgspec import Struct
from msgspec.structs import asdict, replace

from pdserve.contract.load import Work
from pdserve_proto.v1 import worker_pb2 as wb

GAP_SHARE = 0.8
"""A predicted gap may be too low, so it has to stay within this share of `--token-gap-ms`."""


class Speeds(Struct, frozen=True, gc=False):
    """Mirrors `Speeds` in the contract. The defaults stand only until some worker of the model has measured."""

    prompt_seconds: float = 0.01
    prompt_token_seconds: float = 1e-4
    media_seconds: float = 0.05
    step_seconds: float = 0.01
    step_sequence_seconds: float = 1e-4
    handoff_seconds: float = 0.02
    render_seconds: float = 0.05

    def updated(self, measured: wb.Speeds) -> Self:
        """These speeds, with each figure that a worker has measured in place of the old one."""
        known = (field.name for field, value in measured.ListFields() if value > 0)
        return replace(self, **{name: getattr(measured, name) for name in known})

    def to_proto(self) -> wb.Speeds:
        return wb.Speeds(**asdict(self))

    def computing(self, work: Work) -> float:
        """The engine's time for this work."""
        return (
            work.prompts * self.prompt_seconds
            + work.tokens * self.prompt_token_seconds
            + work.media * self.media_seconds
        )

    def step(self, sequences: float) -> float:
        return self.step_seconds + sequences * self.step_sequence_seconds

    def hold_up(self, work: Work, step_tokens: int) -> float:
        """The longest gap that this work makes in a running stream, when a step computes up to `step_tokens` of it."""
        share = min(1.0, step_tokens / work.tokens) if step_tokens and work.tokens else 1.0
        media = max(work.media * share, min(1, work.media))
        varying = work.tokens * share * self.prompt_token_seconds + media * self.media_seconds
        return max(self.step_seconds, self.prompt_seconds) + varying
