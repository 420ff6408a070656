"""The items of a response's output, and the events that stream each of them."""

import abc
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from pdserve.fronts.http.dialects import logprobs, pieces
from pdserve.fronts.http.dialects.dialect import Json
from pdserve.fronts.http.dialects.parts import AnswerPart
from pdserve_engine.requests.outlines import CallForm, ResponseOutline
from pdserve_proto.v1 import inference_pb2 as pb

ItemEvents = Iterator[tuple[str, Json]]
"""Each event's type, without the prefix "response.", and the fields that are its own."""


class OutputItem(abc.ABC):
    """One part of an answer, as the Responses API writes it."""

    id_prefix: str

    def __init__(self, part: AnswerPart) -> None:
        self.part = part
        self.id = self.id_prefix + secrets.token_hex(8)
        self.status: str | None = "completed"

    def as_added(self) -> Json:
        """The item as a stream announces it, before it has any content."""
        return self.as_done() | {"status": "in_progress"}

    @abc.abstractmethod
    def as_done(self) -> Json:
        """The item with its content so far."""

    def start_events(self) -> ItemEvents:
        yield from ()

    def delta_events(self, piece: str, positions: Sequence[pb.TokenLogprobs]) -> ItemEvents:
        yield from ()

    def end_events(self) -> ItemEvents:
        yield from ()


class ReasoningItem(OutputItem):
    id_prefix = "rs_"

    def as_added(self) -> Json:
        fields: Json = {"summary": [], "content": None, "encrypted_content": None, "status": "in_progress"}
        return {"id": self.id, "type": "reasoning", **fields}

    def as_done(self) -> Json:
        return self.as_added() | {"content": [self._content()], "status": self.status}

    def _content(self) -> Json:
        return {"type": "reasoning_text", "text": self.part.text}

    def start_events(self) -> ItemEvents:
        yield "content_part.added", {"content_index": 0, "part": self._content()}

    def delta_events(self, piece: str, positions: Sequence[pb.TokenLogprobs]) -> ItemEvents:
        yield "reasoning_text.delta", {"content_index": 0, "delta": piece}

    def end_events(self) -> ItemEvents:
        yield "reasoning_text.done", {"content_index": 0, "text": self.part.text}
        yield "content_part.done", {"content_index": 0, "part": self._content()}


class MessageItem(OutputItem):
    id_prefix = "msg_"

    def __init__(self, part: AnswerPart, tokens_as_ids: bool) -> None:
        super().__init__(part)
        self._as_ids = tokens_as_ids
        # Logprobs are copied, since a parsed delta keeps its whole engine step in memory.
        self.positions = pb.ChoiceDelta().logprobs

    def as_added(self) -> Json:
        fields: Json = {"role": "assistant", "content": [], "status": "in_progress", "phase": None}
        return {"id": self.id, "type": "message", **fields}

    def as_done(self) -> Json:
        return self.as_added() | {"content": [self._content()] if self.part.texts else [], "status": self.status}

    def _content(self) -> Json:
        scores = pieces.mapped(self._scores, self.positions) if self.positions else None
        return {"type": "output_text", "text": self.part.text, "annotations": [], "logprobs": scores}

    def _scores(self, positions: Sequence[pb.TokenLogprobs]) -> Any:
        scores = logprobs.for_chat(positions, self._as_ids)
        return [score | {"bytes": list(score["token"].encode())} for score in scores] if self._as_ids else scores

    def _streamed_scores(self, positions: Sequence[pb.TokenLogprobs]) -> Any:
        scores = self._scores(positions)
        for score in scores:
            for each in (score, *score["top_logprobs"]):
                del each["bytes"]
        return scores

    def start_events(self) -> ItemEvents:
        yield "content_part.added", {"content_index": 0, "part": self._content() | {"logprobs": []}}

    def delta_events(self, piece: str, positions: Sequence[pb.TokenLogprobs]) -> ItemEvents:
        self.positions.extend(positions)
        scores = pieces.mapped(self._streamed_scores, positions)
        yield "output_text.delta", {"content_index": 0, "logprobs": scores, "delta": piece}

    def end_events(self) -> ItemEvents:
        yield "output_text.done", {"content_index": 0, "text": self.part.text, "logprobs": []}
        yield "content_part.done", {"content_index": 0, "part": self._content()}


class _CallItem(OutputItem):
    def __init__(self, part: AnswerPart, form: CallForm) -> None:
        super().__init__(part)
        self.head = {"id": self.id, "type": form.item, "call_id": part.call_id}
        self.callee = {"name": form.name, "namespace": form.namespace, "async": None, "caller": None}


class FunctionCallItem(_CallItem):
    id_prefix = "fc_"

    def as_done(self) -> Json:
        return {**self.head, **self.callee, "arguments": self.part.text, "status": self.status}

    def delta_events(self, piece: str, positions: Sequence[pb.TokenLogprobs]) -> ItemEvents:
        yield "function_call_arguments.delta", {"delta": piece}

    def end_events(self) -> ItemEvents:
        yield "function_call_arguments.done", {"name": self.callee["name"], "arguments": self.part.text}


class _CustomArguments(msgspec.Struct):
    input: str


_BEFORE_INPUT = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# This pattern stops before an escape that is not whole, and between the halves of a surrogate pair.
_CHARACTERS = re.compile(r'(?:[^"\\]+|\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....)*+')


class CustomCallItem(_CallItem):
    """A call of a tool that takes free text. The model sees a function whose one argument is `input`."""

    id_prefix = "ctc_"

    def __init__(self, part: AnswerPart, form: CallForm) -> None:
        super().__init__(part, form)
        self._sent: list[str] = []
        self._unread = ""
        self._in_input = False

    def as_added(self) -> Json:
        return {**self.head, **self.callee, "input": ""}

    def as_done(self) -> Json:
        return self.as_added() | {"input": self._input()}

    def _input(self) -> str:
        try:
            return msgspec.json.decode(self.part.text, type=_CustomArguments).input
        except (msgspec.DecodeError, RecursionError):
            return self.part.text

    def delta_events(self, piece: str, positions: Sequence[pb.TokenLogprobs]) -> ItemEvents:
        self._unread += piece
        if not self._in_input and (opening := _BEFORE_INPUT.match(self._unread)):
            self._in_input, self._unread = True, self._unread[opening.end() :]
        if self._in_input and (whole := _CHARACTERS.match(self._unread)) and whole[0]:
            try:
                text = msgspec.json.decode(f'"{whole[0]}"', type=str)
            except msgspec.DecodeError:
                return
            self._unread = self._unread[whole.end() :]
            self._sent.append(text)
            yield "custom_tool_call_input.delta", {"delta": text}

    def end_events(self) -> ItemEvents:
        text = self._input()
        if rest := text.removeprefix("".join(self._sent)):
            yield "custom_tool_call_input.delta", {"delta": rest}
        yield "custom_tool_call_input.done", {"input": text}


class SearchCallItem(_CallItem):
    """Asks the caller to look for more tools. Its arguments are not streamed."""

    id_prefix = "tsc_"

    def as_done(self) -> Json:
        text = self.part.text or "{}"
        try:
            arguments = msgspec.json.decode(text)
        except (msgspec.DecodeError, RecursionError):
            arguments = text
        return {**self.head, "arguments": arguments, "execution": "client", "status": self.status, "created_by": None}


_CALLS: dict[str, Callable[[AnswerPart, CallForm], OutputItem]] = {
    "function_call": FunctionCallItem,
    "custom_tool_call": CustomCallItem,
    "tool_search_call": SearchCallItem,
}


def item_for(part: AnswerPart, outline: ResponseOutline) -> OutputItem:
    if part.kind == "call":
        form = outline.calls.get(part.name) or CallForm("function_call", part.name)
        return _CALLS[form.item](part, form)
    return ReasoningItem(part) if part.kind == "reasoning" else MessageItem(part, outline.tokens_as_ids)
