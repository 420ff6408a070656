"""Gives vLLM's exceptions their kind."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import pydantic
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.v1.engine.exceptions import EngineDeadError

from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_engine.vllm.compat import front

# Listing each of more mistakes than this would hold up the event loop.
_MOST_LISTED = 4096
# Pydantic puts the alternatives of a union in a mistake's path, beside the caller's keys.
_KEY = re.compile(r"(?!(str|int|float|bool|list|dict|none)$)[a-z_0-9]+")


def _mismatch(error: pydantic.ValidationError) -> ServeError:
    """Names the field that pydantic refused. Pydantic's own text quotes the input, which may be the prompt."""
    if error.error_count() > _MOST_LISTED:
        return invalid(f"{error.error_count():,} of the request's values have the wrong type")
    found = error.errors(include_url=False, include_context=False, include_input=False)
    path = list(found[0]["loc"])
    if path and isinstance(path[0], int):  # Only the lists in a message are checked late, and without their own path.
        return invalid(f"messages: entry {path[0]} of a message's list: {found[0]['msg']}", "messages")
    keys = [str(key) for key in path if _KEY.fullmatch(str(key))]
    return invalid(f"{'.'.join(keys)}: {found[0]['msg']}" if keys else found[0]["msg"], keys[0] if keys else "")


def classify(error: Exception) -> Exception:
    """Turns vLLM's exception into a `ServeError`. An unknown one is returned as it is, for the worker to log."""
    if isinstance(error, ServeError):
        return error
    if isinstance(error, EngineDeadError):
        return ServeError(Kind.WORKER_LOST, "the engine has died")
    if isinstance(error, pydantic.ValidationError):
        return _mismatch(error)
    if front.media_has_no_place(error):
        return invalid("a media item has no place in the prompt: truncation or the template left it out", "messages")
    info = create_error_response(error).error
    if 400 <= info.code < 500 or info.code == 501:
        return invalid(info.message, info.param or "")
    if info.code == 503:
        return ServeError(Kind.OVERLOADED, info.message)
    return error


@contextmanager
def typed() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (classified := classify(error)) is error:
            raise
        raise classified from error
