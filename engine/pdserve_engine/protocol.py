"""What a worker needs of an engine. Failures are raised as `ServeError`."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

from pdserve_engine.text import Pipeline
from pdserve_engine.types import Facts, Job, Load, LoadedMedia, Output, Prefilled, Prompt, Request, Transfer

Health = Literal["ok", "stalled", "dead"]


class Stream(Protocol):
    async def next(self) -> Output:
        """Waits for more tokens. Do not call it once the job has stopped or reached its length."""

    async def pump(self, take: Callable[[Output], bool]) -> None:
        """Gives `take` each further output until it returns true. Unlike `next`, it wakes no task per token."""

    def close(self) -> None:
        """Stops the job, and settles its transfer if it has not been read."""


class Engine(Protocol):
    facts: Facts

    async def render(self, request: Request, media: Sequence[LoadedMedia]) -> Prompt:
        """Applies the template, tokenizes, processes the media and resolves the options."""

    def identify(self, prompt: Prompt) -> bytes:
        """Describes the prompt's media without its content. May raise anything."""

    def restore(self, identity: bytes, token_ids: Sequence[int], /) -> Any:
        """Turns an identity into `Prompt.media`. May raise anything."""

    def pipeline(self, prompt: Prompt, index: int) -> Pipeline:
        """A new text pipeline for one choice."""

    async def prefill(self, job: Job) -> Prefilled:
        """Computes the job's KV and holds it. If it raises or is cancelled, nothing is held."""

    def free(self, transfer: Transfer) -> None:
        """On the engine that holds the KV: frees it."""

    def check(self, transfer: Transfer, tokens: int) -> None:
        """Raises `ValueError` unless the transfer is safe to load as this many tokens."""

    async def submit(self, job: Job, transfer: Transfer | None) -> Stream:
        """Starts generating. The stream takes over the transfer; if this raises, the caller keeps it."""

    def release(self, transfer: Transfer) -> None:
        """On the engine that would have loaded the KV: tells its holder to free it."""

    def load(self) -> Load: ...

    def health(self) -> Health: ...

    async def close(self) -> None: ...
