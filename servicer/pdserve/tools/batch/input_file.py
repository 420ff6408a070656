"""Reads a batch's requests a line at a time, since a file of pictures may not fit in memory."""

import hashlib
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from pdserve.runtime import text
from pdserve_engine.errors import SetupError

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
_EXAMPLE = '{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": [...]}}'
# Files that were joined with `cat` have a byte order mark in the middle, and some editors end one with Ctrl-Z.
_PADDING = " \t\n\ufeff\x1a"


class _Line(msgspec.Struct, forbid_unknown_fields=True):
    custom_id: str
    method: str
    url: str
    body: dict[str, Any]


@dataclass(frozen=True)
class BatchRequest:
    id: str
    """A digest of the whole request, so that an answer is never taken for that of a changed request."""
    custom_id: str
    route: str
    body: bytes
    line_number: int


def _parse(content: str, number: int) -> BatchRequest:
    try:
        line = msgspec.json.decode(content.encode(), type=_Line)
    except UnicodeError:
        raise ValueError("this is not UTF-8 text; save the file as UTF-8") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"{text.line(str(error))[:200]}; give one request to a line, as in {_EXAMPLE}") from None
    if line.method != "POST":
        raise ValueError(f"the method must be 'POST', not {line.method[:200]!r}")
    if line.url not in ROUTES:
        raise ValueError(f"the url {line.url[:200]!r} is not one of {', '.join(ROUTES)}")
    if line.body.get("stream"):
        raise ValueError("a batch has no streams, so leave `stream` out")
    body = msgspec.json.encode(line.body)
    digest = hashlib.sha256(msgspec.json.encode([line.custom_id, line.url]) + body).hexdigest()
    return BatchRequest(f"batch_req_{digest[:32]}", line.custom_id, line.url, body, number)


def read(path: Path) -> Iterator[BatchRequest]:
    number = 1
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.peek(4)[:4])
            for number, line in enumerate(io.TextIOWrapper(file, encoding, "surrogateescape"), 1):
                if content := line.strip(_PADDING):
                    yield _parse(content, number)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise SetupError(f"{path}, line {number}: {error}") from None


def check(path: Path) -> list[str]:
    """Checks the whole file, so that a mistake shows before anything is sent. Returns the requests' ids in order."""
    ids, lines = [], dict[str, int]()
    for request in read(path):
        if (first := lines.setdefault(request.custom_id, request.line_number)) != request.line_number:
            problem = f"line {first} has the custom_id {request.custom_id[:200]!r} too; give each line its own"
            raise SetupError(f"{path}, line {request.line_number}: {problem}")
        ids.append(request.id)
    if not ids:
        raise SetupError(f"{path} is empty: give one request to a line, as in {_EXAMPLE}")
    return ids
