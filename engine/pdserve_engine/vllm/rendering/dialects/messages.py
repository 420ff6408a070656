"""`/v1/messages` and its `count_tokens`. As in vLLM, each body becomes a chat request."""

from collections.abc import Iterator
from typing import Any

import msgspec
from vllm.entrypoints.anthropic import protocol

from pdserve_engine.errors import invalid
from pdserve_engine.requests.bodies import take_media, unknown_fields
from pdserve_engine.requests.outlines import MessageOutline
from pdserve_engine.types import Inspected, Reading, Request
from pdserve_engine.vllm.compat import releases
from pdserve_engine.vllm.compat.anthropic import Converter
from pdserve_engine.vllm.rendering.dialects.chat import ChatReader
from pdserve_engine.vllm.rendering.dialects.content import blocks
from pdserve_engine.vllm.rendering.dialects.reader import Reader, Rendered, Serving, paced, validate

_NAMES = {
    "max_completion_tokens": "max_tokens",
    "stop": "stop_sequences",
    "structured_outputs": "output_config",
    "response_format": "output_config",
    "thinking_token_budget": "thinking",
}


def _continue_answer(body: Any) -> None:
    """Has the model go on with the assistant's last turn, as the Messages API does. vLLM would start a new turn."""
    last = body.messages[-1]
    if last.get("tool_calls"):
        return
    if isinstance(content := last.get("content"), Iterator):
        content = last["content"] = list(content)
    if not (content or last.get("reasoning")):
        body.messages.pop()
    elif content and (isinstance(content, str) or content[-1]["type"] == "text"):
        body.continue_final_message, body.add_generation_prompt = True, False


class MessagesReader(ChatReader):
    kind: Any = protocol.AnthropicMessagesRequest

    def __init__(self, serving: Serving) -> None:
        super().__init__(serving)
        self._converter = Converter(serving.online, serving.args.anthropic_disabled_thinking_effort)

    async def read(self, request: Request) -> Reading:
        def check() -> tuple[list[str], Any]:
            return blocks.rewrite(request.fields), validate(self.kind, request.fields)

        unread, given = await paced(request.fields, check)
        effort = await self._converter.disabled_effort(given)

        def convert() -> Reading:
            body = self._converter.convert(given, effort)
            if given.messages and given.messages[-1].role == "assistant":
                _continue_answer(body)
            if not body.messages:
                raise invalid("messages must have at least one message with some content", "messages")
            ignored = [*unknown_fields(request.fields, self.kind.model_fields), *unread]
            return Reading(request, body, take_media(body.messages), ignored, _NAMES)

        return await paced(request.fields, convert)

    def reply(self, reading: Reading, rendered: Rendered, params: Any) -> MessageOutline:
        details = self.serving.args.enable_prompt_tokens_details
        return MessageOutline(details, details and releases.installed().early_cache_usage)


class CountTokensReader(MessagesReader):
    kind = protocol.AnthropicCountTokensRequest

    async def render(self, reading: Reading) -> Rendered:
        return await Reader.render(self, reading)

    async def inspect(self, reading: Reading) -> Inspected:
        token_ids = (await super().inspect(reading)).token_ids
        count = {"input_tokens": len(token_ids), "context_management": {"original_input_tokens": len(token_ids)}}
        return Inspected(token_ids, msgspec.json.encode(count))
