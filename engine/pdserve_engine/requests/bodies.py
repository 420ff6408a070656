"""What every engine does with a request's fields, whatever their dialect."""

import re
import secrets
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from pdserve_engine import limits
from pdserve_engine.errors import invalid
from pdserve_engine.types import LoadedMedia, Media, Modality

Json = dict[str, Any]

MEDIA_SCHEME = "pdserve:"
"""The scheme of the URL that stands in for a media item. The item's number in the request follows it."""

# The keys of media parts, in the order in which vLLM tries them on a part that has no type.
_MODALITIES: dict[str, Modality] = {
    "image_url": "image",
    "audio_url": "audio",
    "input_audio": "audio",
    "video_url": "video",
}
_PART_TYPE = re.compile(r"\w{1,64}", re.ASCII)
_NOT_FILES = ("image_pil", "image_embeds", "audio_embeds", "video_embeds", "prompt_embeds")
# These fields of OpenAI's have no effect on an answer. The router reads `prompt_cache_key`.
_BOOKKEEPING = ("metadata", "store", "service_tier", "safety_identifier", "prompt_cache_retention", "prompt_cache_key")
# Many clients always send these fields, and at these values they ask for nothing.
_NEUTRAL = {"best_of": 1, "suffix": "", "modalities": ["text"]}


def objects(given: Any) -> list[Json]:
    """The objects in a list that has not been checked yet. Any other value has none."""
    return [each for each in given if isinstance(each, dict)] if isinstance(given, list) else []


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def unknown_fields(fields: Mapping[str, Any], known: Container[str]) -> list[str]:
    unknown = (name for name in fields if name not in known and name not in _BOOKKEEPING)
    return [name for name in unknown if fields[name] != _NEUTRAL.get(name)]


def _parts(messages: Iterable[Any]) -> Iterator[Json]:
    count = 0
    for message in messages:
        for key in ("content", "output") if isinstance(message, dict) else ():
            # Pydantic checks a list lazily, and leaves an iterator that can be read only once.
            if isinstance(message.get(key), Iterator):
                message[key] = [part for part in message[key]]  # noqa: C416  `list` would keep other threads waiting.
            if isinstance(parts := message.get(key), list):
                count += len(parts)
                limits.at_most(count, limits.MESSAGE_PARTS, "the number of message parts", "messages")
                yield from (part for part in parts if isinstance(part, dict))


def _media_key(part: Mapping[str, Any]) -> str | None:
    kind = part.get("type")
    if kind is None:
        kind = next((key for key in (*_NOT_FILES, *_MODALITIES) if key in part), None)
    elif not (isinstance(kind, str) and _PART_TYPE.fullmatch(kind)):  # vLLM would log the type.
        raise invalid("a message part's type must be a name, such as text or image_url", "messages")
    if kind in _NOT_FILES:
        raise invalid(f"message parts of type {kind} are not supported; send the media itself", "messages")
    if kind == "input_audio" and kind not in part and "audio_url" in part:  # This is the Responses form.
        return "audio_url"
    return "image_url" if kind == "input_image" else kind if kind in _MODALITIES else None


def read_part(part: Mapping[str, Any]) -> Media | None:
    """The media item that a message part holds, or None if the part is not media."""
    if not (key := _media_key(part)):
        return None
    given, uuid = part.get(key), "" if part.get("uuid") is None else part["uuid"]
    if not isinstance(uuid, str):
        raise invalid("a media part's uuid must be a string", "messages")
    limits.at_most(len(uuid), limits.MEDIA_ID_LENGTH, "the length of a media part's uuid", "messages")
    source = given.get("data" if key == "input_audio" else "url") if isinstance(given, dict) else given
    if uuid and source in (None, ""):
        return Media(_MODALITIES[key], None, uuid)
    if not isinstance(source, str | bytes):
        raise invalid(f"a media part needs its {key}, or the uuid that it was sent with earlier", "messages")
    return Media(_MODALITIES[key], f"data:audio;base64,{source!s}" if key == "input_audio" else source, uuid)


def new_media_id() -> str:
    return secrets.token_hex(16)


def give_ids(messages: Iterable[Any]) -> None:
    """Gives each media part that has no `uuid` a new one."""
    for part in _parts(messages):
        if (item := read_part(part)) and not item.uuid:
            part["uuid"] = new_media_id()


def take_media(messages: Iterable[Any]) -> list[Media]:
    """Takes the media out of the messages, and leaves a URL of `MEDIA_SCHEME` in each item's place."""
    media: list[Media] = []
    for part in _parts(messages):
        item = read_part(part)
        # vLLM would take the uuid for the item's hash, so one caller could be given the KV of another's picture.
        part.pop("uuid", None)
        if item:
            url, modality = f"{MEDIA_SCHEME}{len(media)}", item.modality
            media.append(item)
            if part.get("type") == "input_image":
                part["image_url"] = url
            else:
                for each in _MODALITIES:
                    part.pop(each, None)
                part |= {"type": f"{modality}_url", f"{modality}_url": {"url": url}}
    limits.at_most(len(media), limits.MEDIA_COUNT, "the number of media items", "messages")
    return media


def name_media(messages: Iterable[Any], items: Sequence[LoadedMedia]) -> None:
    """Gives each part its item's digest as a `uuid`, so that vLLM hashes by content whatever its cache settings."""
    for part, item in zip(filter(_media_key, _parts(messages)), items, strict=True):
        part["uuid"] = item.digest
