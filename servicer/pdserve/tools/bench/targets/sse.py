"""Reads server-sent events from bytes that may be split anywhere."""

import codecs

Event = tuple[bytes, bytes]
"""An event's type, empty by default, and its data. Both stay bytes, so a split inside a character is harmless."""


class EventParser:
    def __init__(self) -> None:
        # The unfinished line is kept in pieces, so that a long one that takes many reads is joined only once.
        self._unfinished: list[bytes] = []
        self._after_cr = False
        self._at_start = True
        self._type = b""
        self._data: list[bytes] = []

    def feed(self, piece: bytes) -> list[Event]:
        if not piece:
            return []
        # A CR ends its line at once, so an LF at the start of the next piece is only the rest of a CRLF.
        if self._after_cr and piece.startswith(b"\n"):
            piece = piece[1:]
        self._after_cr = piece.endswith(b"\r")
        if b"\r" in piece:
            piece = piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        lines = piece.split(b"\n")
        rest = lines.pop()
        if lines and self._unfinished:
            lines[0] = b"".join((*self._unfinished, lines[0]))
            self._unfinished.clear()
        if rest:
            self._unfinished.append(rest)
        if lines and self._at_start:
            self._at_start = False
            lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
        return self._read(lines)

    def close(self) -> list[Event]:
        """Ends the stream, and returns its last event if no blank line followed that."""
        self._after_cr = False
        return self.feed(b"\n\n")

    def _read(self, lines: list[bytes]) -> list[Event]:
        events = []
        for line in lines:
            if not line:
                if self._data:
                    events.append((self._type, b"\n".join(self._data)))
                    self._data.clear()
                self._type = b""
                continue
            name, _, value = line.partition(b":")
            if name == b"data":
                self._data.append(value.removeprefix(b" "))
            elif name == b"event":
                self._type = value.removeprefix(b" ")
        return events
