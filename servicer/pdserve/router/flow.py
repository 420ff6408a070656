"""One prompt's way through the workers: prefill, decode, and on any failure the same again from where it stood."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Collection, Iterator

from pdserve import tracing, validation
from pdserve.errors import RULES
from pdserve.router.answer import Answer
from pdserve.router.attempts import Attempts
from pdserve.router.choose import Chooser, Need, Pair
from pdserve.router.config import RouterConfig
from pdserve.router.metrics import Metrics
from pdserve.router.pool import GroupKey
from pdserve.router.worker import Worker
from pdserve_engine.errors import Kind, ServeError
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb

logger = logging.getLogger(__name__)

_BYTES_PER_TOKEN = 4


class Flow:
    def __init__(
        self, answer: Answer, named_prefill: Collection[str], chooser: Chooser, config: RouterConfig, metrics: Metrics
    ) -> None:
        self._answer = answer
        self._request = answer.request
        self._named_prefill = named_prefill
        self._chooser = chooser
        self._metrics = metrics
        self._attempts = Attempts(config.max_attempts)
        self._local = "" if named_prefill else _reason_to_stay_on_decode(answer.request, config)
        self._arrival_micros = time.time_ns() // 1000
        self._group: GroupKey | None = None
        self._send_media = False

    async def run(self) -> None:
        answer, cause = self._answer, None
        while answer.open:
            with tracing.span("resume" if cause else "attempt") as span:
                if cause:
                    span.set_attribute("pdserve.resume.cause", cause.label)
                pair = await self._choose()
                try:
                    await self._attempt(pair)
                except ServeError as error:
                    await self._prepare_resume(error, pair)
                    cause = error.kind

    async def _choose(self) -> Pair:
        answer = self._answer
        need = Need(
            request=self._request,
            choices=len(answer.open),
            group=self._group,
            movable=answer.restartable,
            local=self._local,
            named_prefill=self._named_prefill,
            avoid=self._attempts.avoid,
        )
        with self._metrics.queue.time():
            pair = await self._chooser.choose(need)
        if self._group not in (None, pair.decode.group):
            self._start_over()
        return pair

    def _start_over(self) -> None:
        self._group = None
        self._answer.start_over()

    async def _attempt(self, pair: Pair) -> None:
        continuation: wb.Continuation | None
        with pair.decode.reserve(len(self._answer.open)):
            if pair.prefill:
                continuation, send_request = await self._prefill(pair.prefill, pair.decode)
            else:
                self._metrics.local.labels(self._local or "fallback").inc()
                continuation = self._answer.continuation()
                send_request = continuation is None or validation.has_media(self._request)
            if self._answer.open:
                await self._decode(pair.decode, continuation, send_request)

    async def _prefill(self, worker: Worker, decode: Worker) -> tuple[wb.Continuation, bool]:
        answer = self._answer
        request = wb.PrefillRequest(
            request=self._request,
            decode_worker_id=decode.id,
            resume=answer.continuation(),
            prefill_id=secrets.token_hex(12),
        )
        # Until decode is given the hand-offs, any way out of this block frees them on prefill.
        with contextlib.ExitStack() as until_given:
            until_given.callback(worker.abandon, request.prefill_id)
            with worker.reserve(len(answer.open)), self._leg(worker) as leg:
                response = await worker.prefill(request)
                leg.media_processed = response.media_processed
            if response.continuation.choices:
                decode.require_serving()
            if not answer.plan:
                self._begin(worker, response.prompt, response.continuation.plan)
            for delta in response.deltas:
                answer.add(delta)
            await asyncio.sleep(0)  # The caller's first token goes out before decode is called.
            until_given.pop_all()
        if self._send_media:
            response.continuation.ClearField("media_identity")
        return response.continuation, self._send_media or response.media_needed

    async def _decode(self, worker: Worker, continuation: wb.Continuation | None, send_request: bool) -> None:
        answer = self._answer
        request = wb.DecodeRequest(
            request_id=self._request.request_id,
            continuation=continuation,
            request=self._request if send_request else None,
            arrival_micros=self._arrival_micros,
        )
        progressed = False

        def on_event(event: wb.DecodeEvent) -> bool:
            nonlocal progressed
            if event.HasField("delta"):
                progressed = True
                answer.add(event.delta)
            elif event.HasField("accepted"):
                leg.media_processed = event.accepted.media_processed
                if not answer.plan:
                    self._begin(worker, event.accepted.prompt, event.accepted.plan)
            return not answer.open

        try:
            with self._leg(worker) as leg:
                await worker.decode(request, on_event)
        except ServeError as error:
            # An answer that starts over has lost its progress.
            if progressed and error.kind is not Kind.DIVERGED:
                self._attempts.progressed()
            raise

    def _begin(self, worker: Worker, prompt: pb.PromptInfo, plan: bytes) -> None:
        self._group = worker.group
        self._answer.begin(worker.info.model_names[0], prompt, plan)

    async def _prepare_resume(self, error: ServeError, pair: Pair) -> None:
        answer = self._answer
        failed = answer.legs[-1].worker_id if answer.legs[-1].failure else pair.decode.id
        await self._attempts.after(error, [(pair.prefill or pair.decode).id, failed], answer.restartable)
        self._metrics.resumes.labels(error.kind.label).inc()
        logger.log(RULES[error.kind].log_level, "resuming", extra={"cause": error.kind.label, "worker": failed})
        self._send_media |= error.kind is Kind.MEDIA_NEEDED
        if error.kind is Kind.DIVERGED:
            self._start_over()

    @contextlib.contextmanager
    def _leg(self, worker: Worker) -> Iterator[pb.Leg]:
        leg, started = pb.Leg(role=worker.info.role, worker_id=worker.id), time.monotonic()
        self._answer.legs.append(leg)
        try:
            yield leg
        except ServeError as error:
            leg.failure = error.kind.value  # type: ignore[assignment]
            raise
        finally:
            leg.seconds = time.monotonic() - started
            self._metrics.legs.labels(worker.role).observe(leg.seconds)


def _reason_to_stay_on_decode(request: pb.GenerateRequest, config: RouterConfig) -> str:
    if config.sidecar:
        return "sidecar"
    if config.short_prompt_bytes and not validation.has_media(request):
        size = len(request.text.encode()) + request.chat.ByteSize() + _BYTES_PER_TOKEN * len(request.token_ids.ids)
        if size <= config.short_prompt_bytes:
            return "short_prompt"
    return ""
