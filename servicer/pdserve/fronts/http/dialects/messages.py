"""Anthropic's Messages API."""

import secrets
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec.json import encode

from pdserve.contract import errors
from pdserve.fronts.http.dialects.dialect import Dialect, Json
from pdserve.fronts.http.dialects.parts import AnswerPart, PartWriter, named_event, parts_of
from pdserve.router.request.outbox import Batch
from pdserve_engine.errors import ServeError
from pdserve_engine.requests.outlines import MessageOutline
from pdserve_engine.requests.overflow import Overflow
from pdserve_proto.v1 import inference_pb2 as pb

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
# The type of a part's deltas, and the field that has their text.
_DELTAS = {
    "reasoning": (b"thinking_delta", b"thinking"),
    "text": (b"text_delta", b"text"),
    "call": (b"input_json_delta", b"partial_json"),
}
_DELTA_EVENT = (
    b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":{"type":"%b","%b":%b}}\n\n'
)


def _signature() -> str:
    """Clients want a signature on each thinking block, and send it back. Nothing checks it."""
    return secrets.token_hex(16)


def _block(part: AnswerPart, text: str) -> Json:
    if part.kind == "call":
        return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": msgspec.Raw(text or "{}")}
    return {"type": "thinking", "thinking": text} if part.kind == "reasoning" else {"type": "text", "text": text}


def _stop(answer: pb.ChoiceDelta, calls: Sequence[AnswerPart]) -> Json:
    """The fields that say why a message ended. A call that was cut short is no `tool_use`, or clients would run it."""
    if answer.finish_reason == pb.FINISH_REASON_LENGTH:
        reason = "max_tokens"
    elif answer.finish_reason == pb.FINISH_REASON_REPETITION:
        reason = None
    elif answer.HasField("stop_string") and not (calls and calls[-1].has_whole_arguments()):
        return {"stop_reason": "stop_sequence", "stop_sequence": answer.stop_string}
    else:
        reason = "tool_use" if calls else "end_turn"
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(usage: pb.Usage, output_tokens: int, with_cache: bool) -> Json:
    if not with_cache:
        return {"input_tokens": usage.prompt_tokens, "output_tokens": output_tokens}
    return {
        "input_tokens": max(0, usage.prompt_tokens - usage.cached_tokens - usage.created_cache_tokens),
        "output_tokens": output_tokens,
        "cache_creation_input_tokens": usage.created_cache_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
    }


class MessageWriter(PartWriter):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._outline = msgspec.json.decode(self.reply.answers[0].prompt.reply_json, type=MessageOutline)
        self._head = {"id": "chatcmpl-" + self.request_id, "type": "message", "role": "assistant", "model": self.model}

    def _final_usage(self) -> Json:
        usage = self.reply.usage()
        return _usage(usage, usage.completion_tokens, self._outline.cache_usage)

    def whole(self, batch: Batch) -> Iterator[bytes]:
        ((_, answer),) = batch
        parts = parts_of(answer)
        was_cut = answer.finish_reason == pb.FINISH_REASON_LENGTH or answer.HasField("stop_string")
        for part in parts:
            # A block's input has to be an object. Anything else is shown as the text that it is.
            if part.kind == "call" and (part.text or was_cut) and not part.has_whole_arguments():
                part.kind = "text"
        content = [
            _block(part, part.text) | ({"signature": _signature()} if part.kind == "reasoning" else {})
            for part in parts
            if part.text or part.kind == "call"
        ]
        stop = _stop(answer, [part for part in parts if part.kind == "call"])
        yield encode(
            {
                **self._head,
                "content": content or [{"type": "text", "text": ""}],
                **{name: value for name, value in stop.items() if value is not None},
                "usage": self._final_usage(),
            }
        )

    def reply_start(self) -> Iterator[bytes]:
        usage = _usage(self.reply.usage(), 0, self._outline.cache_usage_at_start)
        message: Json = {**self._head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield named_event({"type": "message_start", "message": message})

    def part_start(self, part: AnswerPart) -> Iterator[bytes]:
        yield named_event({"type": "content_block_start", "index": part.index, "content_block": _block(part, "")})

    def part_delta(self, part: AnswerPart, text: str, positions: Sequence[pb.TokenLogprobs] = ()) -> Iterator[bytes]:
        yield self.quick_part_delta(part, text)

    def quick_part_delta(self, part: AnswerPart, text: str) -> bytes:
        kind, field = _DELTAS[part.kind]
        return _DELTA_EVENT % (part.index, kind, field, encode(text))

    def part_end(self, part: AnswerPart, is_last: bool) -> Iterator[bytes]:
        if part.kind == "reasoning":
            yield _DELTA_EVENT % (part.index, b"signature_delta", b"signature", encode(_signature()))
        yield named_event({"type": "content_block_stop", "index": part.index})

    def reply_end(self) -> Iterator[bytes]:
        stop = _stop(self.last, [part for part in self.parts if part.kind == "call"])
        yield named_event({"type": "message_delta", "delta": stop, "usage": self._final_usage()})
        yield named_event({"type": "message_stop"})


class Messages(Dialect):
    """Gives errors in Anthropic's form."""

    def error(self, error: ServeError) -> Json:
        status = errors.RULES[error.kind].http_status
        kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
        message = errors.to_proto(error).message
        if over := Overflow.of(error):  # Claude Code compacts on Anthropic's own words, by the gap between the numbers.
            message += f" (prompt is too long: {over.tokens} tokens > {min(over.context, over.tokens - 1)} maximum)"
        return {"type": "error", "error": {"type": kind, "message": message}}

    def stream_error(self, error: ServeError) -> bytes:
        return named_event(self.error(error))
