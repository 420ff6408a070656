"""Makes a sample of every kind of part, item and tool from the types of the openai and anthropic SDKs."""

import base64
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import typing_extensions as hinting

from scripts.samples import picture, tone

# These fields hold kinds of their own.
_NESTED = ("content", "output", "source", "summary", "tool_calls", "tools", "tool", "format", "audio", "function_call")
# These say what an object holds, although the SDKs let it go without them.
_FILLED = ("type", "content", "file_data", "image_url", "refusal", "description")
_FIXED = {"role", "status", "execution", "detail", "id", "call_id", "tool_call_id", "tool_use_id", "signature"}


class Sample(NamedTuple):
    """An object in two versions, which differ only in what its innermost kind holds."""

    path: tuple[str, ...]
    """The kinds, from the outermost to the innermost."""
    versions: tuple[Any, Any]
    without: Any = None
    """The object with that kind taken out. None if nothing is left."""


def _alternatives(kind, in_list=False):
    """The types in a union, each with whether it stands in a list."""
    origin, arguments = hinting.get_origin(kind), hinting.get_args(kind)
    if origin in (None, hinting.Literal, dict):
        yield kind, in_list
        return
    is_list = isinstance(origin, type) and (Iterable in origin.__mro__ or hasattr(origin, "__iter__"))
    for each in arguments[:1] if origin is hinting.Annotated else arguments:
        yield from _alternatives(each, in_list or is_list)


def _literals(hint):
    kinds = (kind for kind, _ in _alternatives(hint) if hinting.get_origin(kind) is hinting.Literal)
    return [value for kind in kinds for value in hinting.get_args(kind)]


@functools.cache
def _text(name, owner, version):
    """A string for a field of an object of the type `owner`."""
    words = ("alpha", "omega")[version]
    if name == "image_url" or ("Image" in owner and name in ("url", "data")):
        mime, data = "image/png", picture(version, 64 + 64 * version, 64)
    elif name == "audio_url" or (name, owner) == ("data", "InputAudio"):
        mime, data = "audio/wav", tone(440, 1 + version)
    elif name == "data" and "PDF" in owner:
        mime, data = "application/pdf", b"%PDF-1.7 " + words.encode()
    elif name == "file_data":
        mime, data = "text/plain", words.encode()
    else:
        return "c1" if name in _FIXED else f'{{"a": "{words}"}}' if name == "arguments" else words
    return ("" if name == "data" else f"data:{mime};base64,") + base64.b64encode(data).decode()


def _value(hint, name, owner, version):
    options = [option for option in _alternatives(hint) if option[0] is not type(None)]
    kind, in_list = next((option for option in options if option[0] is str), options[0])
    if kind is str:
        value = _text(name, owner, version)
    elif hinting.is_typeddict(kind):
        value = _object(kind, version)
    else:
        value = next(iter(_literals(kind)), {int: 1, float: 1.0, bool: True}.get(kind, {}))
    return [value] if in_list else value


@functools.cache
def _hints(kind):
    return hinting.get_type_hints(kind, include_extras=True)


def _object(kind, version):
    return {
        name: _value(hint, name, kind.__name__, version)
        for name, hint in _hints(kind).items()
        if hinting.get_origin(hint) is hinting.Required or name in _FILLED
    }


def _within(outer, name, in_list, inner):
    def holding(*values):
        return outer.versions[0] | {name: list(values) if in_list else values[0]}

    without = holding(inner.without) if inner.without else holding() if in_list else None
    return Sample(outer.path + inner.path, tuple(map(holding, inner.versions)), without)


def samples(union, field=""):
    """Each kind in the union, in each of its roles, by itself and then with each kind that it can hold."""
    for kind in filter(hinting.is_typeddict, (kind for kind, _ in _alternatives(union))):
        for role in _literals(_hints(kind).get("role")) or [None]:
            versions = tuple(_object(kind, version) | ({"role": role} if role else {}) for version in (0, 1))
            named = versions[0].get("type", "message" if role else field)
            by_id = ("file_id",) * ("file_id" in versions[0] and named.startswith("input_"))
            yield (outer := Sample((role if named == "message" else named, *by_id), versions))
            for name in _NESTED:
                for held, in_list in _alternatives(_hints(kind).get(name)):
                    yield from (_within(outer, name, in_list, inner) for inner in samples(held, name))
