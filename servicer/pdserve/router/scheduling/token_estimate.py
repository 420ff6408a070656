"""Guesses a prompt's length in tokens before any worker has seen it. The router has no tokenizer."""

import math
from collections.abc import Iterable
from typing import NamedTuple, Self

from pdserve.contract import validation
from pdserve.router.scheduling import prefix_hashes
from pdserve.router.scheduling.prefix_hashes import PrefixHashes
from pdserve_proto.v1 import inference_pb2 as pb

# A guess that is too high costs little, since prefill soon corrects it. So rates rise at once, and fall by this much.
_FALL = 0.25
# What a chat template adds, and a message's share of it.
_TEMPLATE_TOKENS, _MESSAGE_TOKENS = 32, 8
# A shorter text teaches nothing, since most of its tokens are the template's.
_TELLING_BYTES = 256
_USUAL_BYTES_PER_TOKEN, _USUAL_ITEM_TOKENS = 4, 1000


class PromptMediaIds(NamedTuple):
    named: tuple[str, ...] = ()
    """The ids that come with no source."""
    brought: tuple[str, ...] = ()
    cache_salt: str = ""
    in_order: tuple[str, ...] = ()

    @classmethod
    def of(cls, media: Iterable[tuple[str, bool]], cache_salt: str) -> Self:
        """`media` has each item's uuid, and whether the item has a source."""
        items = [item for item in media if item[0]]
        brought = {uuid: None for uuid, has_source in items if has_source}
        named = {uuid: None for uuid, _ in items if uuid not in brought}
        return cls(tuple(named), tuple(brought), cache_salt, tuple(uuid for uuid, _ in items))


class PromptSummary(NamedTuple):
    """What the router can tell of a prompt without rendering it."""

    tokens: int
    """The token ids that the caller gave."""
    text_bytes: int = 0
    media_items: int = 0
    template_tokens: int = 0
    ids: PromptMediaIds = PromptMediaIds()
    keyed: bool = False
    """The caller gave a `prompt_cache_key`."""
    hashes: PrefixHashes = PrefixHashes()

    def also_known_as(self, other: "PromptSummary") -> Self:
        aliases = () if other.hashes == self.hashes else other.hashes.values(with_media=True)
        return self._replace(hashes=self.hashes._replace(aliases=aliases))

    @property
    def rough_tokens(self) -> int:
        """A guess that holds for no model in particular."""
        return self.tokens + self.text_bytes // _USUAL_BYTES_PER_TOKEN + self.media_items * _USUAL_ITEM_TOKENS

    @classmethod
    def of(cls, request: pb.GenerateRequest) -> Self:
        """The summary of a gRPC request. HTTP bodies get theirs as the fronts peek at them."""
        return cls._count(request)._replace(keyed=bool(request.prompt_cache_key), hashes=prefix_hashes.of(request))

    @classmethod
    def _count(cls, request: pb.GenerateRequest) -> Self:
        if not request.HasField("chat"):
            return cls(len(request.token_ids.ids), len(request.text.encode()))
        media = [item for _, item in validation.media_parts(request)]
        text_bytes = request.chat.ByteSize() - sum(item.ByteSize() for item in media)
        ids = PromptMediaIds.of(((item.uuid, item.HasField("source")) for item in media), request.cache_salt)
        return cls.of_chat(len(request.chat.messages), text_bytes, len(media), ids)

    @classmethod
    def of_chat(cls, messages: int, text_bytes: int, media_items: int, ids: PromptMediaIds) -> Self:
        return cls(0, text_bytes, media_items, _TEMPLATE_TOKENS + _MESSAGE_TOKENS * messages, ids)


def _follow(rate: float, seen: float) -> float:
    return seen if seen > rate or math.isinf(rate) else rate + (seen - rate) * _FALL


class TokenEstimator:
    """One model's tokens per byte and per media item. They start high."""

    def __init__(self) -> None:
        self._per_byte = 1.0
        self._per_item = math.inf

    def text_tokens(self, summary: PromptSummary) -> int:
        return math.ceil(summary.tokens + summary.template_tokens + summary.text_bytes * self._per_byte)

    def item_tokens(self, summary: PromptSummary, context: int) -> float:
        if math.isinf(self._per_item):  # Guessing the whole context could take all of a worker's room.
            return context / 2 / max(1, summary.media_items)
        return self._per_item

    def tokens(self, summary: PromptSummary, context: int) -> int:
        return min(
            context, self.text_tokens(summary) + math.ceil(summary.media_items * self.item_tokens(summary, context))
        )

    def learn(self, summary: PromptSummary, tokens: int) -> None:
        rest = max(0, tokens - summary.tokens - summary.template_tokens)
        if summary.media_items:
            self._per_item = _follow(
                self._per_item, max(0, rest - summary.text_bytes * self._per_byte) / summary.media_items
            )
        elif summary.text_bytes >= _TELLING_BYTES:
            self._per_byte = _follow(self._per_byte, rest / summary.text_bytes)
