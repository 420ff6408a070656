"""What chat and completions share: OpenAI's replies with choices, streamed or whole."""

import abc
import time
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from msgspec.json import encode

from pdserve.contract import deltas, validation
from pdserve.fronts.http.dialects import logprobs, pieces
from pdserve.fronts.http.dialects.body import Body
from pdserve.fronts.http.dialects.dialect import Dialect, Json, Writer, event
from pdserve.router.request.outbox import Batch
from pdserve.router.router import Reply
from pdserve_engine.requests.outlines import ReplyShape
from pdserve_proto.v1 import inference_pb2 as pb

_FINISH = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
    pb.FINISH_REASON_REPETITION: "repetition",
}
_DONE = b"data: [DONE]\n\n"
_SHAPE = msgspec.json.Decoder(ReplyShape)
_INT32 = Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)]
# `vllm serve` has these in every whole reply, in some release that we support.
_NULLS = dict.fromkeys(("service_tier", "kv_transfer_params", "ec_transfer_params", "metrics"))
_CHOICE_NULLS = dict.fromkeys(("token_ids", "routed_experts", "weight_versions"))


def prompt_logprobs(prompt: pb.PromptInfo) -> Any:
    return pieces.mapped(logprobs.for_prompt, prompt.logprobs) if prompt.logprobs else None


def _counts(prompt_tokens: int, completion_tokens: int) -> Json:
    total = prompt_tokens + completion_tokens
    return {"prompt_tokens": prompt_tokens, "total_tokens": total, "completion_tokens": completion_tokens}


def _without_nulls(fields: Json) -> Json:
    kept = {name: value for name, value in fields.items() if value is not None}
    return {name: _without_nulls(value) if isinstance(value, dict) else value for name, value in kept.items()}


class ChoicesDialect(Dialect):
    """An API whose request may ask for several choices."""

    def choices(self, body: Body) -> int:
        return body.get("n", _INT32, 1)


class ChoicesWriter(Writer):
    """Writes the reply to a chat or a completion, as chunks or whole."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, dialect: Dialect, reply: Reply, request_id: str, model: str) -> None:
        super().__init__(dialect, reply, request_id, model)
        begun = next(answer for answer in reply.answers if answer.plan)
        self.shape = _SHAPE.decode(begun.prompt.reply_json)
        self._n = validation.choice_count(begun.request)
        self._head = {
            "id": self.id_prefix + request_id,
            "object": self.chunk_object if self.streamed else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._fingerprint = {"system_fingerprint": self.shape.fingerprint}
        self._sent: dict[int, int] = {}
        # Most chunks differ only in their text. These are the bytes before and after it, for each choice.
        self._text_only: dict[int, list[bytes]] = {}

    def whole(self, batch: Batch) -> Iterator[bytes]:
        choices = pieces.array(_CHOICE_NULLS | self._choice(number, delta, first=True) for number, delta in batch)
        fields = {**self._head, "choices": choices, **self._fingerprint, "usage": self._usage()}
        return pieces.encoded({**fields, **self.extra_fields(), **_NULLS})

    def chunks(self, batch: Batch) -> Iterator[bytes]:
        for number, delta in batch:
            yield from self._chunk(number, delta)

    def quick_chunk(self, number: int, delta: deltas.AnyDelta) -> bytes | None:
        """Declines a choice's first delta, whose chunk may carry the whole prompt."""
        index = number * self._n + delta.index
        template = self._text_only.get(index)
        if template and not (delta.finish_reason or delta.reasoning or delta.tool_calls):
            return encode(delta.text).join(template)
        return b"".join(self._chunk(number, deltas.as_proto(delta))) if index in self._sent else None

    def end(self) -> Iterator[bytes]:
        if self.shape.final_usage:
            yield event(_without_nulls({**self._head, "choices": [], "usage": self._usage(), **self._fingerprint}))
        yield _DONE

    def _usage(self) -> Json:
        usage = self.reply.usage()
        reasoning = {"reasoning_tokens": usage.reasoning_tokens} if usage.HasField("reasoning_tokens") else None
        return {
            **_counts(usage.prompt_tokens, usage.completion_tokens),
            "prompt_tokens_details": self.prompt_details(usage) if self.shape.prompt_details else None,
            "completion_tokens_details": reasoning,
        }

    def _chunk(self, number: int, delta: pb.ChoiceDelta) -> Iterator[bytes]:
        index, shape = number * self._n + delta.index, self.shape
        first = index not in self._sent
        if first:
            self._sent[index] = 0
            if choice := self.opening(delta.index):
                yield from self._event(choice, number, index, self.extra_fields())
            if not (shape.running_usage or shape.token_ids or shape.logprobs):
                blank = self._choice(number, pb.ChoiceDelta(index=delta.index), first=False)
                self._text_only[index] = b"".join(self._event(blank, number, index)).rsplit(b'""', 1)
        self._sent[index] += len(delta.token_ids)
        last = delta.finish_reason and shape.fingerprint and not shape.final_usage
        yield from self._event(self._choice(number, delta, first), number, index, self._fingerprint if last else None)

    def _event(self, choice: Json, number: int, index: int, extras: Json | None = None) -> Iterator[bytes]:
        if self.shape.running_usage:
            usage = _counts(self.reply.answers[number].usage.prompt_tokens, self._sent[index])
            extras = {**(extras or {}), "usage": usage}
        return pieces.encoded({**self._head, "choices": [choice], **(extras or {})}, b"data: ", b"\n\n")

    def _choice(self, number: int, delta: pb.ChoiceDelta, first: bool) -> Json:
        choice: Json = {"index": number * self._n + delta.index, "logprobs": None, "finish_reason": None}
        self.fill_choice(choice, number, delta, first)
        if delta.finish_reason:
            reason = delta.WhichOneof("stop_reason")
            choice["finish_reason"] = _FINISH[delta.finish_reason]
            choice["stop_reason"] = getattr(delta, reason) if reason else None
        if self.shape.token_ids:
            choice["token_ids"] = list(delta.token_ids)
        return choice

    @abc.abstractmethod
    def fill_choice(self, choice: Json, number: int, delta: pb.ChoiceDelta, first: bool) -> None:
        """Adds the delta's content to its choice."""

    def prompt_details(self, usage: pb.Usage) -> Json:
        return {"cached_tokens": usage.cached_tokens, "created_cache_tokens": None, "multimodal_tokens": None}

    def opening(self, index: int) -> Json | None:
        """The choice to stream before a choice's first delta, if the API has such a chunk."""
        return None

    def extra_fields(self) -> Json:
        """More fields of a whole reply, or of an opening chunk."""
        return {}
