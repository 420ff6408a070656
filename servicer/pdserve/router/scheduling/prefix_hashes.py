"""Hashes of a prompt's beginnings and of its media, by which the router knows it again without a tokenizer."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from pdserve.contract import affinity
from pdserve_proto.v1 import inference_pb2 as pb

# Prefixes are hashed at steps of this many bytes, or of this share of the length so far if that is more.
_LEAST_STEP_BYTES, _STEP_SHARE = 256, 1 / 16
# At most this much text is hashed. No model's context is longer, and hashing more would hold up the router.
_MOST_BYTES = 4 << 20
# The ends of the first few messages are hashed too, for a system prompt, and those of the last few, for the last turn.
_FIRST_ENDS, _LAST_ENDS = 2, 8
_VARINT_GOES_ON = bytes(range(128, 256))


class PrefixHash(NamedTuple):
    """One prefix of a prompt, with its length. Prompts that begin with it have the same `value`."""

    value: int
    text_bytes: int
    media_items: int


class PrefixHashes(NamedTuple):
    """The hashes of one prompt's prefixes and of its media."""

    beginnings: Sequence[PrefixHash] = ()
    """The shortest first."""
    media: Sequence[int] = ()
    """One for each item, wherever it stands."""
    text_bytes: int = 0
    scored: bool = False
    """The prompt's logprobs are wanted, so the engine computes all of it, whatever is cached."""
    aliases: Sequence[int] = ()
    """The values of the same prompt as it was before its media was given ids. A later request may come either way."""

    def values(self, with_media: bool) -> list[int]:
        """All the hashes. Set `with_media` for a worker that renders the prompt, and so remembers its items."""
        media = (*self.aliases, *self.media) if with_media else ()
        return [*media, *(prefix.value for prefix in reversed(self.beginnings))]

    def private_to(self, tenant: int) -> "PrefixHashes":
        """The same prompt's hashes in the caches of one tenant, which match no other's."""
        beginnings = [PrefixHash(value ^ tenant, text_bytes, items) for value, text_bytes, items in self.beginnings]
        media, aliases = ([value ^ tenant for value in values] for values in (self.media, self.aliases))
        return self._replace(beginnings=beginnings, media=media, aliases=aliases)


def _number(hashed: "hashlib.blake2b") -> int:
    return int.from_bytes(hashed.digest())


class PrefixHasher:
    """Takes a prompt's parts in order."""

    def __init__(self, model: bytes, cache_salt: bytes, *, scored: bool = False) -> None:
        self._scored = scored
        self._seed = hashlib.blake2b(model + b"\0" + cache_salt, digest_size=8)
        self._hash = self._seed.copy()
        self._bytes, self._next = 0, _LEAST_STEP_BYTES
        self._steps: list[PrefixHash] = []
        self._ends: list[PrefixHash] = []
        self._media: list[int] = []

    def _here(self) -> PrefixHash:
        return PrefixHash(_number(self._hash), self._bytes, len(self._media))

    def text(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)[: _MOST_BYTES - self._bytes]
        while rest:
            piece, rest = rest[: self._next - self._bytes], rest[self._next - self._bytes :]
            self._hash.update(piece)
            self._bytes += len(piece)
            if self._bytes == self._next:
                self._steps.append(self._here())
                self._next += max(_LEAST_STEP_BYTES, int(self._next * _STEP_SHARE))

    def item(self, source: bytes | memoryview) -> None:
        """`source` is the item's id, URL or bytes."""
        hashed = self._seed.copy()
        hashed.update(affinity.sample(source))
        self._media.append(_number(hashed))
        self._hash.update(hashed.digest())
        self._steps.append(self._here())

    def end_message(self) -> None:
        self._ends.append(self._here())
        del self._ends[_FIRST_ENDS:-_LAST_ENDS]

    def done(self) -> PrefixHashes:
        self.end_message()
        places = sorted({*self._steps, *self._ends}, key=lambda prefix: prefix[1:])
        return PrefixHashes([prefix for prefix in places if any(prefix[1:])], self._media, self._bytes, self._scored)


def of(request: pb.GenerateRequest) -> PrefixHashes:
    """The hashes of a gRPC request. HTTP bodies are hashed as the fronts peek at them."""
    output = request.output
    echoed = output.echo and output.HasField("logprobs") and not request.HasField("chat")
    scored = echoed or output.HasField("prompt_logprobs")
    hasher = PrefixHasher(request.model.encode(), request.cache_salt.encode(), scored=scored)
    hasher.text(request.text.encode())
    # The ids as they travel, without the tag and the length before them.
    hasher.text(request.token_ids.SerializeToString()[1:].lstrip(_VARINT_GOES_ON)[1:])
    for tool in request.chat.tools:
        hasher.text(tool.SerializeToString())
    for message in request.chat.messages:
        hasher.text(message.role.encode())
        for part in message.parts:
            if (kind := part.WhichOneof("content")) in ("text", None):
                hasher.text(part.text.encode())
            else:
                media = getattr(part, str(kind))
                hasher.item(media.uuid.encode() or media.url.encode() or media.data)
        hasher.end_message()
    return hasher.done()
