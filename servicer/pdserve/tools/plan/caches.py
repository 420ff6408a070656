"""Models of the places that keep KV: a worker's own cache, and its tiers."""

from collections import OrderedDict
from dataclasses import dataclass

from pdserve.tools.bench.workloads.trace import BLOCK_TOKENS
from pdserve.tools.plan.workload import PlannedRequest


@dataclass(frozen=True)
class Tier:
    """RAM or a disk, behind each worker's own cache."""

    name: str
    tokens: int
    token_seconds: float
    """The time to load a token."""
    shared: bool = False
    """Whether there is one for all the workers."""


class Cache:
    """Evicts the least recently used blocks. As in vLLM, a prompt's end goes first."""

    def __init__(self, tokens: int) -> None:
        self._tokens = tokens
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def has(self, request: PlannedRequest) -> int:
        """How many of the prompt's tokens this cache would save the engine from computing."""
        blocks = request.blocks
        hits = next((place for place, block in enumerate(blocks) if block not in self._blocks), len(blocks))
        return min(hits * BLOCK_TOKENS, request.prompt_tokens - 1)

    def add(self, request: PlannedRequest) -> None:
        for block in reversed(request.blocks):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) * BLOCK_TOKENS > self._tokens:
            self._blocks.popitem(last=False)
