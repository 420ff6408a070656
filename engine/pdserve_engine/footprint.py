"""How many KV blocks a sequence takes. Workers, routers and `pdserve plan` all count with this.

An engine sorts a model's layers into groups. All groups draw on one pool of blocks, and each keeps as much of a
sequence as its kind of layer needs.
"""

from collections.abc import Sequence

from msgspec import Struct

_MOST_SPARE_TOKENS = 128


class KvGroup(Struct, frozen=True):
    """Layers that keep the same part of a sequence. Mirrors `KvGroup` in the contract, which describes each field."""

    block_size: int = 0
    window: int = 0
    chunk: int = 0
    state_blocks: int = 0

    def held(self, tokens: int, more: int = 0) -> int:
        if self.state_blocks:
            return self.state_blocks
        dropped = 0
        if self.window:
            dropped = max(0, tokens - self.window + 1)
        elif self.chunk:
            dropped = tokens - tokens % self.chunk
        return -(-(tokens + more) // self.block_size) - dropped // self.block_size

    def peak(self, tokens: int, in_flight: int) -> int:
        if self.state_blocks:  # A step that is in flight can hold one more state.
            return self.state_blocks + 1
        whole, span = self.held(0, tokens), self.window or self.chunk
        # A window need not start on a block's edge, which can take one more block.
        return min(whole, self.held(0, span + in_flight) + 1) if span else whole


class Footprint(Struct, frozen=True):
    """A model's groups of layers on one engine, and the blocks that a sequence takes over all of them."""

    groups: Sequence[KvGroup]
    block_bytes: int = 0
    """The bytes that move when decode loads one block."""
    in_flight_tokens: int = 0
    """The most tokens of a prompt that the engine computes before it frees the blocks that have left a window."""

    @property
    def spare_tokens(self) -> int:
        """The room that each sequence is given to grow into, so that a new one is not preempted at once.

        It is one block, unless blocks are so large that this would leave much of the cache empty.
        """
        return min(_MOST_SPARE_TOKENS, max(group.block_size for group in self.groups))

    def held(self, tokens: int, more: int = 0) -> int:
        """The blocks that a sequence holds once its KV is there, with room for `more` tokens."""
        return sum(group.held(tokens, more) for group in self.groups)

    def peak(self, tokens: int) -> int:
        """The most blocks that a prompt holds while the engine computes it."""
        return sum(group.peak(tokens, self.in_flight_tokens) for group in self.groups)

    def load_bytes(self, tokens: int) -> int:
        """The size of a hand-off. Of a recurrent layer's blocks, only the one with the state moves."""
        return self.block_bytes * sum(1 if group.state_blocks else group.held(tokens) for group in self.groups)

    def growth(self, tokens: int) -> float:
        """The blocks that each further token adds to a sequence. A state and a full window do not grow."""
        growing = (group for group in self.groups if not (group.state_blocks or 0 < group.window <= tokens))
        return sum(1 / group.block_size for group in growing)
