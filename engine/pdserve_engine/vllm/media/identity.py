"""The media identity: per item its hash, its place in the prompt, and the small tensors that positions need."""

import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence, Set
from typing import Any

import msgspec
from vllm.multimodal.inputs import MultiModalKwargsItem, MultiModalKwargsItems, PlaceholderRange
from vllm.utils.jsontree import json_iter_leaves
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

_MOST_BYTES = 8 << 20


class EngineMedia(msgspec.Struct, frozen=True):
    """The parts of vLLM's multimodal input, each by modality."""

    items: Any
    hashes: Mapping[str, Sequence[str]]
    placeholders: Mapping[str, Sequence[PlaceholderRange]]
    bare: Set[tuple[str, int]] = frozenset()
    """The items that are only identities, by modality and number."""
    complete: Callable[[int], Awaitable["EngineMedia"]] | None = None
    """Returns the same media, with the tensors of every item that ends after the given number of tokens."""
    encoded: Set[tuple[str, int]] = frozenset()
    """The items that have embeddings in the place of their pixels."""


class _ItemIdentity(msgspec.Struct):
    modality: str
    hash: str
    placeholder: PlaceholderRange
    kept: MultiModalKwargsItem


def _check_fit(items: Sequence[_ItemIdentity], token_ids: Sequence[int]) -> None:
    if not items or not token_ids:
        raise ValueError("the prompt has no media or no token ids")
    for item in items:
        place = item.placeholder
        if place.offset < 0 or place.length < 1 or place.offset + place.length > len(token_ids):
            raise ValueError(f"a placeholder lies outside the prompt's {len(token_ids)} tokens")
        if place.is_embed is not None and tuple(place.is_embed.shape) != (place.length,):
            raise ValueError("an embedding mask does not match its placeholder")


def kept(item: Any, metadata_fields: Set[str]) -> Any:
    """The fields that an identity keeps: what vLLM leaves on the CPU or calls metadata, so no models are listed."""
    fields = {key: element for key, element in item.items() if element.field.keep_on_cpu or key in metadata_fields}
    return MultiModalKwargsItem(fields)


def size(item: Any) -> int:
    leaves = json_iter_leaves([element.data for element in item.values()])
    return sum(leaf.nbytes if hasattr(leaf, "nbytes") else sys.getsizeof(leaf) for leaf in leaves)


def build(media: EngineMedia, token_ids: Sequence[int], metadata_fields: Callable[[str], Set[str]]) -> bytes:
    items = []
    for modality, places in media.placeholders.items():
        if not places:
            continue
        wanted = metadata_fields(modality)
        for place, digest, item in zip(places, media.hashes[modality], media.items[modality], strict=True):
            items.append(_ItemIdentity(modality, digest, place, kept(item, wanted)))
    _check_fit(items, token_ids)
    data, *oversized = MsgpackEncoder(size_threshold=_MOST_BYTES).encode(items)
    if oversized or len(data) > _MOST_BYTES:
        raise ValueError(f"the identity would be over {_MOST_BYTES:,} bytes")
    return bytes(data)


def restore(identity: bytes, token_ids: Sequence[int], needs_grids: bool) -> EngineMedia:
    """Reads an identity. With `needs_grids`, positions come from grids, and a missing one would kill the engine."""
    items: list[_ItemIdentity] = MsgpackDecoder(list[_ItemIdentity]).decode(bytearray(identity))
    _check_fit(items, token_ids)
    if needs_grids and not all(item.kept for item in items):
        raise ValueError("an item has no grid, and this model's positions need one")
    groups: dict[str, list[_ItemIdentity]] = {}
    for item in items:
        groups.setdefault(item.modality, []).append(item)
    return EngineMedia(
        items=MultiModalKwargsItems({key: [item.kept for item in group] for key, group in groups.items()}),
        hashes={key: [item.hash for item in group] for key, group in groups.items()},
        placeholders={key: [item.placeholder for item in group] for key, group in groups.items()},
        bare={(key, number) for key, group in groups.items() for number in range(len(group))},
    )
