"""Takes the workers' replies to one attempt into the answer, and keeps the router's accounts in step with them."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence

from pdserve.contract.deltas import AnyDelta
from pdserve.router.fleet.health import Health
from pdserve.router.fleet.worker_client import WorkerClient
from pdserve.router.request.answer import AnswerState
from pdserve.router.request.calls import Calls
from pdserve.router.request.retry import Outcome, Paused, Stage
from pdserve.router.scheduling.assignment import Assignment
from pdserve.runtime import clock
from pdserve_engine.errors import Kind, ServeError
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb

# A leg with no token after this many seconds, plus this many times its predicted time, casts doubt on its worker.
_LATE_SECONDS, _LATE_FACTOR = 1, 4


class Attempt:
    def __init__(self, assignment: Assignment[WorkerClient], answer: AnswerState, calls: Calls, health: Health) -> None:
        self._health = health
        self._late: asyncio.TimerHandle | None = None
        self.assignment = assignment
        self._answer = answer
        self._caller, self._media = calls.caller, calls.media
        self._pause_after = 0 if answer.paused else calls.route.resume_after_tokens
        self._stage = Stage.PROMPT
        self._failed = assignment.decode
        self._leg, self._leg_began = pb.Leg(), 0.0
        self._held: Sequence[pb.ChoiceDelta] = ()
        """Prefill's first tokens, for as long as a long wait might follow them."""
        self._lengths: dict[int, int] = {}
        """The lengths of the open choices when decode was called."""
        self._has_token = False

    @contextlib.contextmanager
    def leg(self, worker: WorkerClient, decodes: bool = False, has_request: bool = True) -> Iterator[None]:
        """Spans a call to a worker, and records it for the caller's summary."""
        placement, answer = self.assignment.placement, self._answer
        leg = pb.Leg(role=worker.info.role, worker_id=worker.id, address=worker.address)
        leg.placement, leg.placement_reason = placement.name, placement.reason
        leg.had_media = bool(answer.summary.media_items) and has_request
        if decodes:
            self._stage = Stage.PROMPT | Stage.ANSWER if worker is placement.computes else Stage.ANSWER
            self._lengths = answer.lengths()
        self._leg, self._leg_began = leg, clock.now()
        answer.legs.append(leg)
        computes = worker is placement.computes
        predicted = self.assignment.first_token_seconds if computes else worker.speeds.handoff_seconds
        self._late = self._health.doubt_after(_LATE_SECONDS + _LATE_FACTOR * predicted, (worker,))
        try:
            yield
        except ServeError as error:
            self._failed, leg.failure = worker, error.kind.value  # type: ignore[assignment]
            raise
        finally:
            self._stop_timing()
            leg.seconds = clock.now() - self._leg_began
            answer.metrics.legs.labels(worker.role).observe(leg.seconds)

    async def enter_quarantine(self) -> None:
        """A request that may kill workers runs beside no other such request, of any router."""
        if holding := self.assignment.quarantine:
            for worker in filter(None, (self.assignment.prefill, self.assignment.decode)):
                self._failed = worker
                await worker.quarantine(holding)

    def _stop_timing(self) -> None:
        if self._late:
            self._late.cancel()

    def on_prefilled(self, worker: WorkerClient, response: wb.PrefillResponse) -> None:
        self._leg.media_processed, self._leg.kv_bytes = response.media_processed, response.kv_bytes
        self._leg.media_encoded = response.media_encoded
        self._answer.times.rendered(response.times)
        self._answer.times.enter("kv_load")
        self._media.rendered(worker, response.media)
        self.assignment.computed(len(response.prompt.token_ids), response.prompt.cached_tokens)
        self.assignment.handed_over()

    def send_or_hold_first_tokens(self, response: wb.PrefillResponse) -> bool:
        """Returns whether the caller has been sent them. If decode may be slow to start, they wait for it."""
        assignment, answer = self.assignment, self._answer
        self._begin(response.prompt, response.continuation.plan)
        self._held = response.deltas
        if response.continuation.choices and not (
            assignment.decode.serving and assignment.starts_at_once(answer.length)
        ):
            return False
        self._send_held()
        return True

    def _begin(self, prompt: pb.PromptInfo, plan: bytes) -> None:
        """Only the first reply of an answer has its prompt."""
        if not self._answer.plan:
            self._caller.begun = True
            self._answer.begin(self.assignment, prompt, plan)

    def _send_held(self) -> None:
        held, self._held = self._held, ()
        for delta in held:
            self._answer.add(delta)

    def on_event(self, event: wb.Accepted | AnyDelta) -> bool:
        """Takes one of decode's events, and returns whether the answer is complete. It runs for every delta."""
        answer = self._answer
        if isinstance(event, wb.Accepted):
            self._on_accepted(event)
            return not answer.open_choices
        if not self._has_token:
            self._on_first_delta()
        answer.add(event)
        if self.assignment.quarantine and answer.grew(self._lengths, by=2):
            self.assignment.leave_quarantine()
        if self._pause_after and len(answer.open_choices.get(event.index, ())) >= self._pause_after:
            answer.paused = True
            raise Paused
        if not answer.outbox.has_room.is_set():
            raise Paused
        return not answer.open_choices

    def _on_accepted(self, accepted: wb.Accepted) -> None:
        self._leg.media_processed = accepted.media_processed
        self._answer.times.rendered(accepted.times)
        self._media.rendered(self.assignment.decode, accepted.media)
        if not self._answer.plan:
            self._begin(accepted.prompt, accepted.plan)
            self.assignment.computed(len(accepted.prompt.token_ids), accepted.prompt.cached_tokens)
        if not self.assignment.held_up():
            self._send_held()

    def _on_first_delta(self) -> None:
        self._has_token, self._stage = True, Stage.ANSWER
        self._answer.times.enter("generate")
        self._stop_timing()
        self._leg.first_token_seconds = clock.now() - self._leg_began
        self.assignment.computed()
        self.assignment.loaded()
        self._answer.put_request_away()
        self._send_held()

    def outcome(self, cause: ServeError | Paused) -> Outcome:
        assignment, answer = self.assignment, self._answer
        if isinstance(cause, ServeError) and cause.kind is Kind.PREEMPTED and assignment.placement.name == "prefill":
            assignment.decode.needed_at = clock.now()  # It was taken back, perhaps for another router's prompt.
        # The token that comes with computing the prompt is no progress, since every attempt gets that far.
        least = 2 if assignment.decode is assignment.placement.computes else 1
        return Outcome(
            cause,
            self._failed,
            assignment.prefill,
            self._stage,
            self._leg.seconds if not self._has_token else answer.silent_seconds,
            progressed=self._has_token and answer.grew(self._lengths, by=least),
            restartable=answer.restartable,
            begun=self._caller.begun,
            names_media=bool(answer.summary.ids.named),
        )
