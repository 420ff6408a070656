"""What the router knows of one prompt's answer, which is all that a resume needs."""

import time
from array import array

from pdserve.contract import validation
from pdserve.router.reporting.metrics import Metrics
from pdserve.router.request.outbox import Outbox
from pdserve.router.scheduling.token_estimate import Size
from pdserve_engine.errors import Kind
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb


class Progress:
    """One prompt's plan, its open choices' tokens and its legs."""

    def __init__(self, number: int, request: pb.GenerateRequest, size: Size, outbox: Outbox, metrics: Metrics) -> None:
        self.request = request
        self.size = size
        self.model = ""
        self.legs: list[pb.Leg] = []
        self.resume_causes: list[Kind] = []
        self.queue_seconds = 0.0
        self._number = number
        self.outbox = outbox
        self._metrics = metrics
        self._arrived: float | None = time.monotonic()
        self.start_over()

    def start_over(self) -> None:
        self.prompt = pb.PromptInfo()
        self.plan = b""
        self.usage = pb.Usage()
        self.open = {index: array("I") for index in range(validation.choice_count(self.request))}
        self._last_delta: dict[int, float] = {}
        self.outbox.discard(self._number)

    @property
    def restartable(self) -> bool:
        """Whether the caller has seen none of it."""
        return not self._last_delta or not self.outbox.streamed

    @property
    def length(self) -> int:
        """Of the longest open choice, with its prompt."""
        return len(self.prompt.token_ids) + self.answered

    @property
    def answered(self) -> int:
        """The tokens of the longest open choice."""
        return max(map(len, self.open.values()), default=0)

    def lengths(self) -> dict[int, int]:
        return {index: len(tokens) for index, tokens in self.open.items()}

    def grew(self, lengths: dict[int, int], by: int) -> bool:
        """Whether a choice that had one of these `lengths` has finished since, or has gained that many tokens."""
        return any(index not in self.open or len(self.open[index]) >= length + by for index, length in lengths.items())

    def begin(self, model: str, prompt: pb.PromptInfo, plan: bytes) -> None:
        self.model = model
        self.prompt.CopyFrom(prompt)
        self.plan = plan
        self.usage.prompt_tokens, self.usage.cached_tokens = len(prompt.token_ids), prompt.cached_tokens
        self.usage.created_cache_tokens = prompt.created_cache_tokens

    def add(self, delta: pb.ChoiceDelta) -> None:
        index, now = delta.index, time.monotonic()
        self.open[index].fromlist(delta.token_ids[:])  # Iterating over a repeated field is slow.
        if last := self._last_delta.get(index):
            self._metrics.between_tokens.observe(now - last)
        elif self._arrived is not None:
            self._metrics.first_token.observe(now - self._arrived)
            self._arrived = None
        self._last_delta[index] = now
        if delta.finish_reason:
            del self.open[index]
            delta.usage.cached_tokens = self.usage.cached_tokens
            self.usage.completion_tokens += delta.usage.completion_tokens
            if delta.usage.HasField("reasoning_tokens"):
                self.usage.reasoning_tokens += delta.usage.reasoning_tokens
        self.outbox.put(self._number, index, delta)

    def resumed(self, cause: Kind) -> None:
        self.resume_causes.append(cause)
        self._metrics.resumes.labels(cause.label).inc()

    def continuation(self) -> wb.Continuation | None:
        if not self.plan:
            return None
        choices = [wb.OpenChoice(index=index, token_ids=tokens) for index, tokens in self.open.items()]
        return wb.Continuation(plan=self.plan, prompt_token_ids=self.prompt.token_ids, choices=choices)
