"""What an HTTP API has to supply: a way to peek at a body, to write events, and to write an error."""

import abc
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from msgspec.json import encode

from pdserve.contract import affinity, errors
from pdserve.contract.deltas import AnyDelta
from pdserve.fronts.http.dialects.body import Body, Peek, peek_conversation
from pdserve.router.request.outbox import Batch
from pdserve.router.router import Reply
from pdserve.router.scheduling.token_estimate import PromptSummary
from pdserve_engine.errors import ServeError

Json = dict[str, Any]


def event(payload: Json) -> bytes:
    return b"data: %b\n\n" % encode(payload)


def openai_error(error: ServeError) -> Json:
    rule, wire = errors.RULES[error.kind], errors.to_proto(error)
    fields = {"message": wire.message, "type": rule.openai_type, "param": wire.param or None}
    missing = {"media_ids": error.media_ids} if error.media_ids else {}
    return {"error": {**fields, "code": rule.http_status, **missing}}


class Writer(abc.ABC):
    """Writes one reply. It is made after the first batch, when at least one answer has its prompt."""

    def __init__(self, dialect: "Dialect", reply: Reply, request_id: str, model: str) -> None:
        self.dialect = dialect
        self.reply = reply
        self.request_id = request_id
        self.model = model
        self.streamed = reply.outbox.streamed

    @abc.abstractmethod
    def whole(self, batch: Batch) -> Iterable[bytes]:
        """A reply that is not streamed, in pieces that are each quick to make."""

    @abc.abstractmethod
    def chunks(self, batch: Batch) -> Iterable[bytes]:
        """A stream's next events."""

    @abc.abstractmethod
    def end(self) -> Iterable[bytes]:
        """The events that follow a stream's last delta."""

    def quick_chunk(self, number: int, delta: AnyDelta) -> bytes | None:
        """One delta's events, if they are quick to make. With None, the delta comes to `chunks` instead."""
        return None

    def error(self, error: ServeError) -> bytes:
        """The last event of a stream that has failed. It must not pass for the end of a whole answer."""
        return self.dialect.stream_error(error)


@dataclass(frozen=True)
class Dialect:
    """One route's API. `app.py` lists them."""

    name: str
    """The name under which a worker finds its reader for this dialect."""
    path: str
    operation: str
    """The name of a request's span."""
    prompt_fields: tuple[str, ...] = ("messages",)
    """The body's fields that hold text or messages, in the prompt's order."""
    writer: type[Writer] | None = None
    """None for a route that generates nothing. A worker then renders the body, and writes the reply itself."""
    prepares: ClassVar[bool] = False
    """Its prompt is only made ready for a later request."""

    def for_body(self, body: Body) -> "Dialect":
        """The dialect that reads this body, on a route that takes more than one."""
        return self

    def peek(self, body: Body) -> list[Peek]:
        """What the router needs to know of each prompt in the body."""
        if not self.prompt_fields:
            return [Peek(body.data, PromptSummary(0), affinity.key_of([affinity.sample(body.data)]))]
        return [peek_conversation(body, *self.prompt_fields)]

    def choices(self, body: Body) -> int:
        return 1

    def error(self, error: ServeError) -> Json:
        return openai_error(error)

    def refusal_events(self, error: ServeError, headers: Mapping[str, str]) -> bytes | None:
        """The events to send with status 200, in place of an error status, if a stream fails before it begins."""
        return None

    def stream_error(self, error: ServeError) -> bytes:
        return event(self.error(error))
