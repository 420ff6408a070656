"""The envelope of plans, identities and hand-offs: versioned JSON with a checksum.

A wrong value in any of them can kill an engine or poison its cache, so an altered one is refused whole. The
checksum is no signature: who may call a worker is settled by mutual TLS.
"""

import hashlib
from typing import TypeVar

import msgspec

VERSION = 1

T = TypeVar("T")


class Unreadable(ValueError):
    pass


class _Envelope(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    check: str
    body: msgspec.Raw


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def seal(value: msgspec.Struct) -> bytes:
    body = msgspec.json.encode(value)
    return msgspec.json.encode(_Envelope(VERSION, digest(body), msgspec.Raw(body)))


def unseal(data: bytes, kind: type[T]) -> T:
    try:
        envelope = msgspec.json.decode(data, type=_Envelope)
        if envelope.version != VERSION:
            raise Unreadable(f"it has version {envelope.version}, and this worker reads {VERSION}")
        if envelope.check != digest(bytes(envelope.body)):
            raise Unreadable("it was altered")
        return msgspec.json.decode(envelope.body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Unreadable(f"it is malformed: {error}") from error
