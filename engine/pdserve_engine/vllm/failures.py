"""Gives vLLM's exceptions their kind."""

from collections.abc import Iterator
from contextlib import contextmanager

import pydantic
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.v1.engine.exceptions import EngineDeadError

from pdserve_engine.errors import Kind, ServeError, invalid


def classify(error: Exception) -> Exception:
    """Returns an exception that has no kind as it is, so that the worker's boundary logs it."""
    if isinstance(error, ServeError):
        return error
    if isinstance(error, EngineDeadError):
        return ServeError(Kind.WORKER_LOST, "the engine has died")
    if isinstance(error, pydantic.ValidationError):
        # Its own text quotes the input, which may be the prompt.
        first = error.errors()[0]
        param = str(first["loc"][0]) if first["loc"] else ""
        return invalid(f"{param}: {first['msg']}" if param else first["msg"], param)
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
