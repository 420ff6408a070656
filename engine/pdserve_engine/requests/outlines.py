"""What a worker tells the router about an HTTP reply, beside the deltas."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct


class ReplyShape(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the router has to know of a chat or completion request, and of the worker's flags, to write the reply."""

    role: str = "assistant"
    echo: bool = False
    logprobs: bool = False
    tokens_as_ids: bool = False
    token_ids: bool = False
    prompt_token_ids: bool = False
    prompt_text: str | None = None
    final_usage: bool = False
    running_usage: bool = False
    prompt_details: bool = False
    media_tokens: Mapping[str, int] | None = None
    fingerprint: str | None = None


class CallForm(Struct, frozen=True):
    """How a call of one tool is written in a response."""

    item: Literal["function_call", "custom_tool_call", "tool_search_call"]
    name: str
    namespace: str | None = None


class ResponseOutline(Struct, frozen=True):
    """What the router needs, beside the deltas, to write a Responses reply."""

    response: dict[str, Any]
    """The response before it has any output. It repeats much of the request."""
    calls: dict[str, CallForm] = {}
    """Each tool's form of call, by the name that the model writes. Any other name is a plain function's."""
    marks_cuts: bool = True
    """Whether the last item and the last event also say "incomplete" when the answer reaches its token limit."""
    always_has_message: bool = False
    """Whether a reply that is not streamed has a message even when it has no text."""
    tokens_as_ids: bool = False
    """Whether logprobs name tokens by their ids."""


class MessageOutline(Struct, frozen=True):
    """What the router needs, beside the deltas, to write a Messages reply."""

    cache_usage: bool = False
    """Whether usage counts the prompt tokens that were read from the cache, or written to it, apart from the rest."""
    cache_usage_at_start: bool = False
    """Whether the usage in a stream's first event also counts the cached tokens apart."""
