"""Reads text files, and makes text from files and servers safe to print."""

import json
import re
from pathlib import Path

from pdserve_engine.errors import SetupError


def printable(text: str) -> str:
    """The text without control characters, which could steer a terminal. Newlines and tabs stay."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text.replace("\r", ""))


def line(text: str) -> str:
    """The text as one line, without characters that could steer a terminal."""
    return "".join(char if char.isprintable() else "\ufffd" for char in " ".join(text.split()))


def read_bytes(path: str | Path) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None


def read(path: Path) -> str:
    """Reads a file of UTF-8, or of the UTF-16 that Windows tools write."""
    data = read_bytes(path)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        number = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}, line {number}: this is not UTF-8 text; save the file as UTF-8") from None
