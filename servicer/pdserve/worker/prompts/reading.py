"""Has the engine read a request, whether it came typed or as an HTTP body."""

import asyncio
import contextlib
import hashlib
import re
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from pdserve.contract import json_text, validation
from pdserve.worker.prompts import typed
from pdserve_engine.errors import ServeError, invalid
from pdserve_engine.protocol import Renderer
from pdserve_engine.types import LoadedMedia, ModelFacts, Reading, Request
from pdserve_proto.v1 import inference_pb2 as pb

_MOST_REPORTED, _NAME_LENGTH = 16, 100
_QUICK_TYPED_ITEMS = 1024
MEDIA_OPTIONS = ("mm_processor_kwargs", "media_io_kwargs")


def _from_body(dialect: str, data: bytes) -> Request:
    fields = {name: value for name, value in json_text.parse(data, "the body").items() if value is not None}
    if fields.get("stop") == "":
        del fields["stop"]
    return Request(dialect, fields)


class RequestReader:
    def __init__(self, renderer: Renderer, facts: ModelFacts) -> None:
        self._renderer = renderer
        self._facts = facts
        # One thread parses at a time, since each further one would take the GIL from the event loop more often.
        self._parsing = asyncio.Lock()

    async def read(self, request: pb.GenerateRequest) -> Reading:
        validation.check(request)
        asked = await self._fields(request)
        validation.check_fields(asked.fields)
        reading = await self._renderer.read(asked)
        ignored = [name[:_NAME_LENGTH] for name in reading.ignored[:_MOST_REPORTED] if not asked.typed]
        if ignored and request.body.strict_fields:
            raise invalid(f"the field {ignored[0]!r} is not supported (--strict-fields)", ignored[0])
        return replace(reading, ignored=ignored)

    async def _fields(self, request: pb.GenerateRequest) -> Request:
        if not request.HasField("body"):
            if len(request.chat.messages) + len(request.chat.tools) < _QUICK_TYPED_ITEMS:
                return typed.to_request(request)
            async with self._parsing:
                return await asyncio.to_thread(typed.to_request, request)
        dialect, data = request.body.dialect, request.body.json
        if dialect not in self._facts.dialects:
            raise invalid(f"this worker does not read the dialect {dialect[:_NAME_LENGTH]!r}", "dialect")
        if json_text.is_quick(data):
            return _from_body(dialect, data)
        async with self._parsing:
            return await asyncio.to_thread(_from_body, dialect, data)


def with_salted_digests(reading: Reading, media: Sequence[LoadedMedia], tenant: str) -> Sequence[LoadedMedia]:
    """Adds the processor's options to each file's digest, since other options give other KV.

    A tenant with private caches is added too, because the digest keys the media memory and the encoder cache.
    """
    options = [*(reading.request.fields.get(name) for name in MEDIA_OPTIONS), tenant]
    if not any(options):
        return media
    salt = msgspec.json.encode(options, order="sorted")
    return [replace(item, digest=hashlib.sha256(item.digest.encode() + salt).hexdigest()) for item in media]


@contextlib.contextmanager
def using_callers_field_names(reading: Reading) -> Iterator[None]:
    """Makes an error name a field as the caller's request does."""
    try:
        yield
    except ServeError as error:
        if name := reading.names.get(error.param):
            message = re.sub(rf"\b{re.escape(error.param)}\b", name, error.message, count=1)
            raise ServeError(error.kind, message, name) from error
        raise
