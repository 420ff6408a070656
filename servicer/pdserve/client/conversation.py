"""A chat of several turns, which sends each media item once and names it by id from then on."""

import contextlib
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Sequence
from contextlib import aclosing, closing
from typing import Any, Generic, TypeVar

from pdserve.client import requests
from pdserve.client.answer import Answer
from pdserve.client.clients import AsyncClient, Client
from pdserve.client.messages import Fields, Sources
from pdserve.client.retries import Deadline
from pdserve.contract import validation
from pdserve_engine import limits
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_engine.requests.bodies import new_media_id
from pdserve_proto.v1 import inference_pb2 as pb


class Turn:
    """One question, over as many attempts as it takes to bring the media that the workers lack."""

    def __init__(
        self,
        request: pb.GenerateRequest,
        history: list[pb.Message],
        sources: dict[str, pb.Part],
        waiting: list[pb.Part],
        timeout: float | None,
    ) -> None:
        """An answered turn adds its messages to `history` and its media to `sources`, and empties `waiting`."""
        self._waiting = waiting
        self.is_prepared = False
        self.answer: Answer | None = None
        self.deadline = Deadline(timeout)
        self._streamed: list[pb.GenerateResponse] = []
        self._history = history
        self._earlier = len(history)
        self._sources = sources
        self._request = request
        self._attached: dict[str, pb.Part] = {}
        self._resent: set[str] = set()
        self._to_upload: list[pb.Part] = []
        for part, media in validation.media_parts(request):
            if not media.uuid:
                media.uuid = new_media_id()
                self._attached[media.uuid] = pb.Part.FromString(part.SerializeToString())
                media.ClearField("source")

    def uploads(self) -> Iterator[pb.GenerateRequest]:
        """A request for each lost item that the turn has no room for. Tokenizing them puts the items on one worker."""
        while self._to_upload:
            chat = pb.Chat(messages=[pb.Message(role="user", parts=[self._to_upload.pop(), pb.Part(text="?")])])
            model, salt, key = self._request.model, self._request.cache_salt, next(iter(self._sources))
            yield pb.GenerateRequest(model=model, cache_salt=salt, chat=chat, prompt_cache_key=key)

    def request(self) -> pb.GenerateRequest:
        (request := pb.GenerateRequest()).CopyFrom(self._request)
        for part, media in validation.media_parts(request):
            if media.uuid in self._attached:
                part.CopyFrom(self._attached[media.uuid])
        return request

    def record(self, event: pb.GenerateResponse) -> pb.GenerateResponse:
        self._streamed.append(event)
        return event

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Adds the turn to the history if the block ends well. Swallows an error for media that can be sent again."""
        try:
            yield
        except ServeError as error:
            lost = (set(error.media_ids) - self._resent) & self._sources.keys()
            if error.kind is not Kind.MEDIA_UNKNOWN or self._streamed or not lost:
                raise
            self._resend({uuid: self._sources[uuid] for uuid in lost})
            return
        self._sources |= self._attached
        if self.is_prepared:
            self._waiting[:] = pb.Message.FromString(self._request.chat.messages[-1].SerializeToString()).parts
            return
        self._waiting.clear()
        self.answer = self.answer or Answer.from_events(self._streamed)
        messages = self._with_reply(self.answer.message)
        self._history[: self._earlier] = messages[: self._earlier]  # Their media may have been given ids.
        self._history += messages[self._earlier :]

    def _with_reply(self, reply: pb.Message) -> list[pb.Message]:
        # A copy frees the bytes of the media that were cleared, which protobuf keeps for as long as their message.
        messages = list(pb.Chat.FromString(self._request.chat.SerializeToString()).messages)
        if not self._request.chat.continue_final_message:
            return [*messages, reply]
        last = messages[-1]
        if last.parts and last.parts[-1].HasField("text"):
            last.parts[-1].text += "".join(part.text for part in reply.parts)
        else:
            last.parts.extend(reply.parts)
        last.tool_calls.extend(reply.tool_calls)
        return messages

    def _resend(self, lost: dict[str, pb.Part]) -> None:
        self._resent |= lost.keys()
        sizes = (each.ByteSize() for each in (self._request, *self._attached.values(), *lost.values()))
        if sum(sizes) < limits.BODY_BYTES:
            self._attached |= lost
        else:
            self._to_upload += lost.values()


_MEDIA = ("images", "videos", "audio")
_C = TypeVar("_C", bound=Client | AsyncClient)


class _BaseConversation(Generic[_C]):
    def __init__(
        self, client: _C, *, system: str | None = None, messages: Iterable[pb.Message | Fields] = (), **options: Any
    ) -> None:
        self._client = client
        self._history = requests.history(system, messages)
        self._sources: dict[str, pb.Part] = {}
        """Each media item of the history with its URL or bytes, by its id."""
        self._waiting: list[pb.Part] = []
        """The media that has been attached for the next question."""
        # An iterator would be used up by the first request.
        self._options = {name: list(value) if isinstance(value, Iterator) else value for name, value in options.items()}
        requests.with_options(self._options)  # A mistake shows here, and not at the first turn.

    @property
    def messages(self) -> Sequence[pb.Message]:
        """The turns that were answered to their end. They name their media by id."""
        return self._history

    def _turn(self, text: str | None, timeout: float | None, keywords: dict[str, Any]) -> Turn:
        if keywords.get("system") is not None:
            raise invalid("give the system message to the conversation, not to one of its turns", "system")
        own = {name for name, value in keywords.items() if value is not None}
        if own.intersection(requests.CONSTRAINTS):
            own.update(requests.CONSTRAINTS)
        keywords |= {name: value for name, value in self._options.items() if name not in own}
        earlier = self._history + requests.history(None, keywords.pop("messages", ()))
        # Attached media goes in front of the user's message. An empty text makes sure that there is one.
        request = requests.chat("" if text is None and self._waiting else text, messages=earlier, **keywords)
        if self._waiting:
            parts = request.chat.messages[-1].parts
            if text is None:
                del parts[-1]
            for part in reversed(self._waiting):
                parts.insert(0, part)
        if len(request.chat.messages) == len(self._history) and not self._awaits_answer(request):
            raise TypeError("a turn needs text, media, tool_results or messages")
        return Turn(request, self._history, self._sources, self._waiting, timeout)

    def _attaching(self, media: Iterable[Sources], timeout: float | None) -> Turn:
        given = dict(zip(_MEDIA, media, strict=True))
        if not any(given.values()):
            raise TypeError("attach needs images, videos or audio")
        return self._turn(None, timeout, given | {"priority": 0})

    def _awaits_answer(self, request: pb.GenerateRequest) -> bool:
        return request.chat.continue_final_message or self._history[-1].role not in ("system", "assistant")


class Conversation(_BaseConversation[Client]):
    """A chat that sends each picture, video or recording once, and again by itself if the workers have lost it.

    Other keywords are the options of `chat`, for every turn. A turn takes the arguments of `chat`, and overrides them.
    """

    def generate(
        self, text: str | None = None, *, timeout: float | None = None, **options: Any
    ) -> Generator[pb.GenerateResponse, None, None]:
        """Streams the answer to one more question. A turn that fails or is closed early is left out of the chat."""
        turn = self._turn(text, timeout, options)
        while not turn.answer:
            events = self._client.generate(self._next_request(turn), timeout=turn.deadline.seconds_left())
            with turn.attempt(), closing(events):
                yield from map(turn.record, events)

    def ask(self, text: str | None = None, *, timeout: float | None = None, **options: Any) -> Answer:
        turn = self._turn(text, timeout, options)
        while not turn.answer:
            request = self._next_request(turn)
            with turn.attempt():
                turn.answer = self._client.complete(request, timeout=turn.deadline.seconds_left())
        return turn.answer

    def attach(
        self, *, images: Sources = (), videos: Sources = (), audio: Sources = (), timeout: float | None = None
    ) -> None:
        """Has media computed now, and puts it in front of the next question."""
        turn = self._attaching((images, videos, audio), timeout)
        while not turn.is_prepared:
            request = self._next_request(turn)
            with turn.attempt():
                self._client.prepare(request, timeout=turn.deadline.seconds_left())
                turn.is_prepared = True

    def _next_request(self, turn: Turn) -> pb.GenerateRequest:
        for upload in turn.uploads():
            self._client.tokenize(upload, timeout=turn.deadline.seconds_left())
        return turn.request()


class AsyncConversation(_BaseConversation[AsyncClient]):
    """`Conversation`, for an `AsyncClient`."""

    async def generate(
        self, text: str | None = None, *, timeout: float | None = None, **options: Any
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        turn = self._turn(text, timeout, options)
        while not turn.answer:
            events = self._client.generate(await self._next_request(turn), timeout=turn.deadline.seconds_left())
            with turn.attempt():
                async with aclosing(events):
                    async for event in events:
                        yield turn.record(event)

    async def ask(self, text: str | None = None, *, timeout: float | None = None, **options: Any) -> Answer:
        turn = self._turn(text, timeout, options)
        while not turn.answer:
            request = await self._next_request(turn)
            with turn.attempt():
                turn.answer = await self._client.complete(request, timeout=turn.deadline.seconds_left())
        return turn.answer

    async def attach(
        self, *, images: Sources = (), videos: Sources = (), audio: Sources = (), timeout: float | None = None
    ) -> None:
        turn = self._attaching((images, videos, audio), timeout)
        while not turn.is_prepared:
            request = await self._next_request(turn)
            with turn.attempt():
                await self._client.prepare(request, timeout=turn.deadline.seconds_left())
                turn.is_prepared = True

    async def _next_request(self, turn: Turn) -> pb.GenerateRequest:
        for upload in turn.uploads():
            await self._client.tokenize(upload, timeout=turn.deadline.seconds_left())
        return turn.request()
