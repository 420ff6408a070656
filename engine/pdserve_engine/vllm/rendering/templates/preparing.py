"""Prepares each conversation on its way into vLLM's renderer, whichever dialect it came in."""

import json
from dataclasses import replace
from typing import Any

import msgspec
from vllm.utils.mistral import is_mistral_tokenizer

from pdserve_engine.vllm.rendering.templates.coverage import Coverage
from pdserve_engine.vllm.rendering.templates.mends import Message
from pdserve_engine.vllm.rendering.templates.placeholders import Placeholders


def _read_arguments(message: Message) -> None:
    """Parses each earlier call's arguments into an object. vLLM would give the template {} for any other form."""
    message["tool_calls"] = list(message["tool_calls"])
    for function in (call.get("function") or {} for call in message["tool_calls"]):
        if isinstance(text := function.get("arguments"), str) and text.strip() not in ("", "null"):
            try:
                value = json.loads(text)
            except (ValueError, RecursionError):
                value = None
            function["arguments"] = value if isinstance(value, dict) else {"arguments": text}


class _Preparer:
    def __init__(self, renderer: Any, template: str | None) -> None:
        self._render = renderer.render_chat_async
        self._template = template
        self._coverage = Coverage(renderer)
        # mistral_common never reads text as a special token.
        self._placeholders = None if is_mistral_tokenizer(renderer.tokenizer) else Placeholders(renderer)

    async def __call__(self, conversations: list[list[Message]], params: Any, *rest: Any, **named: Any) -> Any:
        (messages,) = conversations
        for message in messages:
            if message.get("tool_calls"):
                _read_arguments(message)
        # A caller that sends its own template has chosen what that leaves out, so it is not checked.
        if params.get_apply_chat_template_kwargs().get("chat_template") in (None, self._template):
            messages = await self._coverage.whole(messages, params)
        placeholders, options = self._placeholders, params.chat_template_kwargs
        texts = {name: options[name] for name in ("tools", "documents") if options.get(name)}
        if not placeholders or not (mark := placeholders.break_for(messages, texts)):
            return await self._render([messages], params, *rest, **named)

        # With a template that takes only strings, typing an item's placeholder is vLLM's way to say where it stands.
        by_hand = list(map(placeholders.are_placed_by_hand, messages))
        if any(by_hand) and await self._coverage.takes_parts(messages, params):
            by_hand = [False] * len(messages)
        paired = zip(messages, by_hand, strict=True)
        messages = [each if kept else placeholders.broken_message(each, mark) for each, kept in paired]
        params = replace(params, chat_template_kwargs=options | placeholders.broken(texts, mark))
        conversations, prompts = await self._render([messages], params, *rest, **named)
        placeholders.restore(prompts[0], mark)
        return msgspec.json.decode(msgspec.json.encode(conversations).replace(mark.encode(), b"")), prompts


def take_over(renderer: Any, template: str | None) -> None:
    """Has the renderer prepare each conversation first. `template` is the worker's `--chat-template`."""
    renderer.render_chat_async = _Preparer(renderer, template)
