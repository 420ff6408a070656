"""The measure of a decode worker's room, which routers and workers must take in the same way."""

from typing import Self

from msgspec import Struct

from pdserve_engine.footprint import Footprint, KvGroup
from pdserve_proto.v1 import worker_pb2 as wb


def footprint_of(info: wb.WorkerInfo) -> Footprint:
    groups = [KvGroup(each.block_size, each.window, each.chunk, each.state_blocks) for each in info.kv_groups]
    return Footprint(groups, info.kv_block_bytes, info.in_flight_tokens)


class Capacity(Struct, frozen=True, gc=False):
    """Mirrors `Amount` in the contract, which describes each field."""

    sequences: int = 0
    blocks: int = 0
    """The contract's `pool_blocks`."""
    load_bytes: int = 0

    @classmethod
    def needed(cls, footprint: Footprint, choices: int, tokens: int, loads: bool) -> Self:
        """The room that choices of this length take to start. With `loads`, their KV comes from prefill."""
        spare = footprint.spare_tokens
        if loads:
            return cls(choices, choices * footprint.held(tokens, spare), choices * footprint.load_bytes(tokens))
        return cls(choices, choices * footprint.peak(tokens + spare))

    @classmethod
    def from_proto(cls, amount: wb.Amount) -> Self:
        return cls(amount.sequences, amount.pool_blocks, amount.load_bytes)

    def to_proto(self, footprint: Footprint) -> wb.Amount:
        blocks = self.blocks // len(footprint.groups)
        return wb.Amount(sequences=self.sequences, blocks=blocks, load_bytes=self.load_bytes, pool_blocks=self.blocks)

    def __add__(self, other: "Capacity") -> "Capacity":
        return Capacity(
            self.sequences + other.sequences, self.blocks + other.blocks, self.load_bytes + other.load_bytes
        )

    def __sub__(self, other: "Capacity") -> "Capacity":
        return Capacity(
            self.sequences - other.sequences, self.blocks - other.blocks, self.load_bytes - other.load_bytes
        )

    def __mul__(self, times: int) -> "Capacity":
        return Capacity(self.sequences * times, self.blocks * times, self.load_bytes * times)

    def capped(self, most: "Capacity") -> "Capacity":
        return Capacity(
            min(self.sequences, most.sequences), min(self.blocks, most.blocks), min(self.load_bytes, most.load_bytes)
        )

    def fits(self, free: "Capacity") -> bool:
        """`free` can be negative, in a resource that is overdrawn. That stops only requests that need the resource."""
        return (
            self.sequences <= max(0, free.sequences)
            and self.blocks <= max(0, free.blocks)
            and self.load_bytes <= max(0, free.load_bytes)
        )
