"""What the router knows of one prompt's answer, which is all that a resume needs."""

import logging
from array import array
from collections.abc import Sequence
from typing import Any

from pdserve.contract import validation
from pdserve.contract.deltas import AnyDelta, TextDelta
from pdserve.contract.errors import RULES
from pdserve.router.reporting.access_log import PromptRecord
from pdserve.router.reporting.metrics import RouterMetrics
from pdserve.router.request.bodies import Bodies
from pdserve.router.request.outbox import Outbox
from pdserve.router.request.retry import Outcome
from pdserve.router.scheduling.assignment import Assignment
from pdserve.router.scheduling.token_estimate import PromptSummary
from pdserve.router.scheduling.view import GroupKey
from pdserve.runtime import clock
from pdserve.telemetry import tracing
from pdserve_engine.errors import ServeError
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb

logger = logging.getLogger(__name__)


class AnswerState(PromptRecord):
    def __init__(
        self, number: int, bodies: Bodies, summary: PromptSummary, outbox: Outbox, metrics: RouterMetrics
    ) -> None:
        super().__init__()
        self.request = bodies.heads[number]
        """The fields that the router goes by. The prompt and the options may be left out."""
        self._bodies = bodies
        self.summary = summary
        self.outbox = outbox
        self.metrics = metrics
        self.paused = False
        """A probe has had the pause that it asked for."""
        self.tool_call_tokens: Sequence[int] = ()
        """All of the answer's tokens, if it has ended in tool calls."""
        self.assigned_weights = ""
        """The digest of the adapter that its last attempt was given, if its model is one."""
        self._number = number
        self._arrived: float | None = clock.now()
        self._start_over()

    def _start_over(self) -> None:
        self.prompt = pb.PromptInfo()
        self.plan = b""
        self.group: GroupKey | None = None
        """The group of the workers that can go on with the plan."""
        self.weights = ""
        """The digest of the adapter that the answer began with, if its model is one."""
        self.usage = pb.Usage()
        self.finish_reasons = []
        self.open_choices = {index: array("I") for index in range(validation.choice_count(self.request))}
        self._last_delta: dict[int, float] = {}
        self.outbox.discard(self._number)

    async def whole_request(self) -> pb.GenerateRequest:
        return await self._bodies.whole(self._number)

    def put_request_away(self) -> None:
        self._bodies.sent(self._number)

    @property
    def restartable(self) -> bool:
        """Whether the caller has seen none of the answer."""
        return not self._last_delta or not self.outbox.streamed

    @property
    def length(self) -> int:
        """The tokens of the prompt and of the longest open choice."""
        return len(self.prompt.token_ids) + self.answered

    @property
    def answered(self) -> int:
        """The tokens of the longest open choice."""
        return max(map(len, self.open_choices.values()), default=0)

    @property
    def silent_seconds(self) -> float:
        """The time since its last token."""
        return clock.now() - max(self._last_delta.values(), default=clock.now())

    def lengths(self) -> dict[int, int]:
        return {index: len(tokens) for index, tokens in self.open_choices.items()}

    def grew(self, lengths: dict[int, int], by: int) -> bool:
        """Whether a choice that had one of these `lengths` has finished since, or has gained that many tokens."""
        now = self.lengths()
        return any(index not in now or now[index] >= length + by for index, length in lengths.items())

    def assigned(self, assignment: Assignment[Any], queue_seconds: float, span: tracing.Span) -> None:
        """An attempt begins. If it has had to leave the answer's group of workers, the answer starts over."""
        name, reason, decode = assignment.placement.name, assignment.placement.reason, assignment.decode
        if self.group and (decode.group, assignment.weights) != (self.group, self.weights):
            self._start_over()
        self.assigned_weights = assignment.weights
        self.times.enter("compute")
        self.metrics.queue.observe(queue_seconds)
        self.metrics.placements.labels(name, reason).inc()
        if name == "decode":
            self.metrics.local.labels(reason).inc()
        if span.is_recording():
            span.set_attributes({"pdserve.placement": name, "pdserve.placement.reason": reason})
            span.set_attribute("pdserve.placement.first_token_seconds", assignment.first_token_seconds)
            if self.resume_causes:
                span.set_attribute("pdserve.resume.cause", self.resume_causes[-1].label)

    def begin(self, assignment: Assignment[Any], prompt: pb.PromptInfo, plan: bytes) -> None:
        """A worker has rendered the prompt."""
        worker = assignment.placement.computes
        self.group, self.weights = worker.group, assignment.weights
        self.model = self.request.model if self.weights else worker.info.model_names[0]
        worker.fleet.estimators[worker.group].learn(self.summary, len(prompt.token_ids))
        self.prompt.CopyFrom(prompt)
        self.plan = plan
        self.usage.prompt_tokens, self.usage.cached_tokens = len(prompt.token_ids), prompt.cached_tokens
        self.usage.created_cache_tokens = prompt.created_cache_tokens

    def add(self, delta: AnyDelta) -> None:
        index, now = delta.index, clock.now()
        self.open_choices[index].fromlist(delta.token_ids[:])  # Iterating over a repeated field is slow.
        if last := self._last_delta.get(index):
            self.metrics.between_tokens.observe(now - last)
        elif self._arrived is not None:
            self.metrics.first_token.observe(now - self._arrived)
            self._arrived = None
        self._last_delta[index] = now
        if not isinstance(delta, TextDelta) and delta.finish_reason:
            tokens = self.open_choices.pop(index)
            if delta.finish_reason == pb.FINISH_REASON_TOOL_CALLS and validation.choice_count(self.request) == 1:
                self.tool_call_tokens = tokens
            self.finish_reasons.append(delta.finish_reason)
            delta.usage.cached_tokens = self.usage.cached_tokens
            self.usage.completion_tokens += delta.usage.completion_tokens
            if delta.usage.HasField("reasoning_tokens"):
                self.usage.reasoning_tokens += delta.usage.reasoning_tokens
        self.outbox.put(self._number, index, delta)

    def resumed(self, outcome: Outcome, start_over: bool) -> None:
        assert isinstance(outcome.cause, ServeError)
        self.resume_causes.append(kind := outcome.cause.kind)
        self.metrics.resumes.labels(kind.label).inc()
        logger.log(RULES[kind].log_level, "resuming", extra={"cause": kind.label, "worker": outcome.worker.id})
        if start_over:
            self._start_over()

    def continuation(self) -> wb.Continuation | None:
        if not self.plan:
            return None
        choices = [wb.OpenChoice(index=index, token_ids=tokens) for index, tokens in self.open_choices.items()]
        return wb.Continuation(plan=self.plan, prompt_token_ids=self.prompt.token_ids, choices=choices)
