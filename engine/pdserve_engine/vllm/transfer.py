"""Checks NIXL's transfer parameters. The connector trusts them, and a wrong one kills the engine or hangs."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

_Name = Annotated[str, Meta(min_length=1, max_length=256, pattern=r"\A[\w.:-]+\Z")]
_Size = Annotated[int, Meta(ge=1, le=4096)]
_Block = Annotated[int, Meta(ge=0, lt=2**31)]


class _Params(msgspec.Struct):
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


def check(params: Mapping[str, Any], tokens: int, block_size: int, plain_cache: bool) -> None:
    """`plain_cache`: the model has one group of full-attention layers, so the block count is known."""
    try:
        parsed = msgspec.convert(params, _Params)
    except msgspec.ValidationError as error:
        raise ValueError(f"its transfer parameters are malformed: {error}") from error
    counts = [len(group) for group in parsed.remote_block_ids]
    if not any(counts) or parsed.remote_num_tokens > tokens:
        raise ValueError("it has no blocks, or more tokens than its prompt")
    needed = -(-tokens // (block_size * parsed.dcp_size))
    if plain_cache and (counts != [needed] or parsed.remote_num_tokens != tokens):
        raise ValueError(f"its blocks do not match a prompt of {tokens} tokens")
