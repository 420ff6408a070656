"""Writes deltas as OpenAI's chat and completion replies, streamed or whole."""

import abc
import time
from typing import Any

from msgspec.json import encode

from pdserve.openai import logprobs, schema
from pdserve.router.outbox import Batch
from pdserve.router.router import Reply
from pdserve_proto.v1 import inference_pb2 as pb

Json = dict[str, Any]

_FINISH = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length", pb.FINISH_REASON_TOOL_CALLS: "tool_calls"}
DONE = b"data: [DONE]\n\n"


def event(payload: Json) -> bytes:
    return b"data: %b\n\n" % encode(payload)


def _usage(usage: pb.Usage) -> Json:
    fields: Json = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
    if usage.HasField("reasoning_tokens"):
        fields["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
    return fields


class Writer(abc.ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: schema.Body, reply: Reply, request_id: str, model: str) -> None:
        self._body = body
        self._reply = reply
        self._n = body.n or 1
        self._head = {
            "id": self.id_prefix + request_id,
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        options = body.stream_options or schema.StreamOptions()
        self._final_usage = bool(options.include_usage)
        self._running_usage = self._final_usage and bool(options.continuous_usage_stats)
        self._sent: dict[int, int] = {}
        self._wants_logprobs = reply.answers[0].request.output.HasField("logprobs")
        # Most chunks differ only in their text. These are the bytes before and after it, for each choice.
        self._text_only: dict[int, list[bytes]] = {}

    def whole(self, batch: Batch) -> bytes:
        choices = [self._choice(number, delta, first=True) for number, delta in batch]
        return encode({**self._head, "choices": choices, "usage": _usage(self._reply.usage()), **self._extras()})

    def chunks(self, batch: Batch) -> bytes:
        return b"".join([self.chunk(number, delta) for number, delta in batch])

    def chunk(self, number: int, delta: pb.ChoiceDelta) -> bytes:
        index = number * self._n + delta.index
        template = self._text_only.get(index)
        if template and not (delta.finish_reason or delta.reasoning or delta.tool_calls):
            return encode(delta.text).join(template)
        first, opening = index not in self._sent, b""
        self._sent.setdefault(index, 0)
        if first:
            if choice := self._opening(delta.index):
                opening = self._event(choice, number, index, self._extras())
            if not (self._running_usage or self._body.return_token_ids or self._wants_logprobs):
                blank = self._choice(number, pb.ChoiceDelta(index=delta.index), first=False)
                self._text_only[index] = self._event(blank, number, index).rsplit(b'""', 1)
        self._sent[index] += len(delta.token_ids)
        return opening + self._event(self._choice(number, delta, first), number, index)

    def end(self) -> bytes:
        usage = {**self._head, "choices": [], "usage": _usage(self._reply.usage())}
        return event(usage) + DONE if self._final_usage else DONE

    def _event(self, choice: Json, number: int, index: int, extras: Json | None = None) -> bytes:
        if self._running_usage:
            so_far = self._reply.answers[number].usage
            usage = pb.Usage(
                prompt_tokens=so_far.prompt_tokens,
                cached_tokens=so_far.cached_tokens,
                completion_tokens=self._sent[index],
            )
            extras = {**(extras or {}), "usage": _usage(usage)}
        return event({**self._head, "choices": [choice], **(extras or {})})

    def _choice(self, number: int, delta: pb.ChoiceDelta, first: bool) -> Json:
        choice: Json = {"index": number * self._n + delta.index, "logprobs": None, "finish_reason": None}
        self._fill(choice, number, delta, first)
        if delta.finish_reason:
            reason = delta.WhichOneof("stop_reason")
            choice["finish_reason"] = _FINISH[delta.finish_reason]
            choice["stop_reason"] = getattr(delta, reason) if reason else None
        if self._body.return_token_ids:
            choice["token_ids"] = list(delta.token_ids)
        return choice

    @abc.abstractmethod
    def _fill(self, choice: Json, number: int, delta: pb.ChoiceDelta, first: bool) -> None: ...

    def _opening(self, index: int) -> Json | None:
        """A chunk that comes before a choice's first."""
        return None

    def _extras(self) -> Json:
        return {}


class ChatWriter(Writer):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _role(self) -> str:
        chat = self._reply.answers[0].request.chat
        opens_turn = (
            chat.add_generation_prompt if chat.HasField("add_generation_prompt") else not chat.continue_final_message
        )
        return "assistant" if opens_turn else chat.messages[-1].role

    def _opening(self, index: int) -> Json:
        return {"index": index, "delta": {"role": self._role(), "content": ""}, "logprobs": None, "finish_reason": None}

    def _extras(self) -> Json:
        prompt, extras = self._reply.answers[0].prompt, {}
        if self._body.return_token_ids:
            extras["prompt_token_ids"] = list(prompt.token_ids)
        return extras | ({"prompt_logprobs": logprobs.for_prompt(prompt)} if prompt.logprobs else {})

    def _fill(self, choice: Json, number: int, delta: pb.ChoiceDelta, first: bool) -> None:
        text = self._reply.answers[0].prompt.echo + delta.text if first else delta.text
        reasoning, calls = delta.reasoning, delta.tool_calls
        message: Json = {"content": text} if text or not (reasoning or calls) else {}
        if reasoning:
            message["reasoning"] = reasoning
        if calls:
            message["tool_calls"] = [self._call(call) for call in calls]
        if delta.logprobs:
            choice["logprobs"] = logprobs.for_chat(delta.logprobs)
        if self._body.stream:
            choice["delta"] = message
        else:
            choice["message"] = {"role": self._role(), "content": None, "refusal": None, **message}

    def _call(self, call: pb.ToolCall) -> Json:
        function = {"name": call.name, "arguments": call.arguments} if call.name else {"arguments": call.arguments}
        fields: Json = {"id": call.id, "type": "function", "function": function} if call.id else {"function": function}
        return {"index": call.index, **fields} if self._body.stream else fields


class CompletionWriter(Writer):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: schema.Body, reply: Reply, request_id: str, model: str) -> None:
        super().__init__(body, reply, request_id, model)
        self._offsets: dict[int, int] = {}

    def _fill(self, choice: Json, number: int, delta: pb.ChoiceDelta, first: bool) -> None:
        prompt = self._reply.answers[number].prompt
        choice["text"] = prompt.echo + delta.text if first else delta.text
        if self._wants_logprobs:
            echoed = prompt.logprobs if first and self._body.echo else ()
            index = choice["index"]
            choice["logprobs"], self._offsets[index] = logprobs.for_completion(
                [*echoed, *delta.logprobs], self._offsets.get(index, 0)
            )
        if first and self._body.return_token_ids:
            choice["prompt_token_ids"] = list(prompt.token_ids)
        if not self._body.stream:
            choice["prompt_logprobs"] = logprobs.for_prompt(prompt)
