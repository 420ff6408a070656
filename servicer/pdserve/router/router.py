"""What the fronts call: takes a request in, runs a flow per prompt, and hands back their deltas."""

import asyncio
import contextlib
import dataclasses
import functools
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import Any

from pdserve.contract import errors, validation
from pdserve.router import llm_d, quotas
from pdserve.router.config import LEAST_MAX_REQUESTS, RouterConfig
from pdserve.router.fleet.adapters import Adapters
from pdserve.router.fleet.connection import ROLES
from pdserve.router.fleet.pool import OpenChannel, Pool
from pdserve.router.keys import Key, Keys
from pdserve.router.lag import Lag
from pdserve.router.reporting import access_log, by_tenant, spans
from pdserve.router.reporting.by_model import ModelMetrics
from pdserve.router.reporting.metrics import RouterMetrics
from pdserve.router.request import rendering, slow_caller
from pdserve.router.request.answer import AnswerState
from pdserve.router.request.bodies import Bodies, Disk
from pdserve.router.request.body_budget import Budget, Share
from pdserve.router.request.calls import Calls
from pdserve.router.request.flow import Flow
from pdserve.router.request.media_copies import Copies
from pdserve.router.request.media_ids import MediaIds
from pdserve.router.request.outbox import Outbox
from pdserve.router.request.owned_media import OwnedMedia
from pdserve.router.request.retry import Retry
from pdserve.router.scheduling.admission import Admission
from pdserve.router.scheduling.filters import Route
from pdserve.router.scheduling.request import Caller
from pdserve.router.scheduling.token_estimate import PromptSummary
from pdserve.runtime.shares import Shares
from pdserve.runtime.time_slice import pace
from pdserve.telemetry import logs, tracing
from pdserve.transport import rpc
from pdserve_engine import limits
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_engine.process.tasks import Background
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb

PRIORITY_HEADER = "x-vllm-priority"
REQUEST_ID_HEADER = "x-request-id"

_FLOWS_AT_ONCE = 16


def request_id(headers: Mapping[str, Any]) -> str:
    """The caller's, if it can be echoed in a header. Nothing is keyed by it."""
    given = headers.get(REQUEST_ID_HEADER, "")
    usable = 0 < len(given) <= limits.REQUEST_ID_LENGTH and given.isascii() and given.isprintable()
    return given if usable else secrets.token_hex(16)


def _priority(headers: Mapping[str, Any], default: int) -> int:
    given = headers.get(PRIORITY_HEADER)
    if given is None:
        return default
    with contextlib.suppress(ValueError):
        if -(2**63) <= (priority := int(given)) < 2**63:
            return priority
    raise invalid(f"{PRIORITY_HEADER} must be a whole number of 64 bits", PRIORITY_HEADER)


class Reply:
    """A request's answers as they grow. `take` waits for the next batch of their deltas."""

    def __init__(self, answers: Sequence[AnswerState], outbox: Outbox) -> None:
        self.answers = answers
        self.outbox = outbox
        self.take = outbox.take

    def note_first_token(self) -> None:
        """The front calls it once, when it has taken the first batch."""
        if self.outbox.streamed:
            record = access_log.current()
            record.first_token_seconds = time.monotonic() - record.began

    def usage(self) -> pb.Usage:
        total = pb.Usage()
        for answer in self.answers:
            for field, count in answer.usage.ListFields():
                setattr(total, field.name, getattr(total, field.name) + count)
        return total


class Router:
    """One router's state, and the way in for both fronts."""

    def __init__(self, config: RouterConfig, open_channel: OpenChannel = rpc.channel) -> None:
        self.config = config
        self.config_problem = ""
        """Why the router's file is not wholly in force, if so."""
        self.metrics = RouterMetrics()
        self.pool = Pool(config, open_channel)
        self.keys = Keys("API key", config.api_keys, config.key_terms, config.api_key_file)
        self.admin_keys = Keys("admin key", (), {}, config.admin_key_file)
        self._by_model = ModelMetrics(self.metrics, self.pool.own_name)
        self.quotas = quotas.Quotas()
        self._open: set[asyncio.Task[Any]] = set()
        self._answers: set[AnswerState] = set()
        self.adapters = Adapters(self.pool, self._weights_in_use)
        self._open_by_tenant = Shares(1, self._tenants)
        self._grace_over = False
        self.draining = False
        self.lag = Lag()
        self.admission = Admission(self.pool)
        self.budget = Budget(config.body_budget_mib * limits.MIB, self._tenants)
        self.copies = Copies(Budget(self.budget.size, self._tenants))
        self.disk = Disk(self.budget.size)
        self.metrics.workers_out.listed = self._workers_out
        self.metrics.body_bytes.set_function(lambda: self.budget.held + self.copies.budget.held)
        self.metrics.queued.set_function(self.queued)
        for role in ROLES:
            self.metrics.workers.labels(role).set_function(functools.partial(self.pool.in_use, role))
        for role in ("prefill", "decode"):
            self.metrics.queued_for.labels(role).set_function(functools.partial(self.admission.waiting_for, role))
        self.metrics.lag.set_function(lambda: self.lag.seconds)
        self.metrics.open_requests.set_function(lambda: self.open_requests)
        if config.sidecar:
            llm_d.export_load(self.metrics.registry, self.pool, self.queued)

    def reconfigure(self, config: RouterConfig) -> None:
        """Takes settings that differ only in those of `RELOADED`."""
        self.config = config
        self.pool.reconfigure(config)

    def _weights_in_use(self) -> set[tuple[str, str]]:
        return {(each.request.model, each.assigned_weights) for each in self._answers if each.assigned_weights}

    def _tenants(self) -> int:
        return self.keys.tenants

    def _workers_out(self) -> Iterator[Sequence[str]]:
        for subject, failure in self.pool.health.all_out():
            role = subject[0].role if len(subject) == 1 else "pair"
            yield role, " to ".join(worker.address for worker in subject), failure.kind.label

    def queued(self) -> int:
        """The prompts that wait, whether for workers or for the body budget."""
        return len(self.admission.queue) + self.budget.waiting + self.copies.budget.waiting

    @property
    def open_requests(self) -> int:
        return len(self._open)

    def _max_requests(self) -> int:
        if self.config.max_requests is not None:
            return self.config.max_requests
        if self.open_requests <= LEAST_MAX_REQUESTS:  # This spares most requests a walk through the pool.
            return LEAST_MAX_REQUESTS
        running = sum(worker.info.max_sequences for worker in self.pool.workers())
        return max(LEAST_MAX_REQUESTS, running + self.config.max_queued)

    def end_requests(self) -> None:
        """Fails the open requests, wherever they wait, so that their callers are told why."""
        self._grace_over = True
        for task in self._open:
            task.cancel()

    def unready(self) -> str:
        return "the router is shutting down" if self.draining else self.pool.unready()

    def authorize(self, headers: Mapping[str, Any]) -> Key:
        """A request is checked once, so a key that is withdrawn meanwhile does not fail it."""
        record = access_log.current()
        record.key = record.key or self.keys.check(headers)
        return record.key

    @contextlib.contextmanager
    def serving(
        self, headers: Mapping[str, Any], operation: str, caller_id: str, expired: Callable[[], bool] = lambda: False
    ) -> Iterator[tracing.Span]:
        """Spans a whole request, from before its body is read. `expired` tells a deadline from a hang-up."""
        logs.REQUEST_ID.set(caller_id)
        record, outcome = access_log.current(), "cancelled"
        task = asyncio.current_task()
        assert task
        self._open.add(task)
        try:
            with tracing.span(operation, headers) as span:
                spans.describe_operation(span, operation, caller_id)
                record.trace_id = tracing.trace_id()
                self._require_room(key := self.authorize(headers))
                self._open_by_tenant.add(key.digest, 1)
                try:
                    with self.quotas.opened(key):
                        yield span
                finally:
                    self._open_by_tenant.add(key.digest, -1)
            outcome = "ok"
        except asyncio.CancelledError:
            if not self._grace_over or task.uncancel():
                raise
            outcome = Kind.UNAVAILABLE.label
            problem = f"the router has shut down: its grace of {self.config.grace_seconds:g} s is over (--grace)"
            raise ServeError(Kind.UNAVAILABLE, problem) from None
        except errors.CALLER_GONE:
            raise
        except Exception as error:
            outcome = (error.kind if isinstance(error, ServeError) else Kind.INTERNAL).label
            raise
        finally:
            self._open.remove(task)
            late = outcome == "cancelled" and expired()
            record.outcome = Kind.DEADLINE_EXCEEDED.label if late else outcome
            self.metrics.requests.labels(record.outcome).inc()
            self._by_model.count(record, model := self._by_model.own_name(record))
            record.model = model or record.model
            by_tenant.count(self.metrics, record)

    def _require_room(self, key: Key) -> None:
        if self.draining:
            raise ServeError(Kind.UNAVAILABLE, "the router is shutting down")
        shares, limit = self._open_by_tenant, self._max_requests()
        if not shares.allows(key.digest, 1, limit):
            problem = f"the router is at its limit of {limit} requests (--max-requests)"
            raise ServeError(Kind.OVERLOADED, problem, retry_after_seconds=self.admission.expected_wait())
        # Those who have caused the lag are turned away, and not a tenant that has little open.
        if self.lag.turns_away(self.open_requests) and not shares.is_within_share(key.digest, 1, shares.total // 2):
            raise ServeError(Kind.OVERLOADED, "the router is behind with the requests that it has")

    @contextlib.asynccontextmanager
    async def generate(
        self,
        requests: list[pb.GenerateRequest],
        headers: Mapping[str, Any],
        streamed: bool,
        span: tracing.Span,
        route: Route | None = None,
        summaries: Sequence[PromptSummary] = (),
        share: Share | None = None,
        prepares: bool = False,
    ) -> AsyncIterator[Reply]:
        """Leaving the block cancels whatever is still running. Requests that have a body need their `summaries`.

        It empties the list, so that large requests can leave the memory and give their `share` back.
        """
        record, key = access_log.current(), self.authorize(headers)
        record.model = requests[0].model
        route = route or llm_d.route(headers, self.pool)
        if not route.only_decode:
            self._name_default_model(requests)
        if prepares:
            route = dataclasses.replace(route, prepares=True)
            requests[0].priority = requests[0].priority or limits.ENGINE_PRIORITY
        caller = self._caller(headers, self.pool.models.default() if len(requests) > 1 else "")
        caller.own_priority = _priority(headers, requests[0].priority)
        await _check(requests, quotas.priority(key, caller.own_priority, self.keys.tenants > 1))
        if span.is_recording():
            spans.describe_request(span, requests[0], streamed)
        outbox = Outbox(len(requests), streamed)
        summaries = summaries or [PromptSummary.of(request) for request in requests]
        if caller.private_caches:
            summaries = [summary._replace(hashes=summary.hashes.private_to(key.tenant)) for summary in summaries]
        bodies = Bodies(requests, share, self.disk)
        answers = [AnswerState(number, bodies, each, outbox, self.metrics) for number, each in enumerate(summaries)]
        # A guess holds back a burst until the workers have counted the tokens.
        self.quotas.require(key, "tokens")
        self.quotas.use(key, "tokens", guess := sum(summary.rough_tokens for summary in summaries))
        reply, record.answers = Reply(answers, outbox), answers
        caller_timeout = slow_caller.dropped_after(self.config.caller_timeout_seconds, outbox)
        try:
            async with bodies, Background() as flows, caller_timeout:
                turns = asyncio.Semaphore(self._prompts_at_once(bodies.heads) if len(answers) > 1 else 1)
                for number, answer in enumerate(answers):
                    if number % _FLOWS_AT_ONCE == _FLOWS_AT_ONCE - 1:
                        await asyncio.sleep(0)
                    flows.spawn(self._run(answer, route, caller, outbox, turns))
                yield reply
        finally:
            outbox.shortcut = None  # It refers back to the reply, which would keep the body until a collection.
            self.quotas.use(key, "tokens", sum(each.usage.prompt_tokens + each.generated for each in answers) - guess)
            if span.is_recording():
                spans.describe_answers(span, answers, reply.usage())

    async def render(
        self, request: pb.GenerateRequest, headers: Mapping[str, Any], summary: PromptSummary | None = None
    ) -> wb.RenderResponse:
        access_log.current().model = request.model
        self._name_default_model([request])
        validation.check_size(request.ByteSize())
        validation.check(request)
        caller, route = self._caller(headers), llm_d.route(headers, self.pool)
        media = self._media(caller, summary or PromptSummary.of(request), streamed=False)
        async with media.owned(self.config.queue_timeout_seconds):
            return await rendering.render(request, route, caller, media, self.pool)

    def _name_default_model(self, requests: Sequence[pb.GenerateRequest]) -> None:
        """The flag may name an adapter, which a worker would not take for its default."""
        for request in requests:
            request.model = request.model or self.config.default_model

    def _media(self, caller: Caller, summary: PromptSummary, streamed: bool) -> OwnedMedia:
        fleet = MediaIds(self.pool, caller.name, summary.ids.cache_salt)
        return OwnedMedia(summary.ids, fleet, self.copies, streamed)

    def _caller(self, headers: Mapping[str, Any], model: str = "") -> Caller:
        key = self.authorize(headers)
        caller = Caller(key.digest, self.keys.required and not self.config.share_caches, model)
        caller.arrived_at -= access_log.current().body_wait_seconds
        return caller

    def _prompts_at_once(self, requests: Sequence[pb.GenerateRequest]) -> int:
        """A batch takes half of a worker and half of the queue at most, which leaves room for other callers."""
        room = min((worker.info.max_requests for worker in self.pool.workers()), default=limits.CHOICES)
        return max(1, min(room // validation.choice_count(requests[0]), self.config.max_queued) // 2)

    async def _run(
        self, answer: AnswerState, route: Route, caller: Caller, outbox: Outbox, turns: asyncio.Semaphore
    ) -> None:
        self._answers.add(answer)
        try:
            media = self._media(caller, answer.summary, outbox.streamed)
            async with turns:
                answer.times.enter("fetch")
                async with media.owned(self.config.queue_timeout_seconds):
                    retry = Retry(self.config, self.pool.health, len(answer.open_choices))
                    calls = Calls(answer, route, caller, media, retry, self.pool)
                    await Flow(answer, calls, retry, self.admission).run()
        except Exception as error:  # noqa: BLE001  Raised again in the front.
            outbox.finish(error)
            return
        finally:
            self._answers.remove(answer)
            self.admission.charge(caller.name, answer.generated)
        answer.put_request_away()
        outbox.finish()
        for kind in ("prompt", "cached", "completion"):
            self.metrics.tokens.labels(kind).inc(getattr(answer.usage, f"{kind}_tokens"))


async def _check(requests: Sequence[pb.GenerateRequest], priority: int) -> None:
    for number, request in enumerate(requests):
        if number:
            await pace()
        request.priority = priority
        validation.check_size(request.ByteSize())
        validation.check(request)
    limits.at_most(sum(map(validation.choice_count, requests)), limits.CHOICES, "prompts times n", "n")
