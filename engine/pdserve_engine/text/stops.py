"""Finds stop strings in text that arrives piece by piece."""

from collections.abc import Sequence


class StopFinder:
    def __init__(self, stops: Sequence[str], include: bool) -> None:
        self._stops = stops
        self._include = include
        self._tail = ""  # The longest end of the text that a stop string starts with.

    def feed(self, piece: str, active: bool) -> tuple[str, str | None]:
        """Returns the text that is safe to send, and the stop string that ended in `piece`, if `active`."""
        seen = len(self._tail)
        text = self._tail + piece
        if active and piece and (found := self._first(text, seen)):
            end, stop = found
            self._tail = ""
            return (text[seen:end] if self._include else text[: end - len(stop)]), stop
        keep = min(self._open_from(text, stop) for stop in self._stops)
        self._tail = text[keep:]
        return (piece if self._include else text[:keep]), None

    def flush(self) -> str:
        return "" if self._include else self._tail

    def _first(self, text: str, seen: int) -> tuple[int, str] | None:
        starts = ((text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops)
        ends = [(start + len(stop), stop) for start, stop in starts if start >= 0]
        return min(ends, key=lambda found: found[0], default=None)

    @staticmethod
    def _open_from(text: str, stop: str) -> int:
        start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
        while start >= 0 and not stop.startswith(text[start:]):
            start = text.find(stop[0], start + 1)
        return len(text) if start < 0 else start
