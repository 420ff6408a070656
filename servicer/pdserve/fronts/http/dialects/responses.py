"""OpenAI's Responses API, without a store."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.json import encode

from pdserve.fronts.http.dialects import pieces
from pdserve.fronts.http.dialects.dialect import Dialect, Json
from pdserve.fronts.http.dialects.parts import AnswerPart, PartWriter, named_event, parts_of
from pdserve.fronts.http.dialects.response_items import ItemEvents, MessageItem, OutputItem, ReasoningItem, item_for
from pdserve.router.request.outbox import Batch
from pdserve_engine.errors import ServeError
from pdserve_engine.requests.outlines import ResponseOutline
from pdserve_engine.requests.overflow import Overflow
from pdserve_proto.v1 import inference_pb2 as pb


def _usage(usage: pb.Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.created_cache_tokens,
            "input_tokens_per_turn": [],
            "cached_tokens_per_turn": [],
        },
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {
            "reasoning_tokens": usage.reasoning_tokens,
            "tool_output_tokens": 0,
            "output_tokens_per_turn": [],
            "tool_output_tokens_per_turn": [],
        },
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


def _error_event(body: Json, number: int) -> bytes:
    """Has the cause twice: in the event itself, as the API's reference says, and under `error`, for OpenAI's client."""
    cause = body["error"]
    fields = {"code": cause["type"], "message": cause["message"], "param": cause["param"]}
    return named_event({"type": "error", "sequence_number": number, **fields, **body})


class ResponseWriter(PartWriter):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._outline = msgspec.json.decode(self.reply.answers[0].prompt.reply_json, type=ResponseOutline)
        self._response = self._outline.response | {"model": self.model}
        self._items: list[OutputItem] = []
        self._numbers = itertools.count()
        # The open part's delta event, with gaps for its number and its text.
        self._template = b""

    def _final(self) -> Json:
        response = {"output": [item.as_done() for item in self._items], "usage": _usage(self.reply.usage())}
        if self.last.finish_reason == pb.FINISH_REASON_LENGTH:
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return self._response | {"status": "completed"} | response

    def _status(self) -> str:
        was_cut = self.last.finish_reason == pb.FINISH_REASON_LENGTH
        return "incomplete" if was_cut and self._outline.marks_cuts else "completed"

    def whole(self, batch: Batch) -> Iterator[bytes]:
        ((_, self.last),) = batch
        parts = parts_of(self.last) or [AnswerPart(0, "text")] * self._outline.always_has_message
        self._items = [item_for(part, self._outline) for part in parts]
        for item in self._items:
            if isinstance(item, MessageItem):
                item.positions = self.last.logprobs
            if isinstance(item, ReasoningItem):
                item.status = None
            elif item is self._items[-1]:
                item.status = self._status()
        return pieces.encoded(self._final())

    def _event(self, name: str, fields: Json) -> Iterator[bytes]:
        payload = {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
        return pieces.encoded(payload, b"event: response.%b\ndata: " % name.encode(), b"\n\n")

    def _item_events(self, item: OutputItem, events: ItemEvents) -> Iterator[bytes]:
        for name, fields in events:
            yield from self._event(name, {"item_id": item.id, "output_index": item.part.index, **fields})

    def reply_start(self) -> Iterator[bytes]:
        for name in ("created", "in_progress"):
            yield from self._event(name, {"response": self._response})

    def part_start(self, part: AnswerPart) -> Iterator[bytes]:
        self._items.append(item := item_for(part, self._outline))
        self._template = b""
        yield from self._event("output_item.added", {"output_index": part.index, "item": item.as_added()})
        yield from self._item_events(item, item.start_events())

    def part_delta(self, part: AnswerPart, text: str, positions: Sequence[pb.TokenLogprobs] = ()) -> Iterator[bytes]:
        return self._item_events(self._items[-1], self._items[-1].delta_events(text, positions))

    def quick_part_delta(self, part: AnswerPart, text: str) -> bytes:
        if not self._template:
            item = self._items[-1]
            ((name, fields),) = item.delta_events("", ())
            place = {"sequence_number": msgspec.Raw(b"%d"), "item_id": item.id, "output_index": part.index}
            self._template = named_event({"type": f"response.{name}", **place, **fields, "delta": msgspec.Raw(b"%b")})
        return self._template % (next(self._numbers), encode(text))

    def part_end(self, part: AnswerPart, is_last: bool) -> Iterator[bytes]:
        item = self._items[-1]
        if is_last:
            item.status = self._status()
        yield from self._item_events(item, item.end_events())
        yield from self._event("output_item.done", {"output_index": part.index, "item": item.as_done()})

    def reply_end(self) -> Iterator[bytes]:
        return self._event(self._status(), {"response": self._final()})

    def error(self, error: ServeError) -> bytes:
        return _error_event(self.dialect.error(error), next(self._numbers))


class Responses(Dialect):
    """Gives a stream's errors as numbered events."""

    def refusal_events(self, error: ServeError, headers: Mapping[str, str]) -> bytes | None:
        """Tells Codex of a prompt that is too long by an event: it compacts on that, and takes a 400 as final."""
        is_codex = headers.get("originator", "").lower().startswith("codex")
        return self.stream_error(error) if is_codex and Overflow.of(error) else None

    def stream_error(self, error: ServeError) -> bytes:
        first = _error_event(self.error(error), 0)
        if not Overflow.of(error):
            return first
        cause = {"code": "context_length_exceeded", "message": error.message}
        response = {"object": "response", "status": "failed", "error": cause, "output": []}
        return first + named_event({"type": "response.failed", "sequence_number": 1, "response": response})
