"""Finds what a chat template would leave out of a conversation. Templates do that with no error.

The template is tried on a copy that has a short mark in place of each text. A shape of message that has come through
is remembered, so an ordinary request is rendered only once.
"""

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from pdserve_engine.errors import invalid
from pdserve_engine.vllm.rendering.templates import mends
from pdserve_engine.vllm.rendering.templates.mends import Message, parts_of, text_of

# Callers choose roles, and so could make up shapes without end.
_MOST_SHAPES, _ROLE_LENGTH = 4096, 64
_LISTED, _REFERENCED = "zqlistedzq", "zqreferencedzq"
_MARK = re.compile(r"zq(?:\d+|listed)zq")


def _shapes(messages: Sequence[Message]) -> Iterator[Hashable]:
    """Yields each message's shape: all that templates are known to look at when they leave something out."""
    roles = [message["role"][:_ROLE_LENGTH] for message in messages]
    last_question = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
    for index, message in enumerate(messages):
        parts = parts_of(message)
        texts, calls = sum(bool(text_of(part).strip()) for part in parts), len(message.get("tool_calls") or ())
        place = (roles[index - 1] if index else None, index < last_question, index == len(messages) - 1)
        yield roles[index], place, min(texts, 2), min(calls, 2), any(map(mends.is_reference, parts))


class _Marked:
    """A conversation and its template's arguments, with marks for text and without media."""

    def __init__(self, messages: Sequence[Message], params: Any) -> None:
        self._marks: dict[str, str] = {}
        self._has_reference = False
        self.messages = [self._message(message) for message in messages]
        options = dict(params.chat_template_kwargs)
        if options.get("tools"):
            schema = {"type": "object", "properties": {}}
            functions = ({"name": name, "description": "x", "parameters": schema} for name in (_LISTED, _REFERENCED))
            options["tools"] = [{"type": "function", "function": function} for function in functions]
            if params.tool_choice != "none":
                self._marks[_LISTED] = "tools"
        if isinstance(documents := options.get("documents"), list) and documents and isinstance(documents[0], dict):
            options["documents"] = [dict.fromkeys(documents[0], self._mark("documents"))]
        self.params = replace(params, chat_template_kwargs=options)

    def _mark(self, what: str) -> str:
        self._marks[mark := f"zq{len(self._marks)}zq"] = what
        return mark

    def _message(self, message: Message) -> Message:
        where, parts = f"a message with the role {message['role'][:_ROLE_LENGTH]!r}", []
        for part in parts_of(message):
            if mends.is_reference(part):
                self._has_reference = True
                parts.append({"type": "tool_reference", "name": _REFERENCED})
            elif text_of(part).strip():
                parts.append({"type": "text", "text": self._mark(f"the text of {where}")})
        marked = dict(message)
        if isinstance(content := message.get("content"), list):
            marked["content"] = parts or ("x" if content else "")
        elif parts:
            marked["content"] = parts[0]["text"]
        if calls := message.get("tool_calls"):
            names = [self._mark(f"the tool_calls of {where}") for _ in calls]
            functions = [{"function": {"name": name, "arguments": "{}"}} for name in names]
            marked["tool_calls"] = [call | function for call, function in zip(calls, functions, strict=True)]
        return marked

    def missing_from(self, prompt: str) -> list[str]:
        found = set(_MARK.findall(prompt))
        missing = [what for mark, what in self._marks.items() if mark not in found]
        # A template lists both tools or neither, and writes the one that is referred to once more.
        if self._has_reference and prompt.count(_REFERENCED) <= prompt.count(_LISTED):
            missing.append("a tool_reference")
        return missing


class Coverage:
    def __init__(self, renderer: Any) -> None:
        self._renderer = renderer
        self._kept: set[Hashable] = set()

    async def whole(self, messages: list[Message], params: Any) -> list[Message]:
        """The messages in a form that the template keeps all of. Refuses them if there is none."""
        options = params.chat_template_kwargs
        # A model may have another template for requests with tools.
        given = (bool(options.get("tools")), params.tool_choice == "none", bool(options.get("documents")))
        shapes: set[Hashable] = {(given, shape) for shape in _shapes(messages)}
        if shapes <= self._kept:
            return messages
        missing = await self._missing(messages, params)
        if missing == []:
            self._kept = shapes | self._kept if len(self._kept) < _MOST_SHAPES else shapes
        elif missing is None and (spelled := mends.spell_references(messages)) != messages:
            messages, missing = spelled, await self._missing(spelled, params)
        for mend in mends.IN_ORDER:
            if missing and (mended := mend(messages)) != messages:
                left = await self._missing(mended, params)
                if left is not None and len(left) < len(missing):
                    messages, missing = mended, left
        if missing:
            param = missing[0] if missing[0] in ("tools", "documents") else "messages"
            advice = "leave it out too, or give the workers a --chat-template that has a place for it"
            raise invalid(f"this model's chat template leaves out {missing[0]}: {advice}", param)
        return messages

    async def _missing(self, messages: Sequence[Message], params: Any) -> list[str] | None:
        """What the template leaves out. None if it rejects the conversation, as it then will the real one too."""
        marked = _Marked(messages, params)
        try:
            _, prompt = await self._renderer.render_messages_async(marked.messages, marked.params)
        except Exception:  # noqa: BLE001  Templates and their libraries raise all kinds.
            return None
        text = prompt.get("prompt") or self._renderer.get_tokenizer().decode(prompt["prompt_token_ids"])
        return marked.missing_from(text)

    async def takes_parts(self, messages: Sequence[Message], params: Any) -> bool:
        """Whether the template gets a message's parts, or one string in which vLLM has placed the media."""
        marked = _Marked(messages, params)
        conversation, _ = await self._renderer.render_messages_async(marked.messages, marked.params)
        return any(isinstance(message.get("content"), list) for message in conversation)
