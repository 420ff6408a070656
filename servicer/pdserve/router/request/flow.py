"""One prompt's way through the workers: admission, prefill, decode, and on any failure the same from where it stood."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Iterator, Sequence

from pdserve.contract.errors import RULES
from pdserve.contract.speeds import Work
from pdserve.router.config import RouterConfig
from pdserve.router.fleet.worker_client import Worker
from pdserve.router.reporting.metrics import Metrics
from pdserve.router.request.answer import Progress
from pdserve.router.request.owned_media import RequestMedia
from pdserve.router.request.retry import Attempts, Stage
from pdserve.router.scheduling.admission import Admission, Caller, Need
from pdserve.router.scheduling.filters import Route, Want
from pdserve.router.scheduling.grant import Grant
from pdserve.router.scheduling.token_estimate import Size
from pdserve.router.scheduling.view import GroupKey
from pdserve.telemetry import tracing
from pdserve_engine.errors import Kind, ServeError
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb

logger = logging.getLogger(__name__)

_BYTES_PER_TOKEN = 4


class _Interrupted(Exception):
    """The answer stops, to be resumed: a probe has asked for that, or the caller is far behind."""


class _Declined(Exception):
    """Other routers have filled the prefill worker since its last report, so the request is placed again."""


class Flow:
    """Runs one prompt's attempts until every choice has finished."""

    def __init__(
        self,
        answer: Progress,
        route: Route,
        caller: Caller,
        media: RequestMedia,
        admission: Admission,
        config: RouterConfig,
        metrics: Metrics,
    ) -> None:
        self._answer = answer
        self._request = answer.request
        self._route = route
        self._caller = caller
        self._media = media
        self._resume_after = route.resume_after_tokens
        self._admission = admission
        self._metrics = metrics
        self._attempts = Attempts(config.max_attempts, config.queue_timeout_seconds, len(answer.open))
        self._in_quarantine = contextlib.ExitStack()
        self._size = answer.size
        self._local = _reason_to_stay_on_decode(answer.size, route, config)
        self._arrival_micros = time.time_ns() // 1000
        self._group: GroupKey | None = None
        self._weights = ""
        self._send_media = False
        self._declines = 0

    async def run(self) -> None:
        answer, cause = self._answer, None
        while answer.open:
            await answer.outbox.has_room.wait()
            with tracing.span("resume" if cause else "attempt") as span:
                if cause:
                    span.set_attribute("pdserve.resume.cause", cause.label)
                queued_at = time.monotonic()
                async with self._admission.admit(self._need()) as grant:
                    self._metrics.queue.observe(queued := time.monotonic() - queued_at)
                    answer.queue_seconds += queued
                    self._record(grant, span)
                    try:
                        with self._in_quarantine:
                            await self._attempt(grant)
                        continue
                    except _Declined:
                        self._declines += 1
                        answer.legs.pop()
                        continue
                    except ServeError as error:
                        failure = error
                await self._prepare_resume(failure, grant)
                cause = failure.kind

    def _need(self) -> Need:
        answer = self._answer
        want = Want(
            model=self._request.model or self._caller.model,
            dialect=self._request.body.dialect,
            group=self._group,
            weights=self._weights,
            movable=answer.restartable,
            local=bool(self._local),
            route=self._route,
            avoid=frozenset(self._attempts.avoid),
        )
        return Need(
            want,
            self._request,
            self._caller,
            len(answer.open),
            self._size,
            resume=bool(answer.legs),
            wary=self._attempts.lost_a_worker,
            holders=self._media.holders,
            local_reason=self._local,
            length=answer.length,
            answered=answer.answered,
            declines=self._declines,
        )

    def _record(self, grant: Grant, span: tracing.Span) -> None:
        name, reason = grant.placement.name, grant.placement.reason
        self._metrics.placements.labels(name, reason).inc()
        if name == "decode":
            self._metrics.local.labels(reason).inc()
        if span.is_recording():
            span.set_attributes({"pdserve.placement": name, "pdserve.placement.reason": reason})
            span.set_attribute("pdserve.placement.first_token_seconds", grant.charge.first_token_seconds)

    def _start_over(self) -> None:
        self._group, self._weights = None, ""
        self._answer.start_over()

    async def _attempt(self, grant: Grant) -> None:
        if self._attempts.suspected:
            await self._admission.quarantine.acquire()
            self._in_quarantine.callback(self._admission.quarantine.release)
        serving = (grant.decode.group, grant.decode.weights(self._request.model))
        if self._group and serving != (self._group, self._weights):
            self._start_over()
        if grant.prefill:
            await self._decode(grant, *await self._prefill(grant, grant.prefill))
        else:
            continuation = self._answer.continuation()
            send_request = continuation is None or self._send_media or bool(self._size.media_items)
            await self._decode(grant, await self._for_decode(grant, continuation, send_request), ())

    async def _confirm(self, worker: Worker) -> None:
        """Another death would end this request, and heartbeats cannot show a freeze that has only just begun."""
        if self._attempts.lost_a_worker and self._answer.open:
            await worker.confirm()

    async def _for_decode(
        self, grant: Grant, continuation: wb.Continuation | None, send_request: bool
    ) -> wb.DecodeRequest:
        await self._confirm(grant.decode)
        return wb.DecodeRequest(
            request_id=self._request.request_id,
            continuation=continuation,
            request=self._request if send_request else None,
            arrival_micros=self._arrival_micros,
            caller=self._caller.name if send_request else "",
            private_caches=send_request and self._caller.private_caches,
            named_media=self._media.for_worker(grant.decode) if send_request else (),
            hint=grant.charge.hint(grant.decode),
        )

    async def _prefill(
        self, grant: Grant, worker: Worker
    ) -> tuple[wb.DecodeRequest, Sequence[pb.ChoiceDelta], pb.PromptInfo | None]:
        """Returns what decode needs, the deltas that are held back, and the prompt if prefill only rendered it."""
        answer, decode = self._answer, grant.decode
        self._attempts.stage = Stage.PROMPT
        request = wb.PrefillRequest(
            request=self._request,
            decode_worker_id=decode.id,
            resume=answer.continuation(),
            prefill_id=secrets.token_hex(12),
            arrival_micros=self._arrival_micros,
            caller=self._caller.name,
            private_caches=self._caller.private_caches,
            hint=grant.charge.hint(worker),
            may_only_render=grant.placement.only_render,
        )
        # Until decode is given the hand-offs, any way out of this block frees them on prefill.
        with contextlib.ExitStack() as until_given:
            until_given.callback(worker.abandon, request.prefill_id)
            with self._leg(grant, worker) as leg:
                await self._confirm(worker)
                request.named_media.extend(self._media.for_worker(worker))
                leg.had_media = bool(self._size.media_items)
                response = await worker.prefill(request)
                leg.media_processed, leg.kv_bytes = response.media_processed, response.kv_bytes
            if response.HasField("declined"):
                grant.charge.declined(Work.from_proto(response.declined), time.monotonic())
                until_given.pop_all()
                raise _Declined
            self._media.rendered(worker, response.media)
            if response.only_rendered:
                grant.charge.leave(worker)
                for_decode = await self._for_decode(grant, response.continuation, False)
                for_decode.media_cached = True
                until_given.pop_all()
                return for_decode, (), response.prompt
            # What prefill had cached says nothing of decode, which was meant to compute it.
            self._computed(grant, pb.PromptInfo() if grant.placement.only_render else response.prompt)
            grant.charge.leave(worker)
            if response.continuation.choices:
                decode.require_present()
            if not answer.plan:
                self._begin(worker, response.prompt, response.continuation.plan)
            # A first token that a long wait might follow is kept until decode has started.
            held: Sequence[pb.ChoiceDelta] = response.deltas
            grant.charge.handed_over()
            if not response.continuation.choices or grant.starts_at_once(answer.length):
                for delta in held:
                    answer.add(delta)
                held = ()
                await asyncio.sleep(0)  # The caller's first token goes out before decode is called.
            if self._send_media:
                response.continuation.ClearField("media_identity")
            send_request = bool(answer.open) and (self._send_media or response.media_needed)
            for_decode = await self._for_decode(grant, response.continuation, send_request)
            until_given.pop_all()
        return for_decode, held, None

    def _computed(self, grant: Grant, prompt: pb.PromptInfo) -> None:
        """A resume's reply has no prompt."""
        if prompt.token_ids:
            grant.charge.computed(len(prompt.token_ids), prompt.cached_tokens, time.monotonic())
        grant.charge.stop_computing(time.monotonic())
        self._admission.dispatch_soon()

    async def _decode(
        self,
        grant: Grant,
        request: wb.DecodeRequest,
        held: Sequence[pb.ChoiceDelta],
        rendered: pb.PromptInfo | None = None,
    ) -> None:
        answer, worker = self._answer, grant.decode
        if not answer.open:
            return
        has_media = request.HasField("request") and bool(self._size.media_items)
        has_token, started, caller_keeps_up = False, time.monotonic(), answer.outbox.has_room.is_set
        computes, lengths = worker is grant.placement.computes, answer.lengths()
        self._attempts.stage = Stage.PROMPT | Stage.ANSWER if computes else Stage.ANSWER

        def send_held() -> None:
            nonlocal held
            for delta in held:
                answer.add(delta)
            held = ()

        def on_event(event: wb.DecodeEvent) -> bool:
            nonlocal has_token
            if event.HasField("delta"):
                if not has_token:
                    has_token, leg.first_token_seconds = True, time.monotonic() - started
                    self._attempts.stage = Stage.ANSWER
                    self._computed(grant, pb.PromptInfo())
                    grant.charge.loaded()
                    send_held()
                answer.add(event.delta)
                if self._attempts.suspected and answer.grew(lengths, by=2):
                    self._in_quarantine.close()
                if self._resume_after and len(answer.open.get(event.delta.index, ())) >= self._resume_after:
                    self._resume_after = 0
                    raise _Interrupted
                if not caller_keeps_up():
                    raise _Interrupted
            elif event.HasField("accepted"):
                leg.media_processed = event.accepted.media_processed
                self._media.rendered(worker, event.accepted.media)
                if not answer.plan:
                    prompt = event.accepted.prompt
                    if rendered:
                        prompt.MergeFrom(rendered)
                    self._begin(worker, prompt, event.accepted.plan or request.continuation.plan)
                    self._computed(grant, prompt)
                if not grant.charge.held_up():
                    send_held()
            return not answer.open

        try:
            with self._leg(grant, worker) as leg:
                leg.had_media = has_media
                await worker.decode(request, on_event, grant.reservation, has_media)
        except _Interrupted:
            self._attempts.progressed()
        except ServeError as error:
            # An answer that starts over has lost its progress.
            if has_token and error.kind is not Kind.DIVERGED and answer.grew(lengths, by=2 if computes else 1):
                self._attempts.progressed()
            raise

    def _begin(self, worker: Worker, prompt: pb.PromptInfo, plan: bytes) -> None:
        self._caller.begun = True
        self._group, self._weights = worker.group, worker.weights(self._request.model)
        self._admission.sizes[worker.group].learn(self._size, len(prompt.token_ids))
        self._answer.begin(self._request.model if self._weights else worker.info.model_names[0], prompt, plan)

    async def _prepare_resume(self, error: ServeError, grant: Grant) -> None:
        if error.kind is Kind.MEDIA_UNKNOWN:
            self._media.missed(error)
            return
        if error.kind is Kind.MEDIA_NEEDED and grant.placement.only_render and not self._answer.plan:
            return  # Decode no longer had the media's KV. The next attempt is split.
        if error.kind is Kind.PREEMPTED and grant.placement.name == "prefill":
            grant.charge.taken_back(time.monotonic())
        answer, first = self._answer, grant.prefill or grant.decode
        at_first = any(leg.failure and leg.worker_id == first.id for leg in answer.legs[-1:])
        failed = first if at_first else grant.decode
        await self._attempts.after(error, [first, failed], answer.restartable, self._caller.begun)
        answer.resumed(error.kind)
        logger.log(RULES[error.kind].log_level, "resuming", extra={"cause": error.kind.label, "worker": failed.id})
        self._send_media |= error.kind is Kind.MEDIA_NEEDED
        if error.kind is Kind.DIVERGED:
            self._start_over()

    @contextlib.contextmanager
    def _leg(self, grant: Grant, worker: Worker) -> Iterator[pb.Leg]:
        leg, started = pb.Leg(role=worker.info.role, worker_id=worker.id), time.monotonic()
        leg.placement, leg.placement_reason = grant.placement.name, grant.placement.reason
        self._answer.legs.append(leg)
        try:
            yield leg
        except ServeError as error:
            leg.failure = error.kind.value  # type: ignore[assignment]
            raise
        finally:
            leg.seconds = time.monotonic() - started
            self._metrics.legs.labels(worker.role).observe(leg.seconds)


def _reason_to_stay_on_decode(size: Size, route: Route, config: RouterConfig) -> str:
    if route.named_prefill or route.only_prefill:
        return ""
    if route.only_decode:
        return "probe"
    if config.sidecar:
        return "sidecar"
    short = size.text_bytes + _BYTES_PER_TOKEN * size.tokens <= config.short_prompt_bytes
    return "short_prompt" if config.short_prompt_bytes and short and not size.media_items else ""
