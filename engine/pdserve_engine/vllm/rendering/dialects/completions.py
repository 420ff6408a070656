"""`/v1/completions`, and typed requests with text or token ids."""

from collections.abc import Iterable
from typing import Any

from vllm.entrypoints.openai.completion.protocol import CompletionRequest

from pdserve_engine.errors import invalid
from pdserve_engine.requests.bodies import unknown_fields
from pdserve_engine.types import Inspected, Reading, Request
from pdserve_engine.vllm.rendering.dialects.reader import AnyLength, Reader, Rendered, paced, unwrap, validate

# A tokenizer overflows on a token id from here up, before the engine has compared it with the vocabulary.
_TOKEN_IDS = 2**32


class _AnyLength(AnyLength, CompletionRequest):  # type: ignore[misc]
    pass


def validate_with_tokens(kind: Any, fields: dict[str, Any], name: str) -> Any:
    """Validates a body, but checks the token ids in `name` without pydantic, which would block other threads."""
    if not isinstance(given := fields.get(name), list):
        return validate(kind, fields)
    if not all(type(token_id) is int and 0 <= token_id < _TOKEN_IDS for token_id in given):
        raise invalid(f"{name} has a token id that is not a whole number of at least 0 and below 2^32", name)
    body = validate(kind, {**fields, name: given[:1]})
    setattr(body, name, given)
    return body


def _read(request: Request) -> Reading:
    fields = request.fields
    if fields.get("prompt") == []:
        raise invalid("the prompt is empty", "prompt")
    if fields.get("suffix") == "":
        del fields["suffix"]
    body = validate_with_tokens(CompletionRequest, fields, "prompt")
    if request.typed:  # A typed request does not have the HTTP API's default of 16.
        body.max_tokens = fields.get("max_tokens")
    return Reading(request, body, ignored=unknown_fields(fields, CompletionRequest.model_fields))


class CompletionReader(Reader):
    async def read(self, request: Request) -> Reading:
        return await paced(request.fields, lambda: _read(request))

    def messages(self, body: Any) -> Iterable[Any]:
        return ()

    async def render(self, reading: Reading) -> Rendered:
        body, echo = reading.body, bool(reading.body.echo)
        (prompt,) = unwrap(await self.serving.online.render_completion(body))
        token_ids = bool(body.return_token_ids)
        return Rendered(
            prompt,
            body.max_tokens,
            self.serving.reply_shape(body, echo=echo, logprobs=body.logprobs is not None, token_ids=token_ids),
            echo=prompt.get("prompt", "") if echo and not token_ids else "",
            echo_only=echo and body.max_tokens == 0,
        )

    async def inspect(self, reading: Reading) -> Inspected:
        body = _AnyLength.model_construct(**dict(reading.body))
        (prompt,) = unwrap(await self.serving.online.render_completion(body))
        return Inspected(prompt["prompt_token_ids"])
