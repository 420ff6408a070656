"""Hashes of a prompt's beginnings and of its media, by which the router knows it again without a tokenizer."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from pdserve.contract import affinity
from pdserve_proto.v1 import inference_pb2 as pb

# Marks stand this far apart, and later further: each a share of the way from the start.
_LEAST_STEP_BYTES, _STEP_SHARE = 256, 1 / 16
# No model's context is longer, and hashing more would hold up the router.
_MOST_BYTES = 4 << 20
# The ends of messages are marks too: the first few for a system prompt, and the last few for the turn before.
_FIRST_ENDS, _LAST_ENDS = 2, 8
_VARINT_GOES_ON = bytes(range(128, 256))


class Mark(NamedTuple):
    """A place in a prompt. Prompts that are equal up to it have the same `value`."""

    value: int
    text_bytes: int
    media_items: int


class Marks(NamedTuple):
    """All of one prompt's marks."""

    beginnings: Sequence[Mark] = ()
    """The shortest first."""
    media: Sequence[int] = ()
    """One for each item, wherever it stands."""
    text_bytes: int = 0
    scored: bool = False
    """Its own logprobs are wanted, so the engine computes all of it, whatever is cached."""

    def values(self, with_media: bool) -> list[int]:
        """`with_media`: for a worker that renders the prompt, and so remembers its items."""
        return [*(self.media if with_media else ()), *(mark.value for mark in reversed(self.beginnings))]

    def private_to(self, tenant: int) -> "Marks":
        """The same prompt's marks in the caches of one tenant, which match no other's."""
        beginnings = [Mark(value ^ tenant, text_bytes, items) for value, text_bytes, items in self.beginnings]
        return self._replace(beginnings=beginnings, media=[value ^ tenant for value in self.media])


def _number(hashed: "hashlib.blake2b") -> int:
    return int.from_bytes(hashed.digest())


class Marker:
    """Takes a prompt's parts in order."""

    def __init__(self, model: bytes, cache_salt: bytes, *, scored: bool = False) -> None:
        self._scored = scored
        self._seed = hashlib.blake2b(model + b"\0" + cache_salt, digest_size=8)
        self._hash = self._seed.copy()
        self._bytes, self._next = 0, _LEAST_STEP_BYTES
        self._steps: list[Mark] = []
        self._ends: list[Mark] = []
        self._media: list[int] = []

    def _here(self) -> Mark:
        return Mark(_number(self._hash), self._bytes, len(self._media))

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

    def done(self) -> Marks:
        self.end_message()
        places = sorted({*self._steps, *self._ends}, key=lambda mark: mark[1:])
        return Marks([mark for mark in places if any(mark[1:])], self._media, self._bytes, self._scored)


def of(request: pb.GenerateRequest) -> Marks:
    """Of a typed request."""
    output = request.output
    echoed = output.echo and output.HasField("logprobs") and not request.HasField("chat")
    scored = echoed or output.HasField("prompt_logprobs")
    marker = Marker(request.model.encode(), request.cache_salt.encode(), scored=scored)
    marker.text(request.text.encode())
    # The ids as they travel, without the tag and the length before them.
    marker.text(request.token_ids.SerializeToString()[1:].lstrip(_VARINT_GOES_ON)[1:])
    for tool in request.chat.tools:
        marker.text(tool.SerializeToString())
    for message in request.chat.messages:
        marker.text(message.role.encode())
        for part in message.parts:
            if (kind := part.WhichOneof("content")) in ("text", None):
                marker.text(part.text.encode())
            else:
                media = getattr(part, str(kind))
                marker.item(media.uuid.encode() or media.url.encode() or media.data)
        marker.end_message()
    return marker.done()
