"""The routes that generate nothing: `/tokenize`, `/detokenize` and `/v1/chat/completions/render`."""

from pdserve.contract import affinity
from pdserve.fronts.http.dialects.body import Body, Peek, conversation
from pdserve.fronts.http.dialects.dialect import Dialect
from pdserve.router.scheduling.token_estimate import PromptSummary


class Tokenize(Dialect):
    """From text or messages to token ids."""

    name, path, operation = "tokenize", "/tokenize", "tokenize"

    def peek(self, body: Body) -> list[Peek]:
        return [conversation(body, "prompt", "messages")]


class Detokenize(Dialect):
    """From token ids to text."""

    name, path, operation = "detokenize", "/detokenize", "detokenize"

    def peek(self, body: Body) -> list[Peek]:
        return [Peek(body.data, PromptSummary(0), affinity.key_of([affinity.sample(body.data)]))]


class RenderChat(Dialect):
    """From a chat request to the prompt and options that the engine would get."""

    name, path, operation = "chat_render", "/v1/chat/completions/render", "render"

    def peek(self, body: Body) -> list[Peek]:
        return [conversation(body, "messages")]
