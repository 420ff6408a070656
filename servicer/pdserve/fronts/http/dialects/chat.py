"""OpenAI's Chat Completions API."""

from pdserve.fronts.http.dialects import logprobs, pieces
from pdserve.fronts.http.dialects.dialect import Json
from pdserve.fronts.http.dialects.replies import ChoicesWriter, prompt_logprobs
from pdserve_proto.v1 import inference_pb2 as pb

_MESSAGE_NULLS = dict.fromkeys(("content", "refusal", "annotations", "audio", "function_call", "reasoning"))


class ChatWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def opening(self, index: int) -> Json:
        delta = {"role": self.shape.role, "content": ""}
        return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}

    def extra_fields(self) -> Json:
        prompt = self.reply.answers[0].prompt
        token_ids = list(prompt.token_ids) if self.shape.prompt_token_ids else None
        extra_fields = {"prompt_token_ids": token_ids, "prompt_text": self.shape.prompt_text}
        return extra_fields if self.streamed else {"prompt_logprobs": prompt_logprobs(prompt), **extra_fields}

    def prompt_details(self, usage: pb.Usage) -> Json:
        more = {"created_cache_tokens": usage.created_cache_tokens, "multimodal_tokens": self.shape.media_tokens}
        return super().prompt_details(usage) | more

    def fill_choice(self, choice: Json, number: int, delta: pb.ChoiceDelta, first: bool) -> None:
        text = self.reply.answers[0].prompt.echo + delta.text if first else delta.text
        reasoning, calls = delta.reasoning, delta.tool_calls
        message: Json = {"content": text} if text or not (reasoning or calls) else {}
        if reasoning:
            message["reasoning"] = reasoning
        if calls:
            message["tool_calls"] = [self._call(call) for call in calls]
        if delta.logprobs:
            as_ids = self.shape.tokens_as_ids
            content = pieces.mapped(lambda some: logprobs.for_chat(some, as_ids), delta.logprobs)
            choice["logprobs"] = {"content": content}
        if self.streamed:
            choice["delta"] = message
        else:
            choice["message"] = {"role": self.shape.role, **_MESSAGE_NULLS, **message}

    def _call(self, call: pb.ToolCall) -> Json:
        function = {"name": call.name, "arguments": call.arguments} if call.name else {"arguments": call.arguments}
        fields: Json = {"id": call.id, "type": "function", "function": function} if call.id else {"function": function}
        return {"index": call.index, **fields} if self.streamed else fields
