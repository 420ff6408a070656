"""One decode call: claim its hand-offs, rebuild its prompt, and generate every choice."""

import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, closing

from pdserve import tracing, validation
from pdserve.worker import wire
from pdserve.worker.prompts import Prompts, make_job
from pdserve.worker.state import State
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_engine.handoff import Claims, Handoff, Ledger, check_fit
from pdserve_engine.protocol import Stream
from pdserve_engine.tasks import together
from pdserve_engine.text import Pipeline
from pdserve_engine.types import Output, Prompt
from pdserve_proto.v1 import worker_pb2 as wb

NewEvent = Callable[[], wb.DecodeEvent]
"""Adds an event to what will be sent next. Fill it before the next `await`."""


class DecodeCall:
    def __init__(
        self, state: State, prompts: Prompts, ledger: Ledger, request: wb.DecodeRequest, new_event: NewEvent
    ) -> None:
        self._state = state
        self._prompts = prompts
        self._request = request
        self._new_event = new_event
        self._handoffs = state.metrics.handoffs
        self._claims = Claims(ledger, state.engine, lambda: self._handoffs.labels("released").inc())
        self._priority = request.arrival_micros or time.time_ns() // 1000
        self._accepted = False

    async def run(self) -> None:
        try:
            with self._claims:
                await (self._resume() if self._request.HasField("continuation") else self._do_both_legs())
        except ServeError as error:
            if error.kind is Kind.HANDOFF_REFUSED:
                self._handoffs.labels("refused").inc()
            raise

    async def _resume(self) -> None:
        continuation = self._request.continuation
        handoffs = self._claims.claim_all([choice.handoff for choice in continuation.choices])
        with self._state.admit(len(handoffs), under_way=True):
            prompt, processed = self._prompts.resume(continuation), 0
            if prompt.plan.media_digests:
                prompt, processed = await self._with_media(prompt, has_kv=all(handoffs))
            self._new_event().accepted.media_processed = processed
            self._accepted = True
            await self._generate_all(prompt, continuation.choices, handoffs)

    async def _with_media(self, prompt: Prompt, has_kv: bool) -> tuple[Prompt, int]:
        identity = self._request.continuation.media_identity
        if identity and has_kv and (restored := self._prompts.restore_identity(prompt, identity)):
            return restored, 0
        if not self._request.HasField("request"):
            raise ServeError(Kind.MEDIA_NEEDED, "decode has no usable media identity, and needs the request")
        return await self._render(prompt), len(prompt.plan.media_digests)

    async def _render(self, expected: Prompt | None = None) -> Prompt:
        # An answer takes too long to keep other requests' media waiting for it.
        async with AsyncExitStack() as holding:
            return await self._prompts.render(self._request.request, holding, expected)

    async def _do_both_legs(self) -> None:
        if not self._request.HasField("request"):
            raise invalid("give a continuation or a request")
        with self._state.admit(max(1, validation.choice_count(self._request.request)), under_way=False):
            prompt = await self._render()
            choices = [wb.OpenChoice(index=index) for index in range(prompt.plan.n)]
            await self._generate_all(prompt, choices, [None] * len(choices))

    async def _generate_all(
        self, prompt: Prompt, choices: Sequence[wb.OpenChoice], handoffs: Sequence[Handoff | None]
    ) -> None:
        """A preempted choice is reported last: if it stopped the others, choices that cannot fit in the cache
        together would never finish."""

        async def until_preempted(choice: wb.OpenChoice, handoff: Handoff | None) -> ServeError | None:
            try:
                await self._generate(prompt, choice, handoff)
            except ServeError as error:
                if error.kind is not Kind.PREEMPTED:
                    raise
                return error
            return None

        preemptions = await together([until_preempted(*pair) for pair in zip(choices, handoffs, strict=True)])
        if error := next(filter(None, preemptions), None):
            raise error

    async def _generate(self, prompt: Prompt, choice: wb.OpenChoice, handoff: Handoff | None) -> None:
        pipeline = await self._prompts.pipeline(prompt, choice)
        job = make_job(prompt, choice, self._priority)
        if handoff:
            check_fit(handoff, job)
        with closing(await self._state.engine.submit(job, handoff.transfer if handoff else None)) as stream:
            if handoff:
                self._claims.taken(handoff)
            output = await (self._wait_for_kv(stream) if handoff else stream.next())
            if not self._accepted:
                await self._accept(prompt, output, pipeline)
            if prompt.plan.replay and choice.token_ids:
                output = await _replay(stream, output, list(choice.token_ids))
            index, new_event = choice.index, self._new_event

            def send(output: Output) -> bool:
                delta = pipeline.feed(output)
                wire.fill_delta(new_event().delta, index, delta, prompt, pipeline)
                return delta.finish is not None

            if not (output.token_ids and send(output)):
                await stream.pump(send)

    async def _wait_for_kv(self, stream: Stream) -> Output:
        outcome = "released"
        try:
            with tracing.span("kv_wait"), self._state.metrics.kv_wait.time():
                output = await stream.next()
            outcome = "consumed"
            return output
        except ServeError:
            outcome = "failed"
            raise
        finally:
            self._handoffs.labels(outcome).inc()

    async def _accept(self, prompt: Prompt, first: Output, pipeline: Pipeline) -> None:
        info = await wire.prompt_info(prompt, first, pipeline)
        if not self._accepted:  # Another choice may have got there meanwhile.
            self._accepted = True
            plan, processed = self._prompts.seal_plan(prompt), len(prompt.plan.media_digests)
            self._new_event().accepted.CopyFrom(wb.Accepted(media_processed=processed, prompt=info, plan=plan))


async def _replay(stream: Stream, output: Output, sent: list[int]) -> Output:
    """Reads the tokens that the caller already has, and returns what came after them."""
    matched = 0
    while True:
        count = min(len(output.token_ids), len(sent) - matched)
        ended_early = output.stopped and count == len(output.token_ids)
        if ended_early or list(output.token_ids[:count]) != sent[matched : matched + count]:
            raise ServeError(Kind.DIVERGED, "the answer came out differently after a resume; send the request again")
        matched += count
        if matched == len(sent):
            return Output(output.token_ids[count:], output.rows[count:], output.stopped, output.stop_token_id)
        output = await stream.next()
