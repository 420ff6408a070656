"""gpt-oss has no chat template. vLLM writes its prompts itself, from a message's text parts alone."""

from collections.abc import Sequence
from typing import Any

from pdserve_engine.errors import invalid
from pdserve_engine.requests.bodies import Json, text_part
from pdserve_engine.types import Media

_TEXT_KEYS = {"text": "text", "thinking": "thinking", "tool_reference": "name"}


def check(media: Sequence[Media], continues: bool, param: str) -> None:
    if media:
        raise invalid(f"gpt-oss takes no {media[0].modality} parts, only text", param)
    if continues:
        raise invalid("gpt-oss cannot continue the assistant's last message: end with a user's or a tool's", param)


def _text(part: Any) -> str:
    return part if isinstance(part, str) else str(part.get(_TEXT_KEYS.get(part.get("type"), "text")) or "")


def as_text(messages: list[Json]) -> list[Json]:
    """Turns each message's parts into text parts, and drops empty ones. vLLM drops an answer that starts with one."""
    return [
        message | {"content": [text_part(text) for text in map(_text, content) if text]}
        if isinstance(content := message.get("content"), list)
        else message
        for message in messages
    ]
