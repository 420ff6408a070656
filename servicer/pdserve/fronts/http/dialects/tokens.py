"""The routes that generate nothing: `/tokenize`, `/detokenize` and `/v1/chat/completions/render`."""

from pdserve.contract import affinity
from pdserve.fronts.http.dialects.body import Body, Peek
from pdserve.fronts.http.dialects.dialect import Dialect
from pdserve.router.scheduling.token_estimate import PromptSummary


class Tokenize(Dialect):
    """Turns text or messages into token ids."""

    name, path, operation = "tokenize", "/tokenize", "tokenize"
    prompt_fields = ("prompt", "messages")


class Detokenize(Dialect):
    """Turns token ids into text."""

    name, path, operation = "detokenize", "/detokenize", "detokenize"

    def peek(self, body: Body) -> list[Peek]:
        return [Peek(body.data, PromptSummary(0), affinity.key_of([affinity.sample(body.data)]))]


class RenderChat(Dialect):
    """Turns a chat request into the prompt and options that the engine would get."""

    name, path, operation = "chat_render", "/v1/chat/completions/render", "render"
