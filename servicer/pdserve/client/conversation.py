"""A chat of several turns, which sends each media item once and names it by id from then on."""

import contextlib
import secrets
import time
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from contextlib import aclosing, closing
from typing import Any, Generic, TypeVar

from pdserve.client.clients import Answer, AsyncClient, Client, chat
from pdserve.contract import deltas, validation
from pdserve_engine import limits
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_proto.v1 import inference_pb2 as pb


class Turn:
    """One question, over as many attempts as it takes to bring the media that the workers lack."""

    def __init__(
        self, request: pb.GenerateRequest, history: list[pb.Message], sources: dict[str, pb.Part], timeout: float | None
    ) -> None:
        """Once it is answered, the turn adds its messages to `history` and its media to `sources`."""
        self.answered = False
        self.events: list[pb.GenerateResponse] = []
        """The events of the latest attempt."""
        self._history = history
        self._sources = sources
        self._request = request
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._attached: dict[str, pb.Part] = {}
        self._resent: set[str] = set()
        self._to_upload: list[pb.Part] = []
        for part, media in validation.media_parts(request):
            if not media.uuid:
                media.uuid = secrets.token_hex(16)
                self._attached[media.uuid] = pb.Part.FromString(part.SerializeToString())
                media.ClearField("source")

    def seconds_left(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()

    def uploads(self) -> Iterator[pb.GenerateRequest]:
        """A request for each lost item that the turn has no room for. Tokenizing them puts the items on one worker."""
        while self._to_upload:
            chat = pb.Chat(messages=[pb.Message(role="user", parts=[self._to_upload.pop(), pb.Part(text="?")])])
            model, salt, key = self._request.model, self._request.cache_salt, next(iter(self._sources))
            yield pb.GenerateRequest(model=model, cache_salt=salt, chat=chat, prompt_cache_key=key)

    def request(self, streamed: bool) -> pb.GenerateRequest:
        (request := pb.GenerateRequest()).CopyFrom(self._request)
        request.whole = not streamed
        for part, media in validation.media_parts(request):
            if media.uuid in self._attached:
                part.CopyFrom(self._attached[media.uuid])
        return request

    def record(self, event: pb.GenerateResponse) -> pb.GenerateResponse:
        self.events.append(event)
        return event

    @contextlib.contextmanager
    def attempt(self, streamed: bool) -> Iterator[None]:
        """Adds the turn to the history if the block ends well. Swallows an error for media that can be sent again."""
        self.events = []
        try:
            yield
        except ServeError as error:
            lost = (set(error.media_ids) - self._resent) & self._sources.keys()
            if error.kind is not Kind.MEDIA_UNKNOWN or (streamed and self.events) or not lost:
                raise
            self._resend({uuid: self._sources[uuid] for uuid in lost})
            return
        answer = deltas.join(
            [event.delta for event in self.events if event.HasField("delta") and not event.delta.index]
        )
        reply = pb.Message(role="assistant", parts=[pb.Part(text=answer.text)])
        self._history += [self._request.chat.messages[-1], reply]
        self._sources |= self._attached
        self.answered = True

    def _resend(self, lost: dict[str, pb.Part]) -> None:
        self._resent |= lost.keys()
        sizes = (each.ByteSize() for each in (self._request, *self._attached.values(), *lost.values()))
        if sum(sizes) < limits.BODY_BYTES:
            self._attached |= lost
        else:
            self._to_upload += lost.values()


_C = TypeVar("_C", bound=Client | AsyncClient)


class _BaseConversation(Generic[_C]):
    def __init__(
        self, client: _C, *, system: str | None = None, model: str = "", cache_salt: str | None = None, **sampling: Any
    ) -> None:
        self._client = client
        self._history = [] if system is None else [pb.Message(role="system", parts=[pb.Part(text=system)])]
        self._sources: dict[str, pb.Part] = {}
        """Each media item of the history with its URL or bytes, by its id."""
        self._settings = pb.GenerateRequest(model=model, cache_salt=cache_salt, sampling=pb.SamplingOptions(**sampling))

    @property
    def messages(self) -> Sequence[pb.Message]:
        """The turns that were answered to their end. They name their media by id."""
        return self._history

    def _turn(self, text: str, timeout: float | None, options: dict[str, Any]) -> Turn:
        question = chat(text, **options)
        if len(question.chat.messages) > 1:
            raise invalid("give the system message to the conversation, not to one of its turns", "system")
        request = pb.GenerateRequest(chat=pb.Chat(messages=self._history))
        request.MergeFrom(self._settings)
        for field, _ in question.sampling.ListFields():  # Merging would append to a list instead of replacing it.
            request.sampling.ClearField(field.name)
        request.MergeFrom(question)
        return Turn(request, self._history, self._sources, timeout)


class Conversation(_BaseConversation[Client]):
    """A chat that sends each picture, video or recording once, and again by itself if the workers have lost it.

    Other keywords are fields of `SamplingOptions`. A turn takes the arguments of `chat`, and may override them.
    """

    def generate(
        self, text: str, *, timeout: float | None = None, **options: Any
    ) -> Generator[pb.GenerateResponse, None, None]:
        """Streams the answer to one more question. A turn that fails or is closed early is left out of the chat."""
        yield from self._answer(self._turn(text, timeout, options), streamed=True)

    def ask(self, text: str, *, timeout: float | None = None, **options: Any) -> Answer:
        turn = self._turn(text, timeout, options)
        for _ in self._answer(turn, streamed=False):
            pass
        return Answer.from_events(turn.events)

    def _answer(self, turn: Turn, streamed: bool) -> Generator[pb.GenerateResponse, None, None]:
        while not turn.answered:
            for upload in turn.uploads():
                self._client.tokenize(upload, timeout=turn.seconds_left())
            events = self._client.generate(turn.request(streamed), timeout=turn.seconds_left())
            with turn.attempt(streamed), closing(events):
                yield from map(turn.record, events)


class AsyncConversation(_BaseConversation[AsyncClient]):
    """`Conversation`, for an `AsyncClient`."""

    def generate(
        self, text: str, *, timeout: float | None = None, **options: Any
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        return self._answer(self._turn(text, timeout, options), streamed=True)

    async def ask(self, text: str, *, timeout: float | None = None, **options: Any) -> Answer:
        turn = self._turn(text, timeout, options)
        async for _ in self._answer(turn, streamed=False):
            pass
        return Answer.from_events(turn.events)

    async def _answer(self, turn: Turn, streamed: bool) -> AsyncGenerator[pb.GenerateResponse, None]:
        while not turn.answered:
            for upload in turn.uploads():
                await self._client.tokenize(upload, timeout=turn.seconds_left())
            events = self._client.generate(turn.request(streamed), timeout=turn.seconds_left())
            with turn.attempt(streamed):
                async with aclosing(events):
                    async for event in events:
                        yield turn.record(event)
