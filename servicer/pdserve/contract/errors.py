"""The one table of what each kind of failure means on each front, and its form on the wire."""

import itertools
import logging
import math
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import grpc
from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2
from grpc import StatusCode

from pdserve_engine.errors import Kind, ServeError
from pdserve_proto.v1 import inference_pb2 as pb

logger = logging.getLogger(__name__)


class CallerGone(Exception):
    """An HTTP caller has hung up."""


class Unreachable(ServeError):
    """The connection to a server could not be made, or broke."""


# What a write raises once the caller has hung up.
CALLER_GONE = (CallerGone, grpc.aio.InternalError)

# OpenAI's and Anthropic's SDKs retry every 503, unless this header says "false".
SHOULD_RETRY_HEADER = "x-should-retry"
TRAILER = "pdserve-error-bin"
_STATUS_TRAILER = "grpc-status-details-bin"
# gRPC refuses trailers over 8 KiB. This leaves room for their names, and for the headers that may come with them.
_TRAILER_BYTES = 7400
_MESSAGE_BYTES = 1200
_MEDIA_IDS_BYTES = 2500


@dataclass(frozen=True)
class Rule:
    """What one kind of failure means to each front and to the log."""

    code: StatusCode
    http_status: int
    openai_type: str
    log_level: int


def _unavailable(code: StatusCode, log_level: int) -> Rule:
    return Rule(code, 503, "ServiceUnavailableError", log_level)


RULES = {
    Kind.INVALID_REQUEST: Rule(StatusCode.INVALID_ARGUMENT, 400, "BadRequestError", logging.INFO),
    Kind.MODEL_NOT_FOUND: Rule(StatusCode.NOT_FOUND, 404, "NotFoundError", logging.INFO),
    Kind.UNAUTHENTICATED: Rule(StatusCode.UNAUTHENTICATED, 401, "AuthenticationError", logging.INFO),
    Kind.TOO_LARGE: Rule(StatusCode.INVALID_ARGUMENT, 413, "BadRequestError", logging.INFO),
    Kind.OVERLOADED: Rule(StatusCode.RESOURCE_EXHAUSTED, 429, "RateLimitError", logging.INFO),
    Kind.UNAVAILABLE: _unavailable(StatusCode.UNAVAILABLE, logging.WARNING),
    Kind.DEADLINE_EXCEEDED: Rule(StatusCode.DEADLINE_EXCEEDED, 504, "TimeoutError", logging.INFO),
    Kind.SLOW_CALLER: Rule(StatusCode.CANCELLED, 408, "TimeoutError", logging.INFO),
    Kind.DIVERGED: _unavailable(StatusCode.ABORTED, logging.WARNING),
    Kind.INTERNAL: Rule(StatusCode.INTERNAL, 500, "InternalServerError", logging.ERROR),
    Kind.PREEMPTED: _unavailable(StatusCode.ABORTED, logging.INFO),
    Kind.HANDOFF_REFUSED: _unavailable(StatusCode.FAILED_PRECONDITION, logging.WARNING),
    Kind.KV_LOAD_FAILED: _unavailable(StatusCode.ABORTED, logging.WARNING),
    Kind.MEDIA_NEEDED: _unavailable(StatusCode.FAILED_PRECONDITION, logging.INFO),
    Kind.DRAINING: _unavailable(StatusCode.UNAVAILABLE, logging.INFO),
    Kind.WORKER_LOST: _unavailable(StatusCode.UNAVAILABLE, logging.WARNING),
    Kind.STALLED: _unavailable(StatusCode.ABORTED, logging.WARNING),
    Kind.MEDIA_UNKNOWN: Rule(StatusCode.FAILED_PRECONDITION, 400, "MediaUnknownError", logging.INFO),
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
    ends = itertools.accumulate(len(uuid.encode()) + 3 for uuid in error.media_ids)
    return pb.Error(
        kind=kind,
        message=_clip(error.message, _MESSAGE_BYTES),
        param=_clip(error.param, 200),
        retry_after_seconds=error.retry_after_seconds,
        failed_earlier=error.failed_earlier,
        media_ids=[uuid for uuid, end in zip(error.media_ids, ends, strict=True) if end <= _MEDIA_IDS_BYTES],
        do_not_retry=error.do_not_retry,
    )


def to_rpc(error: ServeError) -> tuple[str, tuple[tuple[str, str | bytes], ...]]:
    """A failed call's message and trailers. The message travels three times, and is whole at least in `TRAILER`."""
    wire = to_proto(error)
    own, status = wire.SerializeToString(), _status(error, wire)
    # The message is percent-encoded on its way, and the binary trailers may be in base64.
    while len(quote(status.message, safe=" ")) + (len(own) + status.ByteSize()) * 4 / 3 > _TRAILER_BYTES:
        status.message = status.message[: len(status.message) * 3 // 4]
    trailers: list[tuple[str, str | bytes]] = [(TRAILER, own), (_STATUS_TRAILER, status.SerializeToString())]
    if error.kind is Kind.OVERLOADED and not error.do_not_retry:
        trailers.append(("grpc-retry-pushback-ms", str(1000 * retry_after(error))))
    elif error.do_not_retry:  # A negative wait turns off the retry policy of any gRPC client.
        trailers.append(("grpc-retry-pushback-ms", "-1"))
    return status.message, tuple(trailers)


def _status(error: ServeError, wire: pb.Error) -> status_pb2.Status:
    details: list[Message] = [error_details_pb2.ErrorInfo(reason=error.kind.name, domain="pdserve")]
    if wire.param:
        details.append(error_details_pb2.BadRequest(field_violations=[{"field": wire.param}]))
    if error.retryable:
        details.append(error_details_pb2.RetryInfo(retry_delay={"seconds": retry_after(error)}))
    status = status_pb2.Status(code=RULES[error.kind].code.value[0], message=wire.message)
    for detail in details:
        status.details.add().Pack(detail)
    return status


def retry_after(error: ServeError) -> int:
    """The wait before a retry in whole seconds, for a header."""
    return max(1, math.ceil(error.retry_after_seconds))


def from_proto(error: pb.Error) -> ServeError:
    kind = next((kind for kind in Kind if kind.value == error.kind), Kind.INTERNAL)
    return ServeError(
        kind,
        error.message,
        error.param,
        retry_after_seconds=error.retry_after_seconds,
        failed_earlier=error.failed_earlier,
        media_ids=list(error.media_ids),
        do_not_retry=error.do_not_retry,
    )


def from_rpc(error: grpc.RpcError) -> ServeError:
    """A failure of the transport itself has no trailer, and gets the nearest kind."""
    trailers: Any = error.trailing_metadata() or ()
    if typed := dict(tuple(trailers)).get(TRAILER):
        return from_proto(pb.Error.FromString(typed))
    failure = Unreachable if error.code() is StatusCode.UNAVAILABLE else ServeError
    kind = _WITHOUT_TRAILER.get(error.code(), Kind.INTERNAL)
    problem = "the call did not end within its timeout" if kind is Kind.DEADLINE_EXCEEDED else error.details()
    return failure(kind, problem or error.code().name)
