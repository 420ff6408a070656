"""Our copies of the vLLM structures that reach a worker as bytes. Imports neither vLLM nor torch."""

from collections import Counter

import msgspec

from pdserve_engine.vllm.compat.releases import Release


class Agent(msgspec.Struct):
    """The fields that we read of a rank's `NixlAgentMetadata`."""

    attn_backend_name: str
    kv_cache_layout: str
    block_lens: list[int]


class _SharedRegions(Agent):
    """All cache groups share each region of memory."""

    physical_blocks_per_logical_kv_block: int

    @property
    def block_bytes(self) -> int:
        return sum(self.block_lens) * self.physical_blocks_per_logical_kv_block


class _GroupedRegions(Agent):
    """Each cache group lists the regions as its own, though the groups still share their memory."""

    physical_blocks_per_group: list[int]
    region_group_ids: list[int] | None

    @property
    def block_bytes(self) -> int:
        sizes: Counter[int] = Counter()
        for group, length in zip(self.region_group_ids or (), self.block_lens, strict=True):
            sizes[group] += length * self.physical_blocks_per_group[group]
        return max(sizes.values(), default=0)


def agent(release: Release) -> type[_SharedRegions | _GroupedRegions]:
    return _GroupedRegions if release.grouped_regions else _SharedRegions
