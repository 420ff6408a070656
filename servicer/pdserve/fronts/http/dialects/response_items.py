"""The items of a response's output, and the events that stream each of them."""

import abc
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from pdserve.fronts.http.dialects import logprobs, pieces
from pdserve.fronts.http.dialects.dialect import Json
from pdserve.fronts.http.dialects.parts import Part
from pdserve_engine.requests.outlines import CallForm, ResponseOutline
from pdserve_proto.v1 import inference_pb2 as pb

Events = Iterator[tuple[str, Json]]
"""The types of events, without "response.", and their own fields."""


class Item(abc.ABC):
    """One part of an answer, as the Responses API writes it."""

    id_prefix: str

    def __init__(self, part: Part) -> None:
        self.part = part
        self.id = self.id_prefix + secrets.token_hex(8)
        self.status: str | None = "completed"

    @abc.abstractmethod
    def blank(self) -> Json:
        """The item as it is announced."""

    @abc.abstractmethod
    def filled(self) -> Json: ...

    def opened(self) -> Events:
        yield from ()

    def grown(self, piece: str, positions: Sequence[pb.TokenLogprobs]) -> Events:
        yield from ()

    def closed(self) -> Events:
        yield from ()


class Reasoning(Item):
    """The model's thinking."""

    id_prefix = "rs_"

    def blank(self) -> Json:
        fields: Json = {"summary": [], "content": None, "encrypted_content": None, "status": "in_progress"}
        return {"id": self.id, "type": "reasoning", **fields}

    def filled(self) -> Json:
        return self.blank() | {"content": [self._content()], "status": self.status}

    def _content(self) -> Json:
        return {"type": "reasoning_text", "text": self.part.text}

    def opened(self) -> Events:
        yield "content_part.added", {"content_index": 0, "part": self._content()}

    def grown(self, piece: str, positions: Sequence[pb.TokenLogprobs]) -> Events:
        yield "reasoning_text.delta", {"content_index": 0, "delta": piece}

    def closed(self) -> Events:
        yield "reasoning_text.done", {"content_index": 0, "text": self.part.text}
        yield "content_part.done", {"content_index": 0, "part": self._content()}


class Message(Item):
    """Text for the caller."""

    id_prefix = "msg_"

    def __init__(self, part: Part, tokens_as_ids: bool) -> None:
        super().__init__(part)
        self._as_ids = tokens_as_ids
        # Copies, since a parsed delta keeps its whole engine step in memory.
        self.positions = pb.ChoiceDelta().logprobs

    def blank(self) -> Json:
        fields: Json = {"role": "assistant", "content": [], "status": "in_progress", "phase": None}
        return {"id": self.id, "type": "message", **fields}

    def filled(self) -> Json:
        return self.blank() | {"content": [self._content()] if self.part.pieces else [], "status": self.status}

    def _content(self) -> Json:
        scores = pieces.mapped(self._scores, self.positions) if self.positions else None
        return {"type": "output_text", "text": self.part.text, "annotations": [], "logprobs": scores}

    def _scores(self, positions: Sequence[pb.TokenLogprobs]) -> Any:
        scores = logprobs.for_chat(positions, self._as_ids)["content"]
        return [score | {"bytes": list(score["token"].encode())} for score in scores] if self._as_ids else scores

    def _streamed_scores(self, positions: Sequence[pb.TokenLogprobs]) -> Any:
        scores = self._scores(positions)
        for score in scores:
            for each in (score, *score["top_logprobs"]):
                del each["bytes"]
        return scores

    def opened(self) -> Events:
        yield "content_part.added", {"content_index": 0, "part": self._content() | {"logprobs": []}}

    def grown(self, piece: str, positions: Sequence[pb.TokenLogprobs]) -> Events:
        self.positions.extend(positions)
        scores = pieces.mapped(self._streamed_scores, positions)
        yield "output_text.delta", {"content_index": 0, "logprobs": scores, "delta": piece}

    def closed(self) -> Events:
        yield "output_text.done", {"content_index": 0, "text": self.part.text, "logprobs": []}
        yield "content_part.done", {"content_index": 0, "part": self._content()}


class _Call(Item):
    def __init__(self, part: Part, form: CallForm) -> None:
        super().__init__(part)
        self.name = form.name
        self.head = {"id": self.id, "type": form.item, "call_id": part.call_id}
        self.callee = {"name": form.name, "namespace": form.namespace, "async": None, "caller": None}


class FunctionCall(_Call):
    id_prefix = "fc_"

    def blank(self) -> Json:
        return self.filled() | {"status": "in_progress"}

    def filled(self) -> Json:
        return {**self.head, **self.callee, "arguments": self.part.text, "status": self.status}

    def grown(self, piece: str, positions: Sequence[pb.TokenLogprobs]) -> Events:
        yield "function_call_arguments.delta", {"delta": piece}

    def closed(self) -> Events:
        yield "function_call_arguments.done", {"name": self.name, "arguments": self.part.text}


class _Wrapped(msgspec.Struct):
    input: str


_BEFORE_INPUT = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# Stops before an escape that is not whole, and between the halves of a surrogate pair.
_CHARACTERS = re.compile(r'(?:[^"\\]+|\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....)*+')


class CustomCall(_Call):
    """A call of a tool that takes free text. The model sees a function whose one argument is `input`."""

    id_prefix = "ctc_"

    def __init__(self, part: Part, form: CallForm) -> None:
        super().__init__(part, form)
        self._sent: list[str] = []
        self._unread = ""
        self._in_input = False

    def blank(self) -> Json:
        return {**self.head, **self.callee, "input": ""}

    def filled(self) -> Json:
        return self.blank() | {"input": self._input()}

    def _input(self) -> str:
        try:
            return msgspec.json.decode(self.part.text, type=_Wrapped).input
        except (msgspec.DecodeError, RecursionError):
            return self.part.text

    def grown(self, piece: str, positions: Sequence[pb.TokenLogprobs]) -> Events:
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

    def closed(self) -> Events:
        text = self._input()
        if rest := text.removeprefix("".join(self._sent)):
            yield "custom_tool_call_input.delta", {"delta": rest}
        yield "custom_tool_call_input.done", {"input": text}


class SearchCall(_Call):
    """Asks the caller to look for more tools. Its arguments are not streamed."""

    id_prefix = "tsc_"

    def blank(self) -> Json:
        return self.filled() | {"status": "in_progress"}

    def filled(self) -> Json:
        text = self.part.text or "{}"
        try:
            arguments = msgspec.json.decode(text)
        except (msgspec.DecodeError, RecursionError):
            arguments = text
        return {**self.head, "arguments": arguments, "execution": "client", "status": self.status, "created_by": None}


_CALLS: dict[str, Callable[[Part, CallForm], Item]] = {
    "function_call": FunctionCall,
    "custom_tool_call": CustomCall,
    "tool_search_call": SearchCall,
}


def item_for(part: Part, outline: ResponseOutline) -> Item:
    if part.kind == "call":
        form = outline.calls.get(part.name) or CallForm("function_call", part.name)
        return _CALLS[form.item](part, form)
    return Reasoning(part) if part.kind == "reasoning" else Message(part, outline.tokens_as_ids)
