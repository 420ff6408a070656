"""What the load generator needs from an endpoint, and what it notes about each request."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

Body = dict[str, Any]
"""An OpenAI request body: chat if it has `messages`, otherwise a completion."""

Api = Literal["chat", "completions"]


class RequestFailed(Exception):
    """A request has failed. The report groups failures by `cause`, so what varies belongs in `detail`."""

    def __init__(self, cause: str, detail: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.detail = " ".join(detail[:2000].split())[:300]


@dataclass(slots=True)
class BenchRecord:
    """What the load generator notes about one request. Times are readings of `time.perf_counter`."""

    sent: float = 0
    chunks: list[float] = field(default_factory=list)
    """When each chunk that carried generated output arrived."""
    ended: float = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    failure: RequestFailed | None = None
    turn: int = 0
    """The request's place in its conversation, counted from 0."""
    answer: list[str] | None = None
    """The pieces of the answer's text. They are collected only if the sender has put a list here."""


class Target(Protocol):
    async def model(self) -> str:
        """The name to ask for when the user gave none. Raises `SetupError` if the endpoint cannot be reached."""

    async def context_tokens(self, model: str) -> int | None:
        """The model's context length, if the endpoint states it."""

    def encode(self, body: Body) -> bytes:
        """Does all the work on a request that can be done before the clock starts."""

    def encode_message(self, message: Body) -> bytes:
        """Encodes one chat message ahead of time, in the form that `extended` takes."""

    def extended(self, payload: bytes, messages: Sequence[bytes]) -> bytes:
        """A chat request with more messages at its end. It only copies, since other streams are being timed."""

    async def send(self, payload: bytes, record: BenchRecord) -> None:
        """Sends a request, and records its chunks' times and its token counts. Raises `RequestFailed`."""

    async def close(self) -> None: ...
