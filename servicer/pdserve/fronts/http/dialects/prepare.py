"""`/v1/prepare`, which takes a chat's body. Prefill computes it as a chat of one token, and that token is dropped."""

from collections.abc import Iterable

from msgspec.json import encode

from pdserve.contract import json_text
from pdserve.fronts.http.dialects.body import Body, Peek
from pdserve.fronts.http.dialects.dialect import Dialect, Writer
from pdserve.router.request.outbox import Batch
from pdserve_engine.errors import invalid
from pdserve_engine.requests import bodies

# These would make the answer longer, or have decode compute it.
_FOR_THE_ANSWER = ("n", "max_completion_tokens", "min_tokens", "seed", "stream_options", "prompt_logprobs", "echo")


class Prepare(Dialect):
    prepares = True

    def peek(self, body: Body) -> list[Peek]:
        if body.get("stream", bool, False):
            raise invalid("there is nothing to stream, since nothing is generated", "stream")
        fields = json_text.parse(body.data, "the body")
        fields = {name: value for name, value in fields.items() if name not in _FOR_THE_ANSWER} | {"max_tokens": 1}
        if isinstance(messages := fields.get("messages"), list):
            bodies.give_ids(messages)
        (as_sent,), (peek,) = super().peek(body), super().peek(Body(bytearray(encode(fields)), None))
        return [peek._replace(summary=peek.summary.also_known_as(as_sent.summary))]


class PreparedWriter(Writer):
    def whole(self, batch: Batch) -> Iterable[bytes]:
        (answer,) = self.reply.answers
        usage = {"prompt_tokens": answer.usage.prompt_tokens, "cached_tokens": answer.usage.cached_tokens}
        yield encode(
            {"object": "prepared", "model": self.model, "media_ids": answer.summary.ids.in_order, "usage": usage}
        )

    def chunks(self, batch: Batch) -> Iterable[bytes]:
        return ()

    def end(self) -> Iterable[bytes]:
        return ()
