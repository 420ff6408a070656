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
from pdserve.router.reporting.stopwatch import Stopwatch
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
    finish_reasons: list[pb.FinishReason] = field(default_factory=list)
    resume_causes: list[Kind] = field(default_factory=list)
    times: Stopwatch = field(default_factory=Stopwatch)

    @property
    def generated(self) -> int:
        """The answer's tokens, including those of choices that were cut off."""
        return self.usage.completion_tokens + sum(map(len, self.open_choices.values()))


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
    body_wait_seconds: float = 0
    """How long it waited for `--body-budget`."""
    answers: Sequence[PromptRecord] = ()

    def times(self) -> tuple[float, dict[str, float]]:
        """Its seconds so far, and their parts: the stages of its slowest prompt, and what came before the prompts."""
        if not self.answers:
            return time.monotonic() - self.began, {}
        parts = min((answer.times.read() for answer in self.answers), key=lambda each: each["send_seconds"])
        seconds = time.monotonic() - self.began
        parts["queue_seconds"] += self.body_wait_seconds
        parts["receive_seconds"] = max(0, seconds - sum(parts.values()))
        return seconds, parts

    def tokens(self) -> dict[str, int]:
        return {
            "prompt": sum(answer.usage.prompt_tokens for answer in self.answers),
            "cached": sum(answer.usage.cached_tokens for answer in self.answers),
            "completion": sum(answer.generated for answer in self.answers),
        }


_RECORD: ContextVar[RequestRecord | None] = ContextVar("request_record", default=None)


def current() -> RequestRecord:
    """The record of the request that this task serves. Outside a front, it is one that nobody reads."""
    return _RECORD.get() or RequestRecord()


@contextlib.contextmanager
def waiting_for_budget() -> Iterator[None]:
    since = time.monotonic()
    yield
    current().body_wait_seconds = time.monotonic() - since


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
    seconds, parts = record.times()
    fields: dict[str, Any] = {
        "status": record.status,
        "outcome": record.outcome,
        "peer": peer,
        "key": record.key.name if record.key else "",
        "model": (record.model or "")[:_CALLERS_TEXT],
        "trace_id": record.trace_id,
        "seconds": round(seconds, 4),
    }
    if record.first_token_seconds is not None:
        fields["first_token_seconds"] = round(record.first_token_seconds, 4)
    return fields | _work(record, parts) if record.answers else fields


def _work(record: RequestRecord, parts: dict[str, float]) -> dict[str, Any]:
    """A request's prompts run side by side, so its counts are sums and its times are the longest."""
    answers = record.answers
    legs = [leg for answer in answers for leg in answer.legs]
    resumed = [cause.label for answer in answers for cause in answer.resume_causes]

    def seconds_on(role: int) -> float:
        return round(max(sum(leg.seconds for leg in answer.legs if leg.role == role) for answer in answers), 4)

    return {
        **{f"{kind}_tokens": count for kind, count in record.tokens().items()},
        **{name: round(seconds, 4) for name, seconds in parts.items()},
        "prefill_worker": _distinct(leg.address for leg in legs if leg.role == pb.ROLE_PREFILL),
        "decode_worker": _distinct(leg.address for leg in legs if leg.role == pb.ROLE_DECODE),
        "prefill_seconds": seconds_on(pb.ROLE_PREFILL),
        "decode_seconds": seconds_on(pb.ROLE_DECODE),
        "placement": _distinct(leg.placement for leg in legs),
        "placement_reason": _distinct(leg.placement_reason for leg in legs),
        "resumes": len(resumed),
        "resume_causes": _distinct(resumed),
    }


def _distinct(names: Iterable[str]) -> str:
    return "+".join(dict.fromkeys(filter(None, names)))
