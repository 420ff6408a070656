"""The measure of a decode worker's room, which routers and workers must take in the same way."""

from typing import Self

from msgspec import Struct

from pdserve_proto.v1 import worker_pb2 as wb


class Amount(Struct, frozen=True, gc=False):
    """Mirrors `Amount` in the contract, which describes each field."""

    sequences: int = 0
    blocks: int = 0
    load_bytes: int = 0

    @classmethod
    def needed(cls, info: wb.WorkerInfo, choices: int, tokens: int, loads: bool) -> Self:
        """What choices of this length take to start on that worker, with a block each to grow into."""
        blocks = -(-tokens // max(1, info.kv_block_size))
        return cls(choices, choices * (blocks + 1), choices * blocks * info.kv_block_bytes if loads else 0)

    @classmethod
    def from_proto(cls, amount: wb.Amount) -> Self:
        return cls(amount.sequences, amount.blocks, amount.load_bytes)

    def to_proto(self) -> wb.Amount:
        return wb.Amount(sequences=self.sequences, blocks=self.blocks, load_bytes=self.load_bytes)

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(self.sequences + other.sequences, self.blocks + other.blocks, self.load_bytes + other.load_bytes)

    def __sub__(self, other: "Amount") -> "Amount":
        return self + other * -1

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
