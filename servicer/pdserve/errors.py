"""The one table of what each kind of failure means on each front, and its form on the wire."""

import logging
from dataclasses import dataclass
from typing import Any

import grpc
from grpc import StatusCode

from pdserve_engine.errors import Kind, ServeError
from pdserve_proto.v1 import inference_pb2 as pb

logger = logging.getLogger(__name__)

# What a write raises once the caller has hung up.
CALLER_GONE = (ConnectionError, grpc.aio.InternalError)

TRAILER = "pdserve-error-bin"
# gRPC refuses trailers over 8 KB, and carries the message twice, once percent-encoded.
_MESSAGE_BYTES = 1200


@dataclass(frozen=True)
class Rule:
    code: StatusCode
    http_status: int
    openai_type: str
    log_level: int
    resume: bool = False
    """Whether the router tries again when a worker reports it."""


def _resumable(code: StatusCode, log_level: int) -> Rule:
    return Rule(code, 503, "ServiceUnavailableError", log_level, resume=True)


RULES = {
    Kind.INVALID_REQUEST: Rule(StatusCode.INVALID_ARGUMENT, 400, "BadRequestError", logging.INFO),
    Kind.MODEL_NOT_FOUND: Rule(StatusCode.NOT_FOUND, 404, "NotFoundError", logging.INFO),
    Kind.UNAUTHENTICATED: Rule(StatusCode.UNAUTHENTICATED, 401, "AuthenticationError", logging.INFO),
    Kind.TOO_LARGE: Rule(StatusCode.INVALID_ARGUMENT, 413, "BadRequestError", logging.INFO),
    Kind.OVERLOADED: Rule(StatusCode.RESOURCE_EXHAUSTED, 429, "RateLimitError", logging.INFO, resume=True),
    Kind.UNAVAILABLE: Rule(StatusCode.UNAVAILABLE, 503, "ServiceUnavailableError", logging.WARNING),
    Kind.DEADLINE_EXCEEDED: Rule(StatusCode.DEADLINE_EXCEEDED, 504, "TimeoutError", logging.INFO),
    Kind.SLOW_CALLER: Rule(StatusCode.CANCELLED, 408, "TimeoutError", logging.INFO),
    Kind.DIVERGED: Rule(StatusCode.ABORTED, 503, "ServiceUnavailableError", logging.WARNING),
    Kind.INTERNAL: Rule(StatusCode.INTERNAL, 500, "InternalServerError", logging.ERROR),
    Kind.PREEMPTED: _resumable(StatusCode.ABORTED, logging.INFO),
    Kind.HANDOFF_REFUSED: _resumable(StatusCode.FAILED_PRECONDITION, logging.WARNING),
    Kind.KV_LOAD_FAILED: _resumable(StatusCode.ABORTED, logging.WARNING),
    Kind.MEDIA_NEEDED: _resumable(StatusCode.FAILED_PRECONDITION, logging.INFO),
    Kind.DRAINING: _resumable(StatusCode.UNAVAILABLE, logging.INFO),
    Kind.WORKER_LOST: _resumable(StatusCode.UNAVAILABLE, logging.WARNING),
}

_WITHOUT_TRAILER = {
    StatusCode.UNAVAILABLE: Kind.UNAVAILABLE,
    StatusCode.CANCELLED: Kind.UNAVAILABLE,
    StatusCode.DEADLINE_EXCEEDED: Kind.DEADLINE_EXCEEDED,
    StatusCode.RESOURCE_EXHAUSTED: Kind.TOO_LARGE,
}


def report(error: Exception) -> ServeError:
    """Logs a failure once, at a boundary, and returns what the caller may see of it."""
    if not isinstance(error, ServeError):
        logger.error("request failed", exc_info=error, extra={"kind": Kind.INTERNAL.label})
        return ServeError(Kind.INTERNAL, f"internal error ({type(error).__name__}); the server's log has more")
    rule = RULES[error.kind]
    # The message of a caller's mistake may quote the request.
    detail = {"param": error.param[:64]} if rule.http_status < 500 else {"cause": error.message}
    logger.log(rule.log_level, "request failed", extra={"kind": error.kind.label, **detail})
    return error


def _clip(text: str, size: int) -> str:
    return text.encode(errors="replace")[:size].decode(errors="ignore")


def to_proto(error: ServeError) -> pb.Error:
    kind = f"ERROR_KIND_{error.kind.name}"
    return pb.Error(kind=kind, message=_clip(error.message, _MESSAGE_BYTES), param=_clip(error.param, 200))


def from_proto(error: pb.Error) -> ServeError:
    kind = next((kind for kind in Kind if kind.value == error.kind), Kind.INTERNAL)
    return ServeError(kind, error.message, error.param)


def from_rpc(error: grpc.RpcError) -> ServeError:
    """A failure of the transport itself has no trailer, and gets the nearest kind."""
    trailers: Any = error.trailing_metadata() or ()
    if typed := dict(tuple(trailers)).get(TRAILER):
        return from_proto(pb.Error.FromString(typed))
    return ServeError(_WITHOUT_TRAILER.get(error.code(), Kind.INTERNAL), error.details() or error.code().name)
