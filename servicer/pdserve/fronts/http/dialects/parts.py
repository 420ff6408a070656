"""Cuts an answer into runs of reasoning, runs of text and tool calls, for dialects that send these one at a time."""

import abc
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.json import encode

from pdserve.fronts.http.dialects.dialect import Json, Writer
from pdserve.router.request.outbox import Batch
from pdserve_proto.v1 import inference_pb2 as pb

PartKind = Literal["reasoning", "text", "call"]


@dataclass
class Part:
    """One run of reasoning or text, or one tool call."""

    index: int
    kind: PartKind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    """Of its text, or of a call's arguments."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def has_whole_arguments(self) -> bool:
        try:
            msgspec.json.decode(self.text, type=dict[str, msgspec.Raw])
        except (msgspec.DecodeError, RecursionError):
            return False
        return True


class _Piece(NamedTuple):
    kind: PartKind
    text: str
    call: int = 0
    call_id: str = ""
    name: str = ""


def parts_of(answer: pb.ChoiceDelta) -> list[Part]:
    """The parts of a whole answer."""
    runs: tuple[tuple[PartKind, str], ...] = (("reasoning", answer.reasoning), ("text", answer.text))
    parts = [Part(0, kind, pieces=[text]) for kind, text in runs if text]
    parts += [Part(0, "call", call.id, call.name, [call.arguments]) for call in answer.tool_calls]
    for index, part in enumerate(parts):
        part.index = index
    return parts


def named_event(payload: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (payload["type"].encode(), encode(payload))


class PartWriter(Writer):
    """Streams the one choice. A part is closed before the next one opens."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.parts: list[Part] = []
        self.last = pb.ChoiceDelta()
        """The latest delta. Once the answer has ended, it says why."""
        self._started = False
        self._open: Part | None = None
        self._calls: dict[int, Part] = {}
        self._held: list[_Piece] = []
        """What came in the middle of a call follows it, since a part that has been closed cannot grow."""
        # Copies, since a parsed delta keeps its whole engine step in memory.
        self._positions = pb.ChoiceDelta().logprobs
        """The logprobs of tokens that have added no text. They go with the next text."""

    @abc.abstractmethod
    def start(self) -> Iterator[bytes]: ...

    @abc.abstractmethod
    def opened(self, part: Part) -> Iterator[bytes]: ...

    @abc.abstractmethod
    def grown(self, part: Part, piece: str, positions: Sequence[pb.TokenLogprobs] = ()) -> Iterator[bytes]: ...

    @abc.abstractmethod
    def grown_quickly(self, part: Part, piece: str) -> bytes:
        """As `grown`, for text or reasoning that has no logprobs."""

    @abc.abstractmethod
    def closed(self, part: Part, is_last: bool) -> Iterator[bytes]: ...

    @abc.abstractmethod
    def finish(self) -> Iterator[bytes]: ...

    def quick_chunk(self, number: int, delta: pb.ChoiceDelta) -> bytes | None:
        part = self._open
        if part is None or part.kind == "call" or delta.finish_reason or delta.tool_calls or delta.logprobs:
            return None
        piece, other = (delta.text, delta.reasoning) if part.kind == "text" else (delta.reasoning, delta.text)
        if other:
            return None
        if not piece:
            return b""
        part.pieces.append(piece)
        return self.grown_quickly(part, piece)

    def chunks(self, batch: Batch) -> Iterator[bytes]:
        if not self._started:
            self._started = True
            yield from self.start()
        for _, delta in batch:
            self.last = delta
            self._positions.extend(delta.logprobs)
            calls = [_Piece("call", call.arguments, call.index, call.id, call.name) for call in delta.tool_calls]
            runs = [piece for piece in (_Piece("reasoning", delta.reasoning), _Piece("text", delta.text)) if piece.text]
            # For a caller that is behind, deltas are joined. The rest of an earlier call then came before the text.
            earlier = [piece for piece in calls if piece.call in self._calls]
            yield from self._take([*earlier, *runs, *(piece for piece in calls if piece.call not in self._calls)])

    def end(self) -> Iterator[bytes]:
        while self._held:  # The open call never got the end of its arguments.
            first, *rest = self._held
            self._held = []
            yield from self._write(first)
            yield from self._take(rest)
        if self._open:
            yield from self._close(self._open, is_last=True)
        yield from self.finish()

    def _take(self, pieces: Iterable[_Piece]) -> Iterator[bytes]:
        waiting = deque(pieces)
        while waiting:
            piece = waiting.popleft()
            if piece.kind == "call" and piece.call in self._calls:
                yield from self._write(piece)
                if self._held and "}" in piece.text and not self._in_a_call():
                    waiting.extendleft(reversed(self._held))
                    self._held = []
            elif self._held or self._in_a_call():
                self._held.append(piece)
            else:
                yield from self._write(piece)

    def _in_a_call(self) -> bool:
        return self._open is not None and self._open.kind == "call" and not self._open.has_whole_arguments()

    def _write(self, piece: _Piece) -> Iterator[bytes]:
        if piece.kind == "call":
            part = self._calls.get(piece.call)
        else:
            part = self._open if self._open and self._open.kind == piece.kind else None
        if part is None:
            if self._open:
                yield from self._close(self._open, is_last=False)
            self._open = part = Part(len(self.parts), piece.kind, piece.call_id, piece.name)
            self.parts.append(part)
            if piece.kind == "call":
                self._calls[piece.call] = part
            yield from self.opened(part)
        if piece.text and part is self._open:
            part.pieces.append(piece.text)
            yield from self.grown(part, piece.text, self._take_positions() if part.kind == "text" else ())

    def _close(self, part: Part, is_last: bool) -> Iterator[bytes]:
        if part.kind == "text" and self._positions:
            yield from self.grown(part, "", self._take_positions())
        yield from self.closed(part, is_last)

    def _take_positions(self) -> Sequence[pb.TokenLogprobs]:
        positions, self._positions = self._positions, pb.ChoiceDelta().logprobs
        return positions
