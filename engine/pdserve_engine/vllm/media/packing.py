"""A processed item in the media memory's form, and its identity as bytes, for the disk and for an encoder's reply."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from vllm.multimodal.inputs import MultiModalKwargsItem
from vllm.multimodal.processing.processor import PromptUpdateDetails, ResolvedPromptUpdate, UpdateMode
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from pdserve_engine.memory import Processed, Sized
from pdserve_engine.vllm.compat.core import embeddings
from pdserve_engine.vllm.media import identity

# The bytes that Python spends on an item's objects, and on a token in a list.
_ITEM_BYTES, _TOKEN_BYTES = 4096, 40


class Identity(NamedTuple):
    """What is remembered of an item for longer than its tensors."""

    fields: Any
    updates: Sequence[Any]
    public_hash: str
    """Plain vLLM's hash of the item's content. It is empty unless the worker publishes KV events."""


Identities = Mapping[str, Identity]
"""The items of one file, by their hashes. A video may have its sound beside it."""


def sized(items: Identities) -> Sized:
    tokens = sum(len(update.content.full) for item in items.values() for update in item.updates)
    return Sized(
        items, _ITEM_BYTES + _TOKEN_BYTES * tokens + sum(identity.size(each.fields) for each in items.values())
    )


def processed(items: Identities, tensors: Mapping[str, Any]) -> Processed:
    return Processed(sized(items), Sized(tensors, _ITEM_BYTES + sum(map(identity.size, tensors.values()))))


def encoded(items: Identities, packed: Mapping[str, bytearray | memoryview]) -> Processed:
    return processed(items, {name: embeddings.attached(item.fields, packed[name]) for name, item in items.items()})


class _Update(msgspec.Struct, array_like=True):
    modality: str
    mode: str
    target: list[int]
    tokens: list[int]
    embedded: list[int] | None
    """The ids of those of its tokens that stand for embeddings. None: all do."""


class _Item(msgspec.Struct, array_like=True):
    fields: MultiModalKwargsItem
    updates: list[_Update]
    public_hash: str


class Unpackable(ValueError):
    """The model places this item in the prompt by code, which cannot be sent or stored."""


def _pack_update(update: Any) -> _Update:
    content, ids = update.content, None
    if (type(update), type(content), type(update.target)) != (ResolvedPromptUpdate, PromptUpdateDetails, list):
        raise Unpackable
    if content.is_embed:
        mask = content.is_embed(content.full).tolist()
        ids = {token for token, is_embedded in zip(content.full, mask, strict=True) if is_embedded}
        if mask != [token in ids for token in content.full]:
            raise Unpackable
    return _Update(update.modality, update.mode.value, update.target, content.full, ids if ids is None else [*ids])


def _unpack_update(update: _Update) -> Any:
    tokens, ids = update.tokens, update.embedded
    content = PromptUpdateDetails.from_seq(tokens) if ids is None else PromptUpdateDetails.select_token_ids(tokens, ids)
    return ResolvedPromptUpdate(update.modality, 0, UpdateMode(update.mode), update.target, content)


def pack(items: Identities) -> bytes:
    packed = {name: _Item(it.fields, [*map(_pack_update, it.updates)], it.public_hash) for name, it in items.items()}
    (data,) = MsgpackEncoder(size_threshold=1 << 62).encode(packed)
    return bytes(data)


def unpack(data: bytes | bytearray) -> Identities:
    items = MsgpackDecoder(dict[str, _Item]).decode(bytearray(data))
    return {name: Identity(it.fields, [*map(_unpack_update, it.updates)], it.public_hash) for name, it in items.items()}
