"""The one measure of how much work a worker has. Routers and workers each keep an account in it."""

from typing import Self

from msgspec import Struct

from pdserve_proto.v1 import worker_pb2 as wb


class Work(Struct, frozen=True, gc=False):
    """Prompts that have yet to be computed. Mirrors `Work` in the contract."""

    prompts: int = 0
    tokens: int = 0
    media: int = 0

    @classmethod
    def from_proto(cls, work: wb.Work) -> Self:
        return cls(work.prompts, work.tokens, work.media)

    def to_proto(self) -> wb.Work:
        return wb.Work(prompts=self.prompts, tokens=self.tokens, media=self.media)

    def __add__(self, other: "Work") -> "Work":
        return Work(self.prompts + other.prompts, self.tokens + other.tokens, self.media + other.media)

    def __sub__(self, other: "Work") -> "Work":
        return Work(self.prompts - other.prompts, self.tokens - other.tokens, self.media - other.media)


class Load(Struct, frozen=True, gc=False):
    """What one request, one router or all callers have a worker doing."""

    choices: int = 0
    """All that are open. This is what `--max-requests` limits."""
    streams: int = 0
    """The choices that the worker generates, or will once their prompt is computed."""
    backlog: Work = Work()

    def __add__(self, other: "Load") -> "Load":
        return Load(self.choices + other.choices, self.streams + other.streams, self.backlog + other.backlog)

    def __sub__(self, other: "Load") -> "Load":
        return Load(self.choices - other.choices, self.streams - other.streams, self.backlog - other.backlog)
