"""The access log: what is gathered about a request as it is served, and the one line that it ends as."""

import contextlib
import logging
import time
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from pdserve.router.config import RouterConfig
from pdserve.router.keys import Key
from pdserve_engine.errors import Kind
from pdserve_proto.v1 import inference_pb2 as pb

logger = logging.getLogger("pdserve.access")

_CALLERS_TEXT = 200


@dataclass(eq=False)
class PromptRecord:
    """What is reported of one prompt of a request."""

    model: str = ""
    usage: pb.Usage = field(default_factory=pb.Usage)
    open_choices: "dict[int, array[int]]" = field(default_factory=dict)
    """The tokens of each choice that has not finished."""
    legs: list[pb.Leg] = field(default_factory=list)
    resume_causes: list[Kind] = field(default_factory=list)
    queue_seconds: float = 0


@dataclass(slots=True)
class RequestRecord:
    """One request, as the access log and the metrics by model see it."""

    began: float = field(default_factory=time.monotonic)
    status: int | str = ""
    """HTTP's number, or gRPC's name."""
    outcome: str = ""
    key: Key | None = None
    model: str | None = None
    """None until the request has been read, and empty if it names none."""
    trace_id: str = ""
    first_token_seconds: float | None = None
    answers: Sequence[PromptRecord] = ()


_RECORD: ContextVar[RequestRecord | None] = ContextVar("request_record", default=None)


def current() -> RequestRecord:
    """The record of the request that this task serves. Outside a front, it is one that nobody reads."""
    return _RECORD.get() or RequestRecord()


@contextlib.contextmanager
def logged(config: RouterConfig, method: str, route: str, peer: str) -> Iterator[RequestRecord]:
    token = _RECORD.set(record := RequestRecord())
    try:
        yield record
    finally:
        _RECORD.reset(token)
        if config.access_log and route not in config.unlogged_routes and logger.isEnabledFor(logging.INFO):
            logger.info("request", extra={"method": method, "route": route[:_CALLERS_TEXT], **_fields(record, peer)})
        # A connection may keep a copy of this context, which must not keep the request's body.
        record.answers = ()


def _fields(record: RequestRecord, peer: str) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "status": record.status,
        "outcome": record.outcome,
        "peer": peer,
        "key": record.key.name if record.key else "",
        "model": (record.model or "")[:_CALLERS_TEXT],
        "trace_id": record.trace_id,
        "seconds": round(time.monotonic() - record.began, 4),
    }
    if record.first_token_seconds is not None:
        fields["first_token_seconds"] = round(record.first_token_seconds, 4)
    return fields | _work(record.answers) if record.answers else fields


def _work(answers: Sequence[PromptRecord]) -> dict[str, Any]:
    """A batch's prompts run side by side, so its counts are sums and its times are the longest."""
    legs = [leg for answer in answers for leg in answer.legs]
    unfinished = sum(len(tokens) for answer in answers for tokens in answer.open_choices.values())
    resumed = [cause.label for answer in answers for cause in answer.resume_causes]

    def seconds_on(role: int) -> float:
        return round(max(sum(leg.seconds for leg in answer.legs if leg.role == role) for answer in answers), 4)

    return {
        "prompt_tokens": sum(answer.usage.prompt_tokens for answer in answers),
        "cached_tokens": sum(answer.usage.cached_tokens for answer in answers),
        "completion_tokens": sum(answer.usage.completion_tokens for answer in answers) + unfinished,
        "queue_seconds": round(max(answer.queue_seconds for answer in answers), 4),
        "prefill_seconds": seconds_on(pb.ROLE_PREFILL),
        "decode_seconds": seconds_on(pb.ROLE_DECODE),
        "placement": _distinct(leg.placement for leg in legs),
        "placement_reason": _distinct(leg.placement_reason for leg in legs),
        "resumes": len(resumed),
        "resume_causes": _distinct(resumed),
    }


def _distinct(names: Iterable[str]) -> str:
    return "+".join(dict.fromkeys(filter(None, names)))
