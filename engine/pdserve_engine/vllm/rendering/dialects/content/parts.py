"""What all dialects do with a part that vLLM would drop or not know: make it text, or refuse it by name."""

import codecs
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from pdserve_engine.errors import ServeError, invalid
from pdserve_engine.requests import data_urls
from pdserve_engine.requests.bodies import Json, text_part

NO_FILES = "pdserve keeps no files; send the content itself"
_NAME_LENGTH = 64
# These fields name or seal a record for the service that made it, and tell a model nothing.
_BOOKKEEPING = ("id", "call_id", "tool_use_id", "cache_control", "caller", "fingerprint", "signature")


def refused(kind: Any, why: str, param: str = "messages") -> ServeError:
    return invalid(f"{str(kind)[:_NAME_LENGTH]!r} is not supported: {why}", param)


def string(part: Json, key: str) -> str:
    """Returns a part's required string field, or refuses the part."""
    if not isinstance(value := part.get(key), str):
        raise invalid(f"a part of type {str(part.get('type'))[:_NAME_LENGTH]!r} needs a string as {key}", "messages")
    return value


def rewritten(parts: Sequence[Any], read: Callable[[Json], str | list[Any]]) -> list[Any]:
    """Rewrites each part with `read`, which returns parts, or a document's text to be set on lines of its own."""
    made: list[Any] = []
    for part in parts:
        found = read(part) if isinstance(part, dict) else [part]
        made += [text_part(f"\n{found}\n" if len(parts) > 1 else found)] if isinstance(found, str) else found
    return made


def lines(*texts: Any) -> str:
    return "\n".join(text for text in texts if text and isinstance(text, str))


def _readable(value: Any) -> Any:
    if isinstance(value, dict):
        kept = (key for key in value if value[key] is not None and not key.startswith("encrypted_"))
        return {key: _readable(value[key]) for key in kept}
    return [_readable(each) for each in value] if isinstance(value, list) else value


def record(item: Json) -> str:
    """What one of another service's own tools did, as JSON that a model can read."""
    return msgspec.json.encode(_readable({key: item[key] for key in item if key not in _BOOKKEEPING})).decode()


def file_text(kind: str, source: str) -> str:
    """The text of a file that is given as a data URL or in base64."""
    try:
        header, data = data_urls.split(source) if source[:5].lower() == "data:" else (";base64", source.encode())
        data = data_urls.from_base64(data) if header.endswith(";base64") else data
    except ServeError:
        raise invalid(f"the data of a {kind!r} part must be base64 or a data URL", "messages") from None
    if header.startswith("data:application/pdf") or data.startswith(b"%PDF-"):
        raise invalid(f"a PDF in a {kind!r} part is not supported: send its text, or its pages as pictures", "messages")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        if "\0" not in text:
            return text
    except UnicodeError:
        pass
    raise invalid(f"a {kind!r} part must hold text in UTF-8: send media in a part of its own kind", "messages")


def openai_file(kind: str, file: Json) -> str:
    """The text of chat's `file`, or of an `input_file`."""
    if not file.get("file_data"):
        for key in filter(file.get, ("file_id", "file_url")):
            raise invalid(f"a {kind!r} part with a {key} is not supported: send its text, or file_data", "messages")
    return lines(file.get("filename"), file_text(kind, string({**file, "type": kind}, "file_data")))
