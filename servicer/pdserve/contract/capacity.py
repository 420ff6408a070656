"""The measure of a decode worker's room, which routers and workers must take in the same way."""

from typing import Self

from msgspec import Struct

from pdserve_engine.footprint import Footprint, KvGroup
from pdserve_proto.v1 import worker_pb2 as wb

# Every choice has room to grow by this many tokens, so that a new one is not preempted at once.
GROWTH_TOKENS = 16


def footprint_of(info: wb.WorkerInfo) -> Footprint:
    groups = [KvGroup(each.block_size, each.window, each.chunk, each.state_blocks) for each in info.kv_groups]
    return Footprint(groups or [KvGroup(max(1, info.kv_block_size))], info.kv_block_bytes, info.in_flight_tokens)


class Amount(Struct, frozen=True, gc=False):
    """Mirrors `Amount` in the contract, which describes each field."""

    sequences: int = 0
    blocks: int = 0
    """The contract's `pool_blocks`."""
    load_bytes: int = 0

    @classmethod
    def needed(cls, footprint: Footprint, choices: int, tokens: int, loads: bool) -> Self:
        """What choices of this length take to start, if a worker loads their KV or else computes it."""
        if loads:
            return cls(choices, choices * footprint.held(tokens, GROWTH_TOKENS), choices * footprint.load_bytes(tokens))
        return cls(choices, choices * footprint.peak(tokens + GROWTH_TOKENS))

    @classmethod
    def from_proto(cls, amount: wb.Amount) -> Self:
        return cls(amount.sequences, amount.pool_blocks, amount.load_bytes)

    def to_proto(self, footprint: Footprint) -> wb.Amount:
        blocks = self.blocks // len(footprint.groups)
        return wb.Amount(sequences=self.sequences, blocks=blocks, load_bytes=self.load_bytes, pool_blocks=self.blocks)

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(self.sequences + other.sequences, self.blocks + other.blocks, self.load_bytes + other.load_bytes)

    def __sub__(self, other: "Amount") -> "Amount":
        return Amount(self.sequences - other.sequences, self.blocks - other.blocks, self.load_bytes - other.load_bytes)

    def __mul__(self, times: int) -> "Amount":
        return Amount(self.sequences * times, self.blocks * times, self.load_bytes * times)

    def capped(self, most: "Amount") -> "Amount":
        return Amount(
            min(self.sequences, most.sequences), min(self.blocks, most.blocks), min(self.load_bytes, most.load_bytes)
        )

    def fits(self, free: "Amount") -> bool:
        """What it needs none of may be overdrawn."""
        return (
            self.sequences <= max(0, free.sequences)
            and self.blocks <= max(0, free.blocks)
            and self.load_bytes <= max(0, free.load_bytes)
        )
