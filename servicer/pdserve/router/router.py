"""What the fronts call: admits a request, runs a flow per prompt, and hands back their deltas."""

import asyncio
import contextlib
import hmac
import secrets
import time
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from typing import Any

from pdserve import errors, logs, tracing, validation
from pdserve.router.answer import Answer
from pdserve.router.choose import Chooser
from pdserve.router.config import RouterConfig
from pdserve.router.flow import Flow
from pdserve.router.metrics import Metrics
from pdserve.router.outbox import Outbox
from pdserve.router.pool import Pool
from pdserve.router.warm_up import WarmUp
from pdserve_engine import limits
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_engine.tasks import Background
from pdserve_proto.v1 import inference_pb2 as pb

PREFILL_HEADER = "x-prefiller-host-port"
REQUEST_ID_HEADER = "x-request-id"


def request_id(headers: Mapping[str, Any]) -> str:
    """The caller's, if it can be echoed in a header. Nothing is keyed by it."""
    given = headers.get(REQUEST_ID_HEADER, "")
    usable = 0 < len(given) <= limits.REQUEST_ID_LENGTH and given.isascii() and given.isprintable()
    return given if usable else secrets.token_hex(16)


class Reply:
    def __init__(self, answers: Sequence[Answer], outbox: Outbox) -> None:
        self.answers = answers
        self.outbox = outbox
        self.take = outbox.take

    def usage(self) -> pb.Usage:
        total = pb.Usage()
        for answer in self.answers:
            for field, count in answer.usage.ListFields():
                setattr(total, field.name, getattr(total, field.name) + count)
        return total


class Router:
    def __init__(self, config: RouterConfig) -> None:
        self.config = config
        self.metrics = Metrics()
        self.pool = Pool(config)
        self.warm_up = WarmUp(self.pool)
        self.open_requests = 0
        self.draining = False
        self._chooser = Chooser(self.pool, config)
        self.metrics.open_requests.set_function(lambda: self.open_requests)
        for role in ("prefill", "decode"):
            self._count_workers(role)

    def _count_workers(self, role: str) -> None:
        gauge = self.metrics.workers.labels(role)
        gauge.set_function(lambda: sum(len(getattr(group, role)) for group in self.pool.groups.values()))

    def unready(self) -> str:
        if self.draining:
            return "the router is shutting down"
        return self.pool.missing() or ("warming up" if self.config.warm_up and not self.warm_up.done_once else "")

    def authorize(self, headers: Mapping[str, Any]) -> None:
        if self.config.api_keys:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            given = key.strip().encode(errors="replace")
            matches = [hmac.compare_digest(given, known.encode()) for known in self.config.api_keys]
            if scheme.lower() != "bearer" or not any(matches):
                raise ServeError(Kind.UNAUTHENTICATED, "the API key is missing or wrong")

    @contextlib.contextmanager
    def admit(self, headers: Mapping[str, Any], operation: str, caller_id: str) -> Iterator[tracing.Span]:
        """Spans a whole request, from before its body is read."""
        logs.REQUEST_ID.set(caller_id)
        outcome = "cancelled"
        self.open_requests += 1
        try:
            with tracing.span(operation, headers) as span:
                span.set_attributes({"gen_ai.operation.name": operation, "gen_ai.response.id": caller_id})
                self.authorize(headers)
                if self.draining:
                    raise ServeError(Kind.UNAVAILABLE, "the router is shutting down")
                if self.open_requests > (limit := self.config.max_requests):
                    raise ServeError(
                        Kind.OVERLOADED, f"the router is at its limit of {limit} requests (--max-requests)"
                    )
                yield span
            outcome = "ok"
        except errors.CALLER_GONE:
            raise
        except Exception as error:
            outcome = (error.kind if isinstance(error, ServeError) else Kind.INTERNAL).label
            raise
        finally:
            self.open_requests -= 1
            self.metrics.requests.labels(outcome).inc()

    @contextlib.asynccontextmanager
    async def generate(
        self, requests: Sequence[pb.GenerateRequest], headers: Mapping[str, Any], streamed: bool, span: tracing.Span
    ) -> AsyncIterator[Reply]:
        """Leaving the block cancels whatever is still running."""
        for request in requests:
            validation.check_size(request.ByteSize())
            validation.check(request)
        limits.at_most(sum(map(validation.choice_count, requests)), limits.CHOICES, "prompts times n", "n")
        named_prefill = self._named_prefill(headers)
        outbox = Outbox(len(requests), streamed)
        answers = [Answer(number, request, outbox, self.metrics) for number, request in enumerate(requests)]
        reply = Reply(answers, outbox)
        async with Background() as flows, self._dropping_slow_caller(outbox):
            turns = asyncio.Semaphore(self._prompts_at_once(requests))
            for answer in answers:
                flows.spawn(self._run(answer, named_prefill, outbox, turns))
            try:
                yield reply
            finally:
                if span.is_recording():
                    _describe(span, requests[0], reply.usage())

    def _prompts_at_once(self, requests: Sequence[pb.GenerateRequest]) -> int:
        """A batch takes half of a worker at most. Otherwise a large one would be turned away for its own load."""
        room = min((m.worker.info.max_requests for m in self.pool.members if m.worker), default=limits.CHOICES)
        return max(1, room // 2 // validation.choice_count(requests[0]))

    def _named_prefill(self, headers: Mapping[str, Any]) -> Collection[str]:
        if not (named := headers.get(PREFILL_HEADER, "").strip()):
            return ()
        if addresses := self.pool.prefill_addresses(named):
            return addresses
        raise invalid(f"{PREFILL_HEADER} names no prefill worker of this router", PREFILL_HEADER)

    async def _run(
        self, answer: Answer, named_prefill: Collection[str], outbox: Outbox, turns: asyncio.Semaphore
    ) -> None:
        try:
            async with turns:
                await Flow(answer, named_prefill, self._chooser, self.config, self.metrics).run()
        except Exception as error:  # noqa: BLE001  Raised again in the front.
            outbox.finish(error)
            return
        outbox.finish()
        for kind in ("prompt", "cached", "completion"):
            self.metrics.tokens.labels(kind).inc(getattr(answer.usage, f"{kind}_tokens"))

    @contextlib.asynccontextmanager
    async def _dropping_slow_caller(self, outbox: Outbox) -> AsyncIterator[None]:
        """One timer for the request, where a timeout on each write would cost one per token."""
        loop, patience = asyncio.get_running_loop(), self.config.caller_timeout_seconds

        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal timer
            if outbox.busy_since is not None and time.monotonic() - outbox.busy_since > patience:
                timeout.reschedule(loop.time())
            else:
                timer = loop.call_later(patience / 4, look)

        timer = loop.call_later(patience, look)
        try:
            async with asyncio.timeout(None) as timeout:
                yield
        except TimeoutError:
            raise ServeError(Kind.SLOW_CALLER, f"the caller read nothing for {patience:g} s") from None
        finally:
            timer.cancel()


def _describe(span: tracing.Span, request: pb.GenerateRequest, usage: pb.Usage) -> None:
    span.set_attribute("gen_ai.request.model", request.model)
    for name in ("max_tokens", "temperature", "top_p", "seed"):
        if request.sampling.HasField(name):
            span.set_attribute(f"gen_ai.request.{name}", getattr(request.sampling, name))
    span.set_attribute("gen_ai.usage.input_tokens", usage.prompt_tokens)
    span.set_attribute("gen_ai.usage.output_tokens", usage.completion_tokens)
