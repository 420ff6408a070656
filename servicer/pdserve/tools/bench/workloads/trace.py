"""Reads request traces in Mooncake's format: arrival times, lengths and shared prefixes, and no text."""

import math
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from pdserve.tools.bench.workloads import jsonl
from pdserve_engine.errors import SetupError

BLOCK_TOKENS = 512

_EXAMPLE = '{"timestamp": 0, "input_length": 600, "output_length": 20, "hash_ids": [0, 1]}'


class Entry(Struct, frozen=True):
    timestamp: Annotated[float, Meta(ge=0, le=1e15)]
    """When the request arrives, in milliseconds."""
    input_length: Annotated[int, Meta(ge=1, le=2**24)]
    output_length: Annotated[int, Meta(ge=1, le=2**24)]
    hash_ids: list[int]
    """An id for each `BLOCK_TOKENS` of the prompt. Equal ids mean equal blocks. A partial block may have no id."""


def read(path: Path, count: int | None = None) -> list[Entry]:
    """Returns a trace's requests, or its first `count`, by time and with the first at 0. Raises `SetupError`."""
    entries = sorted(jsonl.read(path, _entry, _EXAMPLE), key=lambda entry: entry.timestamp)
    if count and count > len(entries):
        raise SetupError(f"{path} has {len(entries)} requests: lower --requests")
    start = entries[0].timestamp
    return [msgspec.structs.replace(entry, timestamp=entry.timestamp - start) for entry in entries[:count]]


def _entry(value: dict[str, Any]) -> Entry:
    try:
        entry = msgspec.convert(value, Entry, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"{error}; a line of a trace is like {_EXAMPLE}") from None
    # A trace with another block size would otherwise be replayed with the wrong share of common prefixes.
    blocks = entry.input_length / BLOCK_TOKENS
    if len(entry.hash_ids) not in (math.floor(blocks), math.ceil(blocks)):
        raise ValueError(
            f"{entry.input_length} tokens need {math.ceil(blocks)} hash_ids, one for each {BLOCK_TOKENS}, "
            f"and this line has {len(entry.hash_ids)}"
        )
    return entry
