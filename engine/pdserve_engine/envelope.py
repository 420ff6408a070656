"""The envelope of plans, identities and hand-offs: versioned JSON with a checksum.

A wrong value in any of them can kill an engine or poison its cache, so an altered one is refused whole. The
checksum is no signature: who may call a worker is settled by mutual TLS.
"""

import hashlib
from typing import TypeVar

import msgspec

VERSION = 4

T = TypeVar("T")


class Unreadable(ValueError):
    """The bytes are damaged, or of another version."""


class _Envelope(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    check: str
    body: msgspec.Raw


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def pack(value: msgspec.Struct) -> bytes:
    body = msgspec.json.encode(value)
    return msgspec.json.encode(_Envelope(VERSION, digest(body), msgspec.Raw(body)))


def unpack(data: bytes, kind: type[T]) -> T:
    try:
        outer = msgspec.json.decode(data, type=_Envelope)
        if outer.version != VERSION:
            raise Unreadable(f"it has version {outer.version}, and this worker reads {VERSION}")
        if outer.check != digest(bytes(outer.body)):
            raise Unreadable("it was altered")
        return msgspec.json.decode(outer.body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Unreadable(f"it is malformed: {error}") from error
