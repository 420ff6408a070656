"""What a worker tells the router about a Responses or Messages reply, beside the deltas."""

from typing import Any, Literal

from msgspec import Struct


class CallForm(Struct, frozen=True):
    """How a call of one tool is written in a response."""

    item: Literal["function_call", "custom_tool_call", "tool_search_call"]
    name: str
    namespace: str | None = None


class ResponseOutline(Struct, frozen=True):
    """For a Responses reply."""

    response: dict[str, Any]
    """The response before it has any output. It repeats much of the request."""
    calls: dict[str, CallForm] = {}
    """By the name that the model writes. Any other name is a plain function's."""
    marks_cuts: bool = True
    """At the token limit, the last item and the last event say "incomplete", as well as the response."""
    always_has_message: bool = False
    """A whole reply with no text still has a message."""
    tokens_as_ids: bool = False
    """Logprobs name tokens by their ids."""


class MessageOutline(Struct, frozen=True):
    """For a Messages reply."""

    cache_usage: bool = False
    """Usage counts the prompt tokens that were read from the cache or written to it apart from the others."""
    cache_usage_at_start: bool = False
    """So does the usage in a stream's first event."""
