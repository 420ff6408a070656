"""What a worker remembers of the text that it has tokenized."""

import sys
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar

from cachetools import LRUCache

# This holds about ten million tokens with their text, which is more than a worker has KV for.
_BYTES = 128 << 20
_ENTRY_BYTES = 400

SCOPE = ContextVar("scope", default="")
"""Requests share pieces only within one scope, since a quick answer shows that someone has sent the same text."""

Tokens = tuple[int, ...]


class TokenMemory:
    """The tokens of pieces of text. The least recently used go first. Any thread may use it."""

    def __init__(self, size: int = _BYTES) -> None:
        self._pieces: LRUCache[tuple[str, str], tuple[Tokens, int]] = LRUCache(size, lambda entry: entry[1])
        self._lock = threading.Lock()
        self.on_lookup: Callable[[str, int], None] = lambda outcome, tokens: None
        """A callback that is told how many of a text's tokens were a `hit`, and how many a `miss`."""

    def bytes(self) -> float:
        return self._pieces.currsize

    def clear(self) -> None:
        with self._lock:
            self._pieces.clear()

    def get(self, pieces: Sequence[str], tokenize: Callable[[list[str]], Sequence[Tokens]]) -> list[Tokens]:
        """Each piece's tokens. `tokenize` gets all the pieces that are new, in one call."""
        scope = SCOPE.get()
        with self._lock:
            found = {piece: entry[0] for piece in pieces if (entry := self._pieces.get((scope, piece)))}
        new = [piece for piece in dict.fromkeys(pieces) if piece not in found]
        made = dict(zip(new, tokenize(new), strict=True)) if new else {}
        with self._lock:
            for piece, tokens in made.items():
                if (size := _ENTRY_BYTES + sys.getsizeof(piece) + sys.getsizeof(tokens)) <= self._pieces.maxsize:
                    self._pieces[scope, piece] = tokens, size
        result = list(map((found | made).__getitem__, pieces))
        missed = sum(map(len, made.values()))
        self.on_lookup("miss", missed)
        self.on_lookup("hit", sum(map(len, result)) - missed)
        return result
