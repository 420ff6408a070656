"""Encodes a large reply a piece at a time, so that the event loop can run in between."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec.json import encode

T = TypeVar("T")

# The number of logprob positions in one piece. Each may have 20 alternatives.
SLICE = 32
# Marks the place of a `Deferred` in encoded JSON, which never has this byte.
_GAP = b"\0"


class Deferred:
    """Stands in a payload for JSON that is made only when its turn comes."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self.pieces = pieces


def encoded(payload: Any, before: bytes = b"", after: bytes = b"") -> Iterator[bytes]:
    """The payload's JSON in pieces, some of which may be empty."""
    gaps: list[Deferred] = []

    def leave_gap(deferred: Deferred) -> msgspec.Raw:
        gaps.append(deferred)
        return msgspec.Raw(_GAP)

    data = before + encode(payload, enc_hook=leave_gap) + after
    if gaps:
        *parts, data = data.split(_GAP)
        for part, deferred in zip(parts, gaps, strict=True):
            yield part
            yield from deferred.pieces
    yield data


def array(items: Iterable[Any]) -> Deferred:
    """A JSON array whose items are made and encoded one at a time."""

    def pieces() -> Iterator[bytes]:
        yield b"["
        for number, item in enumerate(items):
            yield from encoded(item, b"," if number else b"")
        yield b"]"

    return Deferred(pieces())


def slices(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + SLICE] for start in range(0, len(items), SLICE))


def mapped(convert: Callable[[Sequence[T]], Any], items: Sequence[T]) -> Any:
    """Stands for `convert(items)`, a list with an entry per item. A long one is converted a slice at a time."""
    if len(items) <= SLICE:
        return convert(items)
    return Deferred(_joined(encode(convert(each)) for each in slices(items)))


def columns(tables: Iterable[dict[str, list[Any]]]) -> Deferred:
    """A JSON object that has the lists of all the tables, joined by name."""

    def pieces() -> Iterator[bytes]:
        lists: dict[str, list[bytes]] = {}
        for table in tables:
            for name, values in table.items():
                lists.setdefault(name, []).append(encode(values))
            yield b""
        yield from encoded({name: Deferred(_joined(parts)) for name, parts in lists.items()})

    return Deferred(pieces())


def _joined(lists: Iterable[bytes]) -> Iterator[bytes]:
    yield b"["
    for number, data in enumerate(lists):
        yield (b"," if number else b"") + data[1:-1]
    yield b"]"
