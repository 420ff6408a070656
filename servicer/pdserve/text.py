"""Text that comes from files and servers."""

import codecs
import re
from pathlib import Path

from pdserve_engine.errors import SetupError

_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def printable(text: str) -> str:
    """Keeps its lines and tabs, and nothing else that could steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text.replace("\r", ""))


def line(text: str) -> str:
    """One line that cannot steer a terminal."""
    return "".join(char if char.isprintable() else "\ufffd" for char in " ".join(text.split()))


def read(path: Path) -> str:
    """UTF-8, or the UTF-16 that Windows tools write."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    encoding = next((name for marks, name in _MARKS if data.startswith(marks)), None)
    # Our files start with an ASCII character, so a zero byte beside it shows UTF-16 that has no mark.
    encoding = encoding or {0: "utf-16-be", 1: "utf-16-le"}.get(data[:2].find(0), "utf-8-sig")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        number = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}, line {number}: this is not UTF-8 text; save the file as UTF-8") from None
