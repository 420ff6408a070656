"""Reads a caller's JSON. A parser holds the interpreter for as long as it runs, so what it is given is bounded."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from pdserve_engine import limits
from pdserve_engine.errors import ServeError, invalid

# Reading more bytes or values than this on the event loop could hold up other streams.
_QUICK_BYTES, _QUICK_VALUES = 4 * limits.MIB, 20_000
_SLICE_BYTES = limits.MIB // 4
_SEARCH_BYTES = 1 << 15


def _count(data: bytes | bytearray, marks: bytes) -> int:
    """Looking for a byte is many times faster than counting it, and inline media has none of JSON's marks."""
    spans = [(start, start + _SEARCH_BYTES) for start in range(0, len(data), _SEARCH_BYTES)]
    return sum(data.count(mark, *span) for span in spans for mark in marks if data.find(mark, *span) >= 0)


def is_quick(data: bytes | bytearray) -> bool:
    return len(data) < _QUICK_BYTES and _count(data, b",") < _QUICK_VALUES


def _outside_strings(data: bytes) -> Iterator[bytes]:
    inside, carried = 0, b""
    for start in range(0, len(data), _SLICE_BYTES):
        piece, carried = carried + data[start : start + _SLICE_BYTES], b""
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            carried = b"\\" if piece.endswith(b"\\") else b""
        runs = piece.split(b'"') if b'"' in piece else [piece]
        yield b"".join(runs[inside::2])
        inside = (inside + len(runs) - 1) % 2


def check_values(values: int, what: str, limit: int) -> None:
    limits.at_most(values, limit, f"the number of JSON values in {what}")


def count_values(data: bytes, what: str, limit: int) -> int:
    """Counts a JSON text's values without parsing, and checks the limits. A text that cannot reach any gives 0."""
    if len(data) <= limits.JSON_NODES or _count(data, b",[{:") <= limits.JSON_NODES:
        return 0
    values = nodes = 0
    for piece in _outside_strings(data):
        values += piece.count(b",")
        nodes += sum(map(piece.count, b"[{:"))
    check_values(values, what, limit)
    limits.at_most(nodes, limits.JSON_NODES, f"the number of JSON objects, arrays and keys in {what}")
    return values


def count_outer_values(array: bytes) -> int:
    """How many values an array has, without those of the arrays in it."""
    values, opened = 1, 0
    for piece in _outside_strings(array[1:]):
        for run in re.split(rb"([\[\]])", piece):
            opened += (run == b"[") - (run == b"]")
            values += 0 if opened else run.count(b",")
    return values


def _too_deep(what: str) -> ServeError:
    return invalid(f"{what} is nested deeper than the limit of {limits.JSON_DEPTH} levels")


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise _too_deep(what) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise invalid(f"{what} is not valid JSON for a request: {error}") from None


def skim(data: bytes, what: str) -> dict[str, msgspec.Raw]:
    """An object's fields, each still unparsed. Call `count_values` on the data first."""
    with _reading(what):
        return msgspec.json.decode(data, type=dict[str, msgspec.Raw])


def parse(data: bytes, what: str) -> dict[str, Any]:
    """Parses an object within the limits on depth and on values. Token ids have a higher limit than other values."""
    values = count_values(data, what, limits.PROMPT_JSON_VALUES)
    with _reading(what):
        value = msgspec.json.decode(data, type=dict[str, Any])
    token_ids = sum(len(ids) for name in ("prompt", "tokens") if isinstance(ids := value.get(name), list))
    check_values(values - token_ids, f"{what}, apart from its token ids,", limits.JSON_NODES)
    level: list[Any] = [value]
    for _ in range(limits.JSON_DEPTH):
        children = (child for node in level for child in (node.values() if type(node) is dict else node))
        if not (level := [child for child in children if type(child) in (dict, list)]):
            return value
    raise _too_deep(what)
