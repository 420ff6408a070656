"""The vLLM structures that reach a worker as bytes or dictionaries, and what we read of them. Imports no vLLM."""

from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from pdserve_engine.vllm.compat.releases import Release

_NIXL = "vllm.distributed.kv_transfer.kv_connector.v1.nixl"

_Name = Annotated[str, Meta(min_length=1, max_length=256, pattern=r"\A[\w.:-]+\Z")]
_Size = Annotated[int, Meta(ge=1, le=4096)]
_Block = Annotated[int, Meta(ge=0, lt=2**31)]


class TransferParams(msgspec.Struct):
    """The `kv_transfer_params` that a prefill engine returns, with the values that are safe to load."""

    do_remote_prefill: Literal[True]
    do_remote_decode: Literal[False]
    remote_block_ids: list[list[_Block]]
    remote_engine_id: _Name
    remote_request_id: _Name
    remote_host: _Name
    remote_port: Annotated[int, Meta(ge=1, le=65535)]
    remote_num_tokens: Annotated[int, Meta(ge=1)]
    tp_size: _Size
    dcp_size: _Size
    pp_size: _Size


class Agent(msgspec.Struct):
    """The fields that we read of a rank's `NixlAgentMetadata`."""

    attn_backend_name: str
    kv_cache_layout: str
    block_lens: list[int]


class _SharedRegions(Agent):
    """A rank's metadata before 0.36, in which all cache groups share each region of memory."""

    physical_blocks_per_logical_kv_block: int

    @property
    def block_bytes(self) -> int:
        return sum(self.block_lens) * self.physical_blocks_per_logical_kv_block


class _GroupedRegions(Agent):
    """A rank's metadata from 0.36 on. Each cache group lists the regions as its own, though they still share them."""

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


class Structure(NamedTuple):
    """Something of vLLM's that we decode. A worker looks for its fields at start, and so does `make vllm-drift`."""

    owner: str
    """The structure's class, or the function that writes it as a dictionary."""
    fields: Mapping[str, Any]
    """The fields that we read, each with its type, or with None where the type is not checked."""


def structures(release: Release) -> tuple[Structure, ...]:
    agent_fields = {field.name: field.type for field in msgspec.structs.fields(agent(release))}
    transfer_fields = dict.fromkeys(TransferParams.__struct_fields__)
    groups = "vllm.v1.engine.core:EngineCore.get_kv_cache_group_metadata"
    if release.group_metadata_class:
        groups = "vllm.v1.engine:KVCacheGroupMetadata"
    return (
        Structure(f"{_NIXL}.metadata:NixlAgentMetadata", agent_fields),
        Structure(f"{_NIXL}.metadata:NixlHandshakePayload", {"compatibility_hash": str, "agent_metadata_bytes": bytes}),
        Structure(f"{_NIXL}.pull_scheduler:NixlPullConnectorScheduler.request_finished", transfer_fields),
        Structure(groups, {"kind": str, "block_size": int, "sliding_window": int | None}),
    )
