"""What the router sees of a body: enough to route it. The worker reads all of it, and names its mistakes."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Raw

from pdserve.contract import affinity, json_text
from pdserve.router.scheduling.prefix_hashes import PrefixHasher
from pdserve.router.scheduling.token_estimate import PromptMediaIds, PromptSummary
from pdserve_engine import limits
from pdserve_engine.errors import invalid
from pdserve_engine.requests import bodies

T = TypeVar("T")

_CHARSETS = re.compile(r"iso-8859-\d+|latin-?1|windows-125\d", re.IGNORECASE)
_UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
_ABSENT = Raw()
_SOURCES = ("image_url", "video_url", "audio_url", "input_audio")
_TEXT_WITH_SOURCE = (Raw(b'"document"'), Raw(b'"search_result"'))
# A source field longer than this cannot be empty, so it is not parsed to find out.
_EMPTY_SOURCE_BYTES = 4096


def _as_utf8(data: bytearray, charset: str | None) -> bytes:
    encoding: str = json.detect_encoding(data)
    # Some clients name their platform's charset and send UTF-8 all the same.
    named = charset and encoding == "utf-8" and _CHARSETS.fullmatch(charset)
    if named and data.decode(errors="ignore").encode() != data:
        encoding = named[0]
    try:
        return bytes(data) if encoding == "utf-8" else data.decode(encoding).encode()
    except (UnicodeError, LookupError):
        raise invalid(f"the body is not valid {encoding}") from None


class Body:
    """A JSON object, with each field left unparsed until it is asked for."""

    def __init__(self, data: bytearray, charset: str | None) -> None:
        self.data = _as_utf8(data, charset)
        self.values = json_text.count_values(self.data, "the body", limits.JSON_VALUES)
        fields = json_text.skim(self.data, "the body")
        self.fields = {name: raw for name, raw in fields.items() if len(raw) != len("null") or bytes(raw) != b"null"}

    def get(self, name: str, kind: Any, default: T) -> T:
        """Parses one field as `kind`. As in vLLM, a number or a boolean may come in quotes."""
        if name not in self.fields:
            return default
        try:
            value: T = msgspec.json.decode(self.fields[name], type=kind, strict=False)
        except _UNREADABLE as error:
            raise invalid(f"{name}: {error}", name) from None
        return value

    def hasher(self) -> PrefixHasher:
        """A prefix hasher seeded with the model and the cache salt, since prompts share no KV across those."""

        def given(name: str) -> bool:
            return name in self.fields and self.fields[name] != Raw(b"false")

        scored = given("prompt_logprobs") or (given("prompt") and given("echo") and given("logprobs"))
        return PrefixHasher(*(bytes(self.fields.get(name, b"")) for name in ("model", "cache_salt")), scored=scored)


class Peek(NamedTuple):
    """What the router has learnt of one prompt in a body."""

    data: bytes
    """The JSON body that the prompt's worker gets."""
    summary: PromptSummary
    key: bytes
    """The affinity key, which is the same for every turn of a conversation."""


class _Node(msgspec.Struct, gc=False):
    """A message or a part of one, in any dialect."""

    role: str | None = None
    type: Raw = _ABSENT
    uuid: Raw = _ABSENT
    text: Raw = _ABSENT
    content: "str | list[_Node | str] | _Node | None" = None
    output: "str | list[_Node | str] | _Node | None" = None
    image_url: Raw = _ABSENT
    video_url: Raw = _ABSENT
    audio_url: Raw = _ABSENT
    input_audio: Raw = _ABSENT
    source: Raw = _ABSENT
    data: Raw = _ABSENT
    file: Raw = _ABSENT
    file_data: Raw = _ABSENT


class _MediaItem(NamedTuple):
    node: _Node
    size: int
    uuid: str = ""
    has_source: bool = True


def _media_item(node: _Node) -> _MediaItem | None:
    size = max(len(getattr(node, name)) for name in (*_SOURCES, "source"))
    if len(node.uuid) and node.role is None:
        given = {name: raw for name in ("type", "uuid", *_SOURCES) if len(raw := getattr(node, name))}
        short = {name: msgspec.json.decode(raw) for name, raw in given.items() if len(raw) <= _EMPTY_SOURCE_BYTES}
        if media := bodies.read_part(dict.fromkeys(given, "x" * _EMPTY_SOURCE_BYTES) | short):
            return _MediaItem(node, size, media.uuid, media.source is not None)
    return _MediaItem(node, size) if size > len("null") else None


def _parse_source(node: _Node) -> None:
    """A document's source is text, or blocks that may be pictures. A search result's is only its address."""
    if bytes(memoryview(node.source)[:1]) == b"{":
        node.content = msgspec.json.decode(node.source, type=_Node)
    node.source = _ABSENT


def _media(nodes: Iterable[Any]) -> Iterator[_MediaItem]:
    for node in nodes:
        if isinstance(node, list):
            yield from _media(node)
        elif isinstance(node, _Node):
            if len(node.source) and node.type in _TEXT_WITH_SOURCE:
                _parse_source(node)
            if item := _media_item(node):
                yield item
            yield from _media((node.content, node.output))


def _turns(raw: Raw, name: str) -> list[_Node | str]:
    try:
        turns = msgspec.json.decode(raw, type=str | list[_Node | str])
    except _UNREADABLE:
        return []
    if isinstance(turns, str):
        return [turns]
    limits.at_most(len(turns), limits.MESSAGE_PARTS, "the number of messages", name)
    return list(turns)


def _first_turns(turns: Iterable[_Node | str]) -> Iterator[bytes]:
    for turn in turns:
        yield affinity.sample(msgspec.json.encode(turn))
        if isinstance(turn, _Node) and turn.role == "user":
            return


def _hash(hasher: PrefixHasher, nodes: Iterable[Any], items: Mapping[int, _MediaItem]) -> None:
    for node in nodes:
        if isinstance(node, str):
            hasher.text(node.encode())
        elif isinstance(node, list):
            _hash(hasher, node, items)
        elif isinstance(node, _Node):
            if item := items.get(id(node)):
                source = max((getattr(node, name) for name in (*_SOURCES, "source")), key=len)
                hasher.item(item.uuid.encode() or memoryview(source))
            hasher.text(memoryview(node.text or node.data or node.file or node.file_data))
            _hash(hasher, (node.role, node.content, node.output), items)


def peek_conversation(body: Body, *names: str) -> Peek:
    """Peeks at a body that has one prompt. `names` are its fields of text or messages, in the prompt's order."""
    json_text.check_values(body.values, "the body", limits.PROMPT_JSON_VALUES)
    turns = [turn for name in names if name in body.fields for turn in _turns(body.fields[name], name)]
    hasher = body.hasher()
    hasher.text(memoryview(body.fields.get("tools", b"")))
    try:
        media = list(_media(turns))
        items = {id(item.node): item for item in media}
        for turn in turns:
            _hash(hasher, [turn], items)
            hasher.end_message()
        for item in media:
            if item.uuid:  # The key leaves out the source, since a later turn may send the id alone.
                for name in _SOURCES:
                    setattr(item.node, name, _ABSENT)
        key = affinity.key_of(_first_turns(turns))
    except _UNREADABLE:
        media, key = [], b""
    ids = PromptMediaIds()
    if any(item.uuid for item in media):
        limits.at_most(len(media), limits.MEDIA_COUNT, "the number of media items", names[-1])
        ids = PromptMediaIds.of(((item.uuid, item.has_source) for item in media), body.get("cache_salt", str, ""))
    text_bytes = sum(len(body.fields.get(name, b"")) for name in (*names, "tools", "documents"))
    text_bytes -= sum(item.size for item in media)
    summary = PromptSummary.of_chat(len(turns), text_bytes, len(media), ids)
    return Peek(body.data, summary._replace(hashes=hasher.done()), key)
