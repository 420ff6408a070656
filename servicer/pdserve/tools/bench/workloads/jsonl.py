"""Reads a file of JSON objects, and names the line of a bad one."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pdserve.runtime import text
from pdserve_engine.errors import SetupError

T = TypeVar("T")

# Files that were joined with `cat` have a byte order mark in the middle, and some editors end one with Ctrl-Z.
_VALUE_START = re.compile(r"[^\s\ufeff\x1a]")


def read(path: Path, convert: Callable[[dict[str, Any]], T], example: str) -> list[T]:
    """Passes each object to `convert`, which may raise `ValueError`. The error for an empty file shows `example`."""
    content, found, end = text.read(path), [], 0
    # Reading value by value, not line by line, takes any line ending and pretty-printed objects.
    decoder = json.JSONDecoder(parse_constant=_refuse_constant)
    while first := _VALUE_START.search(content, end):
        try:
            value, end = decoder.raw_decode(content, first.start())
            if not isinstance(value, dict):
                raise ValueError("give one JSON object to a line, with no array around them")
            found.append(convert(value))
        except (ValueError, RecursionError) as error:
            cause = f"this is not JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else str(error)
            number = len(re.findall(r"\r\n?|\n", content[: first.start()])) + 1
            raise SetupError(f"{path}, line {number}: {text.line(cause)}") from None
    if not found:
        raise SetupError(f"{path} is empty: give one request to a line, as in {example}")
    return found


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")
