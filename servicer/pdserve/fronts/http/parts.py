"""Cuts an answer into runs of reasoning, runs of text and tool calls, for dialects that send these one at a time."""

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
from msgspec.json import encode

from pdserve.fronts.http.dialect import Json, Writer
from pdserve.router.outbox import Batch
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
        self._held: list[str] = []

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
            # For a caller that is behind, deltas are joined. The rest of an earlier call then came before the text.
            new = [piece for piece in delta.tool_calls if piece.index not in self._calls]
            for piece in [piece for piece in delta.tool_calls if piece.index in self._calls]:
                yield from self._add_call(piece)
            if delta.reasoning:
                yield from self._add("reasoning", delta.reasoning)
            if delta.text and self._open and self._open.kind == "call" and not self._open.has_whole_arguments():
                self._held.append(delta.text)
            elif delta.text:
                yield from self._add("text", delta.text, delta.logprobs)
            for piece in new:
                yield from self._add_call(piece)

    def end(self) -> Iterator[bytes]:
        yield from self._release_held()
        if self._open:
            yield from self.closed(self._open, is_last=True)
        yield from self.finish()

    def _release_held(self) -> Iterator[bytes]:
        """Text that came in the middle of a call follows it."""
        if self._held:
            text, self._held = "".join(self._held), []
            yield from self._add("text", text)

    def _begin(self, kind: PartKind, call_id: str = "", name: str = "") -> Iterator[bytes]:
        if self._open:
            yield from self.closed(self._open, is_last=False)
        self._open = Part(len(self.parts), kind, call_id, name)
        self.parts.append(self._open)
        yield from self.opened(self._open)

    def _add(self, kind: PartKind, piece: str, positions: Sequence[pb.TokenLogprobs] = ()) -> Iterator[bytes]:
        yield from self._release_held()
        if not self._open or self._open.kind != kind:
            yield from self._begin(kind)
        self.parts[-1].pieces.append(piece)
        yield from self.grown(self.parts[-1], piece, positions)

    def _add_call(self, piece: pb.ToolCall) -> Iterator[bytes]:
        if piece.index not in self._calls:
            yield from self._release_held()
            yield from self._begin("call", piece.id, piece.name)
            self._calls[piece.index] = self.parts[-1]
        if piece.arguments:
            part = self._calls[piece.index]
            part.pieces.append(piece.arguments)
            if part is self._open:
                yield from self.grown(part, piece.arguments)
