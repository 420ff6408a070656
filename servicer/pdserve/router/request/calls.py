"""What a prompt's next attempt asks of the queue and of each worker."""

import time

from pdserve.router.config import RouterConfig
from pdserve.router.fleet.pool import Pool
from pdserve.router.fleet.worker_client import WorkerClient
from pdserve.router.request.answer import AnswerState
from pdserve.router.request.owned_media import OwnedMedia
from pdserve.router.request.retry import Retry
from pdserve.router.scheduling.assignment import Assignment
from pdserve.router.scheduling.filters import Criteria, Route
from pdserve.router.scheduling.request import Caller, SchedulingRequest
from pdserve.router.scheduling.token_estimate import PromptSummary
from pdserve_proto.v1 import worker_pb2 as wb

_BYTES_PER_TOKEN = 4


class Calls:
    def __init__(
        self, answer: AnswerState, route: Route, caller: Caller, media: OwnedMedia, retry: Retry, pool: Pool
    ) -> None:
        self.route = route
        self.caller = caller
        self.media = media
        self._answer = answer
        self._request = answer.request
        self._retry = retry
        self._local_reason = _reason_to_stay_on_decode(answer.summary, route, pool.config)
        self._pool = pool
        self._arrival_micros = time.time_ns() // 1000

    def for_scheduling(self) -> SchedulingRequest:
        answer, retry = self._answer, self._retry
        criteria = Criteria(
            model=self._request.model or self.caller.model,
            group=answer.group,
            weights=answer.weights,
            movable=answer.restartable,
            local=bool(self._local_reason),
            route=self.route,
            avoid=frozenset(retry.avoid),
            has_media=bool(answer.summary.media_items),
            suspected=retry.suspected,
        )
        return SchedulingRequest(
            criteria,
            self._request,
            self.caller,
            len(answer.open_choices),
            answer.summary,
            resume=bool(answer.legs),
            lost_a_worker=retry.lost_a_worker,
            holders=self.media.holders,
            local_reason=self._local_reason,
            length=answer.length,
            answered=answer.answered,
        )

    async def for_prefill(
        self, assignment: Assignment[WorkerClient], worker: WorkerClient, prefill_id: str
    ) -> wb.PrefillRequest:
        # The engine takes prompts by their arrival. The wait in the router must not put one ahead of other tenants'.
        turn_micros = time.time_ns() // 1000 + int(1e6 * assignment.own_wait_seconds)
        route = self.route
        encodes = self._answer.summary.media_items and (route.only_encoder or not route.only_decode)
        return wb.PrefillRequest(
            request=await self._answer.whole_request(),
            decode_worker_id=assignment.decode.id,
            resume=self._answer.continuation(),
            prefill_id=prefill_id,
            arrival_micros=self._arrival_micros if self._answer.plan else turn_micros,
            caller=self.caller.name,
            private_caches=self.caller.private_caches,
            named_media=self.media.for_worker(worker, self._retry.send_copies),
            hint=assignment.hint(worker, route.tier),
            encoders=self._pool.encoders(worker, route.only_encoder) if encodes else (),
            encode_from_pixels=0 if route.only_encoder else self._pool.config.encode_from_pixels,
        )

    async def for_decode(self, assignment: Assignment[WorkerClient], prefilled: wb.PrefillResponse) -> wb.DecodeRequest:
        """Decode gets the request only if it cannot do with the media's identity."""
        if self._retry.send_media:
            prefilled.continuation.ClearField("media_identity")
        with_request = bool(self._answer.open_choices) and (self._retry.send_media or prefilled.media_needed)
        return await self._decode_request(assignment, prefilled.continuation, with_request)

    async def for_both_legs(self, assignment: Assignment[WorkerClient]) -> wb.DecodeRequest:
        continuation = self._answer.continuation()
        with_request = continuation is None or self._retry.send_media or bool(self._answer.summary.media_items)
        return await self._decode_request(assignment, continuation, with_request)

    async def _decode_request(
        self, assignment: Assignment[WorkerClient], continuation: wb.Continuation | None, with_request: bool
    ) -> wb.DecodeRequest:
        return wb.DecodeRequest(
            request_id=self._request.request_id,
            continuation=continuation,
            request=await self._answer.whole_request() if with_request else None,
            arrival_micros=self._arrival_micros,
            caller=self.caller.name if with_request else "",
            private_caches=with_request and self.caller.private_caches,
            named_media=self.media.for_worker(assignment.decode, self._retry.send_copies) if with_request else (),
            hint=assignment.hint(assignment.decode, self.route.tier),
            join_deltas=not self.route.resume_after_tokens,  # A probe pauses at an exact token.
        )


def _reason_to_stay_on_decode(summary: PromptSummary, route: Route, config: RouterConfig) -> str:
    if route.named_prefill or route.only_prefill:
        return ""
    if route.only_decode:
        return "probe"
    if config.sidecar:
        return "sidecar"
    short = summary.text_bytes + _BYTES_PER_TOKEN * summary.tokens <= config.short_prompt_bytes
    return "short_prompt" if config.short_prompt_bytes and short and not summary.media_items else ""
