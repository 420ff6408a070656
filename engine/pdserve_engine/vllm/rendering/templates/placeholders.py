"""Keeps text that spells a model's placeholder for media from taking an item's place.

Such text gets a break after its first character, so that neither the tokenizer nor the media processor knows it. The
break's tokens are taken out once the media has been placed, which leaves the caller's text in ordinary tokens.
"""

import contextlib
import re
from bisect import bisect
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any, TypeVar

import msgspec
from vllm.model_executor.model_loader.utils import get_model_cls
from vllm.multimodal.processing.processor import iter_token_matches

from pdserve_engine.errors import invalid
from pdserve_engine.vllm.rendering.templates.mends import Message, parts_of, text_of

T = TypeVar("T")

# Unicode reserves these characters for a program's own use, so no vocabulary joins one to its neighbours.
_BREAKS = tuple(map(chr, range(0xFDD0, 0xFDF0)))
_SHORTEST_TOKEN = 3
_MODALITIES = ("image", "video", "audio")


def _spellings(renderer: Any) -> Iterator[str]:
    """What vLLM writes for an item, and what the model's processor looks for."""
    if not (processor := renderer.mm_processor):
        return
    model = get_model_cls(renderer.model_config)
    for modality in _MODALITIES:
        with contextlib.suppress(ValueError):  # The model does not have this modality.
            yield model.get_placeholder_str(modality, 1) or ""
    for modality in processor.info.supported_mm_limits:
        yield processor.dummy_inputs.get_dummy_text({modality: 1})


def _either(patterns: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(sorted(set(patterns), key=lambda pattern: (-len(pattern), pattern))))


def _for_any_item(spelling: str) -> str:
    """A pattern that matches this placeholder with any number in it, since some models number their placeholders."""
    return re.sub(r"\d+", r"\\d+", re.escape(spelling))


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


class Placeholders:
    """One model's placeholders for media. For a model that takes no media there are none, and the object is false."""

    def __init__(self, renderer: Any) -> None:
        self._tokenizer = renderer.get_tokenizer()
        spellings = {spelling.strip() for spelling in _spellings(renderer)} - {""}
        added = [token for token in self._tokenizer.get_added_vocab() if len(token.strip()) >= _SHORTEST_TOKEN]
        pieces = [
            piece
            for spelling in spellings
            for piece in [token for token in added if token in spelling] or spelling.splitlines()
        ]
        self._whole, self._pieces = (_either(map(_for_any_item, each)) for each in (spellings, pieces))

    def __bool__(self) -> bool:
        return bool(self._pieces.pattern)

    def _split(self, message: Message) -> Iterator[int]:
        """The places of the parts that begin a placeholder which later parts finish, once a template joins them."""
        texts = [text_of(part).strip() for part in parts_of(message)]
        ends = list(accumulate(map(len, texts)))
        for found in self._pieces.finditer("".join(texts)) if len(texts) > 1 else ():
            if ends[place := bisect(ends, found.start())] < found.end():
                yield place

    def break_for(self, messages: list[Message], others: Any) -> str | None:
        """A break character that these do not contain, or None if no text in them spells a placeholder."""
        if not (self._pieces.search(text := _json((messages, others))) or any([*self._split(m)] for m in messages)):
            return None
        if not (unused := [each for each in _BREAKS if each not in text]):
            raise invalid("text that spells a media placeholder cannot come with all of U+FDD0 to U+FDEF", "messages")
        return unused[0]

    def are_placed_by_hand(self, message: Message) -> bool:
        """Whether the message has media, and no more placeholders than items."""
        parts = parts_of(message)
        items = sum(isinstance(part, dict) and "uuid" in part for part in parts)
        return 0 < sum(len(self._whole.findall(text_of(part))) for part in parts) <= items

    def broken(self, value: T, mark: str) -> T:
        result: T = msgspec.json.decode(self._pieces.sub(lambda found: found[0][0] + mark + found[0][1:], _json(value)))
        return result

    def broken_message(self, message: Message, mark: str) -> Message:
        message = self.broken(message, mark)
        for place in list(self._split(message)):
            body = (text := text_of(message["content"][place])).rstrip()
            message["content"][place] = {"type": "text", "text": body + mark + text[len(body) :]}
        return message

    def restore(self, prompt: dict[str, Any], mark: str) -> None:
        """Takes the breaks out of the engine's input, and moves its media to match."""
        run = self._tokenizer.encode(f"a{mark}a", add_special_tokens=False)[1:-1]
        given = prompt["prompt_token_ids"]
        starts = [match.start_idx for match in iter_token_matches(given, run)]
        bounds = list(zip([0, *(start + len(run) for start in starts)], [*starts, len(given)], strict=True))
        prompt["prompt_token_ids"] = [token for start, end in bounds for token in given[start:end]]
        if offsets := prompt.get("prompt_token_offsets"):  # Each break was one character of the text.
            prompt["prompt_token_offsets"] = [
                tuple(max(0, place - count) for place in pair)
                for count, (start, end) in enumerate(bounds)
                for pair in offsets[start:end]
            ]
        if "prompt" in prompt:
            prompt["prompt"] = prompt["prompt"].replace(mark, "")
        if places := prompt.get("mm_placeholders"):
            prompt["mm_placeholders"] = {
                modality: [replace(each, offset=each.offset - len(run) * bisect(starts, each.offset)) for each in found]
                for modality, found in places.items()
            }
