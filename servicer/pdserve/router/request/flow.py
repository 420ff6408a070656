"""One prompt's way through the workers: the queue, prefill, decode, and after a failure the same from where it stood.

`calls.py` writes the messages, `attempt.py` takes in the workers' replies, and `retry.py` says what follows a failure.
"""

import asyncio
import functools

from pdserve.router.fleet.worker_client import WorkerClient
from pdserve.router.request.answer import AnswerState
from pdserve.router.request.attempt import Attempt
from pdserve.router.request.calls import Calls
from pdserve.router.request.retry import Next, Outcome, Paused, Retry
from pdserve.router.scheduling.admission import Admission
from pdserve.runtime import clock
from pdserve.telemetry import tracing
from pdserve_engine.errors import ServeError
from pdserve_proto.v1 import worker_pb2 as wb


class Flow:
    def __init__(self, answer: AnswerState, calls: Calls, retry: Retry, admission: Admission[WorkerClient]) -> None:
        self._answer = answer
        self._calls = calls
        self._retry = retry
        self._admission = admission

    async def run(self) -> None:
        answer = self._answer
        while answer.open_choices:
            answer.times.enter("send")
            await answer.outbox.has_room.wait()  # Nothing is generated for a caller that is far behind.
            answer.times.enter("queue")
            with tracing.span("resume" if answer.resume_causes else "attempt") as span:
                queued_at = clock.now()
                async with self._admission.admit(self._calls.for_scheduling()) as assignment:
                    answer.assigned(assignment, clock.now() - queued_at, span)
                    outcome = await self._attempt(Attempt(assignment, answer, self._calls, self._retry.health))
                answer.times.enter("queue" if outcome else "send")
                # `after` backs off, or raises the error that the caller gets. Placing again is no resume.
                if outcome and (step := await self._retry.after(outcome)) is not Next.PLACE_AGAIN:
                    answer.resumed(outcome, start_over=step is Next.START_OVER)

    async def _attempt(self, attempt: Attempt) -> Outcome | None:
        """Runs both legs. Returns None if that has finished the answer, and otherwise why it has not."""
        assignment = attempt.assignment
        try:
            await attempt.enter_quarantine()
            with assignment.decode.decode_stream.call_id() as call_id:
                if assignment.prefill:
                    call = await self._prefill(attempt, assignment.prefill, call_id)
                else:
                    await self._confirm(assignment.decode)
                    call = await self._calls.for_both_legs(assignment)
                if self._answer.open_choices:
                    decoding = self._decode(attempt, call, call_id)
                    del call  # It may hold the whole request, which must not stay in memory for the whole answer.
                    await decoding
        except (ServeError, Paused) as cause:  # A worker failed or died, or the caller lags.
            return attempt.outcome(cause)
        return None

    async def _prefill(self, attempt: Attempt, worker: WorkerClient, call_id: int) -> wb.DecodeRequest:
        """Has the prompt computed, and returns the call that hands it over to decode."""
        assignment = attempt.assignment
        # Decode reads a long prompt while prefill computes it.
        send_ahead = functools.partial(assignment.decode.decode_stream.send_ahead, call_id)
        # Until decode is given the hand-offs, any failure frees their KV on prefill.
        with worker.holding_kv() as prefill_id:
            with attempt.leg(worker):
                await self._confirm(worker)
                call = await self._calls.for_prefill(assignment, worker, prefill_id)
                response = await worker.prefill(call, send_ahead)
                attempt.on_prefilled(worker, response)
            self._retry.succeeded(worker)
            if response.continuation.choices:  # There is more to generate, so fail now if decode has gone.
                assignment.decode.require_present()
            if attempt.send_or_hold_first_tokens(response):
                await asyncio.sleep(0)  # The caller's first token goes out before decode is called.
            await self._confirm(assignment.decode)
            return await self._calls.for_decode(assignment, response)

    async def _decode(self, attempt: Attempt, call: wb.DecodeRequest, call_id: int) -> None:
        """Passes decode's tokens on to the caller. From here on, the decode worker settles the hand-offs."""
        prefill, worker = attempt.assignment.prefill, attempt.assignment.decode
        has_request = call.HasField("request")
        continuation = None if has_request else call.continuation
        with attempt.leg(worker, decodes=True, has_request=has_request):
            decoding = worker.decode(call, attempt.on_event, attempt.assignment.reservation, call_id)
            del call
            await decoding
        self._retry.succeeded(worker)
        if prefill:
            self._retry.succeeded(prefill, worker)
            self._prepare_next_turn(prefill, continuation)

    def _prepare_next_turn(self, worker: WorkerClient, continuation: wb.Continuation | None) -> None:
        """A caller that runs a tool will send the answer back, so an idle prefill worker computes its KV now."""
        if continuation and (tokens := self._answer.tool_call_tokens) and not worker.load.choices:
            del continuation.choices[:]
            continuation.choices.add(token_ids=tokens)
            worker.precompute(continuation)

    async def _confirm(self, worker: WorkerClient) -> None:
        """A request that keeps losing workers is stopped as their likely killer. So after one loss, it first checks
        that the next worker is alive, since heartbeats cannot show a freeze that has only just begun."""
        if self._retry.lost_a_worker and self._answer.open_choices:
            await worker.confirm()
