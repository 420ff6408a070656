"""Reads the files that a request carries inline."""

import binascii
from urllib.parse import unquote_to_bytes

import pybase64

from pdserve_engine.errors import invalid

_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def split(url: str) -> tuple[str, bytes]:
    """A data URL's header in lower case, and its payload, which may still be in base64."""
    header, comma, payload = url.partition(",")
    if not comma:
        raise invalid("the data URL has no comma")
    return header.lower(), unquote_to_bytes(payload) if "%" in payload else payload.encode()


def from_base64(text: bytes) -> bytes:
    try:
        return pybase64.b64decode(text, validate=True)
    except binascii.Error:
        # Wrapped lines, the URL-safe alphabet and missing padding are all common.
        text = text.translate(_URL_SAFE, b" \t\r\n=")
    try:
        return pybase64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    except binascii.Error:
        raise invalid("the data URL is not valid base64") from None
