"""Other forms of a conversation that say the same, for a template that leaves out some of the caller's form."""

from collections.abc import Sequence
from typing import Any

from pdserve_engine.requests.bodies import text_part

Message = dict[str, Any]

_INSTRUCTS = ("system", "developer")


def parts_of(message: Message) -> list[Any]:
    content = message.get("content")
    return content if isinstance(content, list) else [content] if content else []


def text_of(part: Any) -> str:
    """A part's text, or "" for a part that is not text."""
    text: str = part if isinstance(part, str) else (part.get("type") == "text" and part.get("text")) or ""
    return text


def is_reference(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "tool_reference"


def _joined(parts: Sequence[Any], between: str) -> list[Any]:
    """Makes one part of each run of texts."""
    runs: list[Any] = []
    for part in parts:
        if not (text := text_of(part)):
            runs += [part] if isinstance(part, dict) and part.get("type") != "text" else []
        elif runs and isinstance(runs[-1], list):
            runs[-1].append(text)
        else:
            runs.append([text])
    return [text_part(between.join(run)) if isinstance(run, list) else run for run in runs]


def spell_references(messages: list[Message]) -> list[Message]:
    """Replaces each reference to a tool with its name. Few templates know references, and the rest list every tool."""
    return [
        message | {"content": [text_part(str(part.get("name"))) if is_reference(part) else part for part in content]}
        if isinstance(content := message.get("content"), list)
        else message
        for message in messages
    ]


def _join_texts(messages: list[Message]) -> list[Message]:
    """Joins each message's texts, for a template that reads only a message's first part."""
    return [each | {"content": _joined(parts, "\n")} if len(parts := parts_of(each)) > 1 else each for each in messages]


def _gather_instructions(messages: list[Message]) -> list[Message]:
    """Gathers all system messages at the start, for a template that reads one only if it comes first."""
    parts = [part for message in messages if message["role"] in _INSTRUCTS for part in parts_of(message)]
    others = [message for message in messages if message["role"] not in _INSTRUCTS]
    return [{"role": "system", "content": _joined(parts, "\n\n")}, *others] if parts else messages


def _instruct_as_user(messages: list[Message]) -> list[Message]:
    """Moves the system text into the first user message, for a template that has no system role."""
    first, *others = _gather_instructions(messages)
    if first["role"] != "system" or not others or others[0]["role"] != "user":
        return messages
    return [others[0] | {"content": _joined([*parts_of(first), *parts_of(others[0])], "\n\n")}, *others[1:]]


def _speak_before_calling(messages: list[Message]) -> list[Message]:
    """Splits a message into its text and its calls, for a template that writes only one of the two."""
    made = []
    for message in messages:
        if message.get("tool_calls") and parts_of(message):
            made.append({key: value for key, value in message.items() if key != "tool_calls"})
            message = {"role": message["role"], "content": "", "tool_calls": message["tool_calls"]}
        made.append(message)
    return made


IN_ORDER = (spell_references, _join_texts, _gather_instructions, _instruct_as_user, _speak_before_calling)
