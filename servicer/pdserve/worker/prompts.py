"""The ways that a worker comes by a prompt: from a request, or from a continuation and its media identity."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from pdserve import logs, tracing, validation
from pdserve.worker import wire
from pdserve.worker.state import State
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_engine.fetch import Fetcher
from pdserve_engine.handoff import pairing_digest
from pdserve_engine.sealed import Unreadable, seal, unseal
from pdserve_engine.text import Pipeline
from pdserve_engine.types import Job, Plan, Prompt
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb

logger = logging.getLogger(__name__)

# Processed media is large, so only this many requests may hold any.
_MEDIA_REQUESTS = 32
_TOKENS_BETWEEN_YIELDS = 256


class _SealedPlan(Struct):
    plan: Plan
    pairing: str
    prompt_digest: str


class _SealedIdentity(Struct):
    identity: bytes
    prompt_digest: str


def _digest(prompt: Prompt) -> str:
    return prompt.plan.kv_digest(prompt.token_ids)


def make_job(prompt: Prompt, choice: wb.OpenChoice, priority: int = 0) -> Job:
    continued = () if prompt.plan.replay else list(choice.token_ids)
    return Job(prompt, choice.index, continued, priority, tracing.headers() or None)


def without_prompt_logprobs(prompt: Prompt) -> Prompt:
    return replace(prompt, plan=replace(prompt.plan, prompt_logprobs=None))


class Prompts:
    def __init__(self, state: State, fetcher: Fetcher) -> None:
        self._engine = state.engine
        self._metrics = state.metrics
        self._fetcher = fetcher
        self._media_slots = asyncio.Semaphore(_MEDIA_REQUESTS)
        self.pairing = pairing_digest(state.engine)

    async def render(
        self, request: pb.GenerateRequest, holding: contextlib.AsyncExitStack, expected: Prompt | None = None
    ) -> Prompt:
        """With `expected`, this only processes its media again, and the result must be the same prompt.

        The media counts against the worker's bounds until `holding` is closed.
        """
        validation.check(request)
        if request.model and request.model not in self._engine.facts.model_names:
            raise ServeError(Kind.MODEL_NOT_FOUND, f"the model {request.model!r} does not exist", "model")
        parsed = wire.to_request(request)
        with self._metrics.render.time(), tracing.span("media" if parsed.media else "render") as span:
            span.set_attribute("pdserve.media.count", len(parsed.media))
            media = await holding.enter_async_context(self._fetcher.load(parsed.media))
            digests = [item.digest for item in media]
            if expected and digests != list(expected.plan.media_digests):
                raise ServeError(Kind.DIVERGED, "the media changed while the request was being served")
            if media:
                await holding.enter_async_context(self._media_slots)
            prompt = await self._engine.render(parsed, media)
        self._metrics.media.inc(len(media))
        if expected is None:
            return replace(prompt, plan=replace(prompt.plan, media_digests=digests))
        if prompt.token_ids != expected.token_ids:
            raise ServeError(Kind.DIVERGED, "the prompt rendered differently the second time")
        return replace(expected, media=prompt.media)

    def seal_plan(self, prompt: Prompt) -> bytes:
        # Whoever resumes has the prompt's logprobs already.
        return seal(_SealedPlan(without_prompt_logprobs(prompt).plan, self.pairing, _digest(prompt)))

    def resume(self, continuation: wb.Continuation) -> Prompt:
        """The continuation's prompt, as yet without its media."""
        try:
            opened = unseal(continuation.plan, _SealedPlan)
        except Unreadable as error:
            raise invalid(f"the plan cannot be read: {error}", "plan") from None
        prompt = Prompt(opened.plan, list(continuation.prompt_token_ids))
        if opened.pairing != self.pairing or opened.prompt_digest != _digest(prompt):
            raise invalid("the plan is for another prompt, another model or other settings", "plan")
        indices = {choice.index for choice in continuation.choices}
        if not indices or len(indices) != len(continuation.choices) or max(indices) >= prompt.plan.n:
            raise invalid(f"give each open choice once, with an index below {prompt.plan.n}", "choices")
        if any(max(choice.token_ids, default=0) >= self._engine.facts.vocab_size for choice in continuation.choices):
            raise invalid("a choice has a token that is not in the vocabulary", "choices")
        return prompt

    async def pipeline(self, prompt: Prompt, choice: wb.OpenChoice) -> Pipeline:
        """The choice's text pipeline, as it stood after the tokens that the caller has."""
        pipeline = self._engine.pipeline(prompt, choice.index)
        sent: Sequence[int] = choice.token_ids
        for count, token_id in enumerate(sent, 1):
            if not pipeline.catch_up(token_id):
                raise invalid(f"choice {choice.index} has already finished", "choices")
            if count % _TOKENS_BETWEEN_YIELDS == 0:
                await asyncio.sleep(0)
        return pipeline

    def build_identity(self, prompt: Prompt) -> bytes:
        """Best effort: empty if it cannot be built."""
        with tracing.span("identity") as span:
            try:
                identity = seal(_SealedIdentity(self._engine.identify(prompt), _digest(prompt)))
            except Exception as error:  # noqa: BLE001  No request fails for its identity.
                self._dropped("built", error, span)
                return b""
        self._metrics.identities.labels("built").inc()
        return identity

    def restore_identity(self, prompt: Prompt, identity: bytes) -> Prompt | None:
        """Best effort: None if it cannot be read or does not fit."""
        with tracing.span("identity") as span:
            try:
                opened = unseal(identity, _SealedIdentity)
                if opened.prompt_digest != _digest(prompt):
                    raise ValueError("the identity belongs to another prompt")
                media = self._engine.restore(opened.identity, prompt.token_ids)
            except Exception as error:  # noqa: BLE001  No request fails for its identity.
                self._dropped("used", error, span)
                return None
        self._metrics.identities.labels("used").inc()
        return replace(prompt, media=media)

    def _dropped(self, verb: str, error: Exception, span: tracing.Span) -> None:
        self._metrics.identities.labels("dropped").inc()
        span.record_exception(error, {"pdserve.identity.dropped": True})
        logger.warning(
            "the media identity of request %r could not be %s (%s); decode will reprocess the media",
            logs.REQUEST_ID.get(),
            verb,
            type(error).__name__,
            exc_info=error,
        )
