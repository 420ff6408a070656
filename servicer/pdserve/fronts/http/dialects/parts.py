"""Cuts an answer into runs of reasoning, runs of text and tool calls, for dialects that send these one at a time."""

import abc
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.json import encode

from pdserve.contract.deltas import AnyDelta
from pdserve.fronts.http.dialects.dialect import Json, Writer
from pdserve.router.request.outbox import Batch
from pdserve_proto.v1 import inference_pb2 as pb

PartKind = Literal["reasoning", "text", "call"]


@dataclass
class AnswerPart:
    """One run of reasoning or text, or one tool call."""

    index: int
    kind: PartKind
    call_id: str = ""
    name: str = ""
    texts: list[str] = field(default_factory=list)
    """The part's text, or a call's arguments, as they have arrived."""

    @property
    def text(self) -> str:
        return "".join(self.texts)

    def has_whole_arguments(self) -> bool:
        try:
            msgspec.json.decode(self.text, type=dict[str, msgspec.Raw])
        except (msgspec.DecodeError, RecursionError):
            return False
        return True


class _Fragment(NamedTuple):
    """What one delta adds to one part."""

    kind: PartKind
    text: str
    call: int = 0
    call_id: str = ""
    name: str = ""


def parts_of(answer: pb.ChoiceDelta) -> list[AnswerPart]:
    """The parts of a whole answer."""
    runs: tuple[tuple[PartKind, str], ...] = (("reasoning", answer.reasoning), ("text", answer.text))
    parts = [AnswerPart(0, kind, texts=[text]) for kind, text in runs if text]
    parts += [AnswerPart(0, "call", call.id, call.name, [call.arguments]) for call in answer.tool_calls]
    for index, part in enumerate(parts):
        part.index = index
    return parts


def named_event(payload: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (payload["type"].encode(), encode(payload))


class PartWriter(Writer):
    """Streams a reply that has one choice, part by part. Each part ends before the next one starts."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.parts: list[AnswerPart] = []
        self.last = pb.ChoiceDelta()
        """The latest delta. Once the answer has ended, it says why."""
        self._started = False
        self._open: AnswerPart | None = None
        self._calls: dict[int, AnswerPart] = {}
        self._held: list[_Fragment] = []
        """Fragments that came in the middle of a tool call. They wait for its end, since an ended part cannot grow."""
        # Logprobs are copied, since a parsed delta keeps its whole engine step in memory.
        self._positions = pb.ChoiceDelta().logprobs
        """The logprobs of tokens that have added no text. They go with the next text."""

    @abc.abstractmethod
    def reply_start(self) -> Iterator[bytes]: ...

    @abc.abstractmethod
    def part_start(self, part: AnswerPart) -> Iterator[bytes]: ...

    @abc.abstractmethod
    def part_delta(
        self, part: AnswerPart, text: str, positions: Sequence[pb.TokenLogprobs] = ()
    ) -> Iterator[bytes]: ...

    @abc.abstractmethod
    def quick_part_delta(self, part: AnswerPart, text: str) -> bytes:
        """The fast form of `part_delta`, for text or reasoning that has no logprobs."""

    @abc.abstractmethod
    def part_end(self, part: AnswerPart, is_last: bool) -> Iterator[bytes]: ...

    @abc.abstractmethod
    def reply_end(self) -> Iterator[bytes]: ...

    def quick_chunk(self, number: int, delta: AnyDelta) -> bytes | None:
        part = self._open
        if part is None or part.kind == "call" or delta.finish_reason or delta.tool_calls or delta.logprobs:
            return None
        text, other = (delta.text, delta.reasoning) if part.kind == "text" else (delta.reasoning, delta.text)
        if other:
            return None
        if not text:
            return b""
        part.texts.append(text)
        return self.quick_part_delta(part, text)

    def chunks(self, batch: Batch) -> Iterator[bytes]:
        if not self._started:
            self._started = True
            yield from self.reply_start()
        for _, delta in batch:
            self.last = delta
            self._positions.extend(delta.logprobs)
            calls = [_Fragment("call", call.arguments, call.index, call.id, call.name) for call in delta.tool_calls]
            runs = [run for run in (_Fragment("reasoning", delta.reasoning), _Fragment("text", delta.text)) if run.text]
            # For a caller that is behind, deltas are joined. The rest of an earlier call then came before the text.
            earlier = [each for each in calls if each.call in self._calls]
            yield from self._take([*earlier, *runs, *(each for each in calls if each.call not in self._calls)])

    def end(self) -> Iterator[bytes]:
        while self._held:  # The open call never got the end of its arguments.
            first, *rest = self._held
            self._held = []
            yield from self._write(first)
            yield from self._take(rest)
        if self._open:
            yield from self._close(self._open, is_last=True)
        yield from self.reply_end()

    def _take(self, fragments: Iterable[_Fragment]) -> Iterator[bytes]:
        waiting = deque(fragments)
        while waiting:
            fragment = waiting.popleft()
            if fragment.kind == "call" and fragment.call in self._calls:
                yield from self._write(fragment)
                if self._held and "}" in fragment.text and not self._in_a_call():
                    waiting.extendleft(reversed(self._held))
                    self._held = []
            elif self._held or self._in_a_call():
                self._held.append(fragment)
            else:
                yield from self._write(fragment)

    def _in_a_call(self) -> bool:
        return self._open is not None and self._open.kind == "call" and not self._open.has_whole_arguments()

    def _write(self, fragment: _Fragment) -> Iterator[bytes]:
        if fragment.kind == "call":
            part = self._calls.get(fragment.call)
        else:
            part = self._open if self._open and self._open.kind == fragment.kind else None
        if part is None:
            if self._open:
                yield from self._close(self._open, is_last=False)
            self._open = part = AnswerPart(len(self.parts), fragment.kind, fragment.call_id, fragment.name)
            self.parts.append(part)
            if fragment.kind == "call":
                self._calls[fragment.call] = part
            yield from self.part_start(part)
        if fragment.text and part is self._open:
            part.texts.append(fragment.text)
            yield from self.part_delta(part, fragment.text, self._take_positions() if part.kind == "text" else ())

    def _close(self, part: AnswerPart, is_last: bool) -> Iterator[bytes]:
        if part.kind == "text" and self._positions:
            yield from self.part_delta(part, "", self._take_positions())
        yield from self.part_end(part, is_last)

    def _take_positions(self) -> Sequence[pb.TokenLogprobs]:
        positions, self._positions = self._positions, pb.ChoiceDelta().logprobs
        return positions
