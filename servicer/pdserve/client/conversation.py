"""A conversation's turns, and which of their media the next request has to bring. It sends nothing itself."""

import contextlib
import secrets
import time
from collections.abc import Iterator

from pdserve import deltas, validation
from pdserve_engine import limits
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_proto.v1 import inference_pb2 as pb


class History:
    """The turns so far, shared by both conversation helpers."""

    def __init__(self, system: str | None) -> None:
        self.messages = [] if system is None else [pb.Message(role="system", parts=[pb.Part(text=system)])]
        self.sources: dict[str, pb.Part] = {}
        """Each item whole, by its id."""

    def turn(self, settings: pb.GenerateRequest, question: pb.GenerateRequest, timeout: float | None) -> "Turn":
        if len(question.chat.messages) > 1:
            raise invalid("give the system message to the conversation, not to one of its turns", "system")
        request = pb.GenerateRequest(chat=pb.Chat(messages=self.messages))
        request.MergeFrom(settings)
        for field, _ in question.sampling.ListFields():  # A list would be added to.
            request.sampling.ClearField(field.name)
        request.MergeFrom(question)
        return Turn(self, request, timeout)


class Turn:
    """One question, over as many attempts as it takes to bring the media that the workers lack."""

    def __init__(self, history: History, request: pb.GenerateRequest, timeout: float | None) -> None:
        self.answered = False
        self.events: list[pb.GenerateResponse] = []
        """Of the latest attempt."""
        self._history = history
        self._request = request
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._bringing: dict[str, pb.Part] = {}
        self._resent: set[str] = set()
        self._ahead: list[pb.Part] = []
        for part, media in validation.media_parts(request):
            if not media.uuid:
                media.uuid = secrets.token_hex(16)
                self._bringing[media.uuid] = pb.Part.FromString(part.SerializeToString())
                media.ClearField("source")

    def seconds_left(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()

    def uploads(self) -> Iterator[pb.GenerateRequest]:
        """Lost media that the request has no room for. Tokenizing these puts it on one worker."""
        while self._ahead:
            chat = pb.Chat(messages=[pb.Message(role="user", parts=[self._ahead.pop(), pb.Part(text="?")])])
            model, salt, key = self._request.model, self._request.cache_salt, next(iter(self._history.sources))
            yield pb.GenerateRequest(model=model, cache_salt=salt, chat=chat, prompt_cache_key=key)

    def request(self, streamed: bool) -> pb.GenerateRequest:
        (request := pb.GenerateRequest()).CopyFrom(self._request)
        request.whole = not streamed
        for part, media in validation.media_parts(request):
            if media.uuid in self._bringing:
                part.CopyFrom(self._bringing[media.uuid])
        return request

    def note(self, event: pb.GenerateResponse) -> pb.GenerateResponse:
        self.events.append(event)
        return event

    @contextlib.contextmanager
    def attempt(self, streamed: bool) -> Iterator[None]:
        """The turn joins the history if the block ends well. A miss is swallowed if another attempt can mend it."""
        history, self.events = self._history, []
        try:
            yield
        except ServeError as error:
            lost = (set(error.media_ids) - self._resent) & history.sources.keys()
            if error.kind is not Kind.MEDIA_UNKNOWN or (streamed and self.events) or not lost:
                raise
            self._resend({uuid: history.sources[uuid] for uuid in lost})
            return
        answer = deltas.join(
            [event.delta for event in self.events if event.HasField("delta") and not event.delta.index]
        )
        reply = pb.Message(role="assistant", parts=[pb.Part(text=answer.text)])
        history.messages += [self._request.chat.messages[-1], reply]
        history.sources |= self._bringing
        self.answered = True

    def _resend(self, lost: dict[str, pb.Part]) -> None:
        self._resent |= lost.keys()
        sizes = (each.ByteSize() for each in (self._request, *self._bringing.values(), *lost.values()))
        if sum(sizes) < limits.BODY_BYTES:
            self._bringing |= lost
        else:
            self._ahead += lost.values()
