"""What a dialect has to supply on a worker, and what all of them use."""

import abc
import argparse
import asyncio
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import pydantic
from msgspec import Struct
from vllm.entrypoints.serve.utils.api_utils import should_include_usage
from vllm.exceptions import VLLMClientError

from pdserve_engine.errors import invalid
from pdserve_engine.requests.outlines import ReplyShape
from pdserve_engine.types import Inspected, Reading, Request
from pdserve_engine.vllm import denied

T = TypeVar("T")

# Checking more messages, parts and tools than this on the event loop could hold up other streams.
_QUICK_ITEMS, _QUICK_TOKENS = 128, 32768
_TOKENS = ("prompt", "tokens")
_TRIPPED = (AttributeError, LookupError, TypeError)


@dataclasses.dataclass(frozen=True)
class Serving:
    """vLLM's parts, set up as `vllm serve` has them."""

    online: Any
    """vLLM's `OnlineRenderer`."""
    args: argparse.Namespace
    fingerprint: str | None

    def reply_shape(self, body: Any, **own: Any) -> ReplyShape:
        """What chat and completions both tell the router about their reply."""
        args, as_ids = self.args, body.return_tokens_as_token_ids
        final_usage, running_usage = should_include_usage(body.stream_options, args.enable_force_include_usage)
        return ReplyShape(
            tokens_as_ids=args.return_tokens_as_token_ids if as_ids is None else as_ids,
            prompt_token_ids=bool(body.return_token_ids),
            final_usage=bool(final_usage),
            running_usage=bool(running_usage),
            prompt_details=args.enable_prompt_tokens_details,
            fingerprint=self.fingerprint,
            **own,
        )


class Rendered(Struct, frozen=True):
    """A reader's result: the engine's input, and what the reply needs."""

    engine_input: Any
    max_tokens: int | None
    """The limit that the caller asked for, before any default or cap."""
    reply: Any = None
    """What the router needs to write the reply. It travels as JSON."""
    echo: str = ""
    echo_only: bool = False
    hide_logprobs: bool = False


class Reader(abc.ABC):
    """Reads and renders the requests of one dialect. It lives as long as the engine."""

    shows_tensors = False
    """Whether the result of `inspect` holds the processed media, so that every item needs its tensors."""

    def __init__(self, serving: Serving) -> None:
        self.serving = serving

    @abc.abstractmethod
    async def read(self, request: Request) -> Reading:
        """Checks a request. The reading's `body` is vLLM's request, with the media taken out."""

    def messages(self, body: Any) -> Iterable[Any]:
        """The body's messages, from which the media was taken."""
        messages: Iterable[Any] = body.messages
        return messages

    async def render(self, reading: Reading) -> Rendered:
        """Renders a request that is to be answered."""
        raise invalid(f"a {reading.request.dialect} body has no answer to generate; send it to Render", "dialect")

    def reply(self, reading: Reading, rendered: Rendered, params: Any) -> Any:
        """What the router needs to write the reply, now that the sampling options are resolved."""
        return rendered.reply

    async def inspect(self, reading: Reading) -> Inspected:
        """Renders a request for the `Render` call, which generates nothing."""
        raise invalid(f"a {reading.request.dialect} body can only be answered", "dialect")

    def parser_inputs(self, body: Any) -> dict[str, Any] | None:
        """What `parser_request` needs, as JSON. With None, the answer is not parsed."""
        return None

    def parser_request(self, inputs: Mapping[str, Any]) -> Any:
        """Rebuilds the request from `parser_inputs`, as far as parsers read it."""
        raise NotImplementedError

    def reasoning_ended(self, body: Any, parser: Any, token_ids: list[int]) -> bool | None:
        ended: bool | None = body.resolve_reasoning_ended(parser, token_ids)
        return ended


def _is_quick(fields: Mapping[str, Any]) -> bool:
    if any(len(ids) > _QUICK_TOKENS for name in _TOKENS if isinstance(ids := fields.get(name), list)):
        return False
    lists = [value for name, value in fields.items() if isinstance(value, list) and name not in _TOKENS]
    if (count := sum(map(len, lists))) > _QUICK_ITEMS:
        return False
    contents = (item.get("content") for items in lists for item in items if isinstance(item, dict))
    return count + sum(len(content) for content in contents if isinstance(content, list)) <= _QUICK_ITEMS


async def paced(fields: Mapping[str, Any], work: Callable[[], T]) -> T:
    """Does work whose time grows with the request: at once for a small request, and on a thread for a large one."""
    return work() if _is_quick(fields) else await asyncio.to_thread(work)


def _checked(kind: Any, fields: dict[str, Any]) -> Any:
    """Validates fields, and names a misshapen one. vLLM's own checks run before pydantic's, and trip over it."""
    try:
        return kind.model_validate(fields)
    except _TRIPPED as error:
        known = (name for name in fields if name in kind.model_fields)
        if name := next((name for name in known if not _trips(kind, {**fields, name: None})), ""):
            raise invalid(f"{name}: the value has the wrong shape", name) from error
        raise invalid("several of the request's values have the wrong shape") from error


def _trips(kind: Any, fields: dict[str, Any]) -> bool:
    try:
        kind.model_validate(fields)
    except _TRIPPED:
        return True
    except (pydantic.ValidationError, VLLMClientError):
        pass
    return False


def validate(kind: Any, fields: dict[str, Any]) -> Any:
    """Reads the fields as `kind`. Many messages go a slice at a time, since pydantic blocks all other threads."""
    messages = fields.get("messages")
    if not isinstance(messages, list) or len(messages) <= _QUICK_ITEMS or "messages" not in kind.model_fields:
        body = _checked(kind, fields)
    else:
        body = _checked(kind, {**fields, "messages": messages[:_QUICK_ITEMS]})
        needed = {name: fields[name] for name, field in kind.model_fields.items() if field.is_required()}
        for start in range(_QUICK_ITEMS, len(messages), _QUICK_ITEMS):
            body.messages += _checked(kind, {**needed, "messages": messages[start : start + _QUICK_ITEMS]}).messages
    denied.check(body, denied.FIELDS)
    return body


def unwrap(result: Any) -> Any:
    """Raises the refusal that vLLM has returned in place of a result, if it has."""
    if error := getattr(result, "error", None):
        raise invalid(error.message, error.param or "")
    return result


class AnyLength:
    """A mixin that lets one of vLLM's request classes take a prompt that is too long for the model."""

    def build_tok_params(self, model_config: Any) -> Any:
        params = super().build_tok_params(model_config)  # type: ignore[misc]
        return dataclasses.replace(params, max_total_tokens=None, max_output_tokens=0)
