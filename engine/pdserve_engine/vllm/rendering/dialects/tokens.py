"""The dialects that generate nothing. vLLM's own handlers write their replies."""

import asyncio
from collections.abc import Iterable
from typing import Any

import msgspec
from vllm.entrypoints.openai.models.serving import OpenAIModelRegistry
from vllm.entrypoints.scale_out.render.serving import ServingRender
from vllm.entrypoints.serve.tokenize import protocol

from pdserve_engine.requests.bodies import unknown_fields
from pdserve_engine.types import Inspected, Reading, Request
from pdserve_engine.vllm.compat import renderers
from pdserve_engine.vllm.rendering.dialects.chat import ChatReader, read_messages
from pdserve_engine.vllm.rendering.dialects.completions import validate_with_tokens
from pdserve_engine.vllm.rendering.dialects.reader import Reader, Rendered, Serving, paced, unwrap

_QUICK_TOKENS = 4096


def _any_model(body: Any) -> Any:
    """The body without its model's name, which the worker has resolved already."""
    return body.model_copy(update={"model": None})


async def _inspected(token_ids: list[int], reply: Any) -> Inspected:
    def write() -> Inspected:
        return Inspected(token_ids, msgspec.json.encode(reply.model_dump()))

    return write() if len(token_ids) < _QUICK_TOKENS else await asyncio.to_thread(write)


def _read(request: Request, kind: Any) -> Reading:
    body = validate_with_tokens(kind, request.fields, "tokens")
    return Reading(request, body, ignored=unknown_fields(request.fields, kind.model_fields))


class TokenizeReader(Reader):
    def __init__(self, serving: Serving) -> None:
        super().__init__(serving)
        self.handler = renderers.tokenization(serving.online)

    async def read(self, request: Request) -> Reading:
        if "messages" in request.fields and "prompt" not in request.fields:
            return await paced(request.fields, lambda: read_messages(request, protocol.TokenizeChatRequest))
        return _read(request, protocol.TokenizeCompletionRequest)

    def messages(self, body: Any) -> Iterable[Any]:
        return body.messages if isinstance(body, protocol.TokenizeChatRequest) else ()

    async def inspect(self, reading: Reading) -> Inspected:
        reply = unwrap(await self.handler.create_tokenize(_any_model(reading.body), None))
        return await _inspected(reply.tokens, reply)


class DetokenizeReader(TokenizeReader):
    async def read(self, request: Request) -> Reading:
        return await paced(request.fields, lambda: _read(request, protocol.DetokenizeRequest))

    async def inspect(self, reading: Reading) -> Inspected:
        return await _inspected([], unwrap(await self.handler.create_detokenize(_any_model(reading.body), None)))


class ChatRenderReader(ChatReader):
    """Reads and answers a `/v1/chat/completions/render` body."""

    shows_tensors = True

    def __init__(self, serving: Serving) -> None:
        super().__init__(serving)
        self._handler = ServingRender(OpenAIModelRegistry(serving.online.model_config, []), serving.online)

    async def render(self, reading: Reading) -> Rendered:
        return await Reader.render(self, reading)

    async def inspect(self, reading: Reading) -> Inspected:
        reply = unwrap(await self._handler.render_chat_request(_any_model(reading.body)))
        reply.model = reading.body.model
        return await _inspected(reply.token_ids, reply)
