"""Encodes a large reply a piece at a time, so that the event loop can run in between."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec.json import encode

T = TypeVar("T")

# Logprob positions to a piece. Each may have 20 alternatives.
SLICE = 32
# Encoded JSON never has this byte.
_GAP = b"\0"


class Later:
    """Stands in a payload for JSON that is made only when its turn comes."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self.pieces = pieces


def encoded(payload: Any, before: bytes = b"", after: bytes = b"") -> Iterator[bytes]:
    """Some pieces may be empty."""
    gaps: list[Later] = []

    def leave_gap(later: Later) -> msgspec.Raw:
        gaps.append(later)
        return msgspec.Raw(_GAP)

    data = before + encode(payload, enc_hook=leave_gap) + after
    if gaps:
        *parts, data = data.split(_GAP)
        for part, later in zip(parts, gaps, strict=True):
            yield part
            yield from later.pieces
    yield data


def array(items: Iterable[Any]) -> Later:
    """Makes and encodes one item at a time."""

    def pieces() -> Iterator[bytes]:
        yield b"["
        for number, item in enumerate(items):
            yield from encoded(item, b"," if number else b"")
        yield b"]"

    return Later(pieces())


def slices(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + SLICE] for start in range(0, len(items), SLICE))


def mapped(convert: Callable[[Sequence[T]], Any], items: Sequence[T]) -> Any:
    """What `convert(items)` gives, for a function that makes a list with an entry per item."""
    if len(items) <= SLICE:
        return convert(items)
    return Later(_joined(encode(convert(each)) for each in slices(items)))


def columns(tables: Iterable[dict[str, list[Any]]]) -> Later:
    """One object that has the lists of all of these, joined by name."""

    def pieces() -> Iterator[bytes]:
        lists: dict[str, list[bytes]] = {}
        for table in tables:
            for name, values in table.items():
                lists.setdefault(name, []).append(encode(values))
            yield b""
        yield from encoded({name: Later(_joined(parts)) for name, parts in lists.items()})

    return Later(pieces())


def _joined(lists: Iterable[bytes]) -> Iterator[bytes]:
    yield b"["
    for number, data in enumerate(lists):
        yield (b"," if number else b"") + data[1:-1]
    yield b"]"
