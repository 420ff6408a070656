"""One decode call: claim its hand-offs, rebuild its prompt, and generate every choice."""

import math
import time
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, closing

from msgspec.structs import replace

from pdserve.runtime import clock
from pdserve.telemetry import tracing
from pdserve.worker.capacity.account import AccountEntry
from pdserve.worker.capacity.rank import Seat
from pdserve.worker.prompts.prompts import MediaTally, Prompts, engine_priority, make_job
from pdserve.worker.services import wire
from pdserve.worker.services.outlet import CallOutlet
from pdserve.worker.state import Worker
from pdserve_engine import progress
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_engine.handoff import Claims, Handoff, check_fit
from pdserve_engine.process.tasks import together
from pdserve_engine.protocol import Stream
from pdserve_engine.text.pipeline import Pipeline
from pdserve_engine.types import Output, Prompt
from pdserve_proto.v1 import worker_pb2 as wb


class DecodeCall:
    def __init__(
        self, worker: Worker, prompts: Prompts, request: wb.DecodeRequest, outlet: CallOutlet, ahead: Prompt | None
    ) -> None:
        self._worker = worker
        self._prompts = prompts
        self._request = request
        self._outlet = outlet
        self._ahead = ahead
        self._handoffs = handoffs = worker.metrics.handoffs
        self._claims = Claims(worker.ledger, worker.engine, lambda: handoffs.labels("released").inc())
        self._arrival_micros = request.arrival_micros or time.time_ns() // 1000
        self._accepted = False
        self._entry: AccountEntry
        self._tally = MediaTally(worker.metrics.media)

    async def run(self) -> None:
        request = self._request
        try:
            with self._claims:
                handoffs = self._claims.claim_all([choice.handoff for choice in request.continuation.choices])
                with self._worker.decode_call(request) as self._entry:
                    await (self._resume(handoffs) if request.HasField("continuation") else self._do_both_legs())
        except ServeError as error:
            if error.kind is Kind.HANDOFF_REFUSED:
                self._handoffs.labels("refused").inc()
            raise

    async def _resume(self, handoffs: Sequence[Handoff | None]) -> None:
        continuation = self._request.continuation
        prompt = self._prompts.resume(continuation, self._ahead)
        if prompt.plan.media_digests:
            prompt = await self._with_media(prompt, has_kv=all(handoffs))
        async with self._seated(prompt, continuation.choices, handoffs) as seats:
            tally = self._tally
            self._outlet.new_event().accepted.CopyFrom(wb.Accepted(media_processed=tally.count, times=tally.times))
            self._accepted = True
            await self._generate_all(prompt, continuation.choices, handoffs, seats)

    def _seated(
        self, prompt: Prompt, choices: Sequence[wb.OpenChoice], handoffs: Sequence[Handoff | None]
    ) -> AbstractAsyncContextManager[list[Seat]]:
        sizes = [
            (len(prompt.token_ids) + len(choice.token_ids), handoff is not None)
            for choice, handoff in zip(choices, handoffs, strict=True)
        ]
        priority = engine_priority(prompt, self._arrival_micros)
        return self._worker.room.seated(self._request.reservation_id, sizes, priority, prompt.plan.affinity)

    async def _with_media(self, prompt: Prompt, has_kv: bool) -> Prompt:
        identity = self._request.continuation.media_identity
        if identity and has_kv and (restored := self._prompts.restore_identity(prompt, identity)):
            return restored
        if not self._request.HasField("request"):
            raise ServeError(Kind.MEDIA_NEEDED, "decode has no usable media identity, and needs the request")
        return await self._render(prompt)

    async def _render(self, expected: Prompt | None = None) -> Prompt:
        # The media's share of the worker's bounds is given back at once. An answer lasts too long to hold it.
        async with AsyncExitStack() as holding:
            return await self._prompts.render(self._request, holding, self._tally, expected)

    async def _do_both_legs(self) -> None:
        if not self._request.HasField("request"):
            raise invalid("give a continuation or a request")
        prompt = await self._render()
        choices = [wb.OpenChoice(index=index) for index in range(prompt.plan.n)]
        handoffs = [None] * len(choices)
        async with self._seated(prompt, choices, handoffs) as seats:
            await self._generate_all(prompt, choices, handoffs, seats)

    async def _generate_all(
        self,
        prompt: Prompt,
        choices: Sequence[wb.OpenChoice],
        handoffs: Sequence[Handoff | None],
        seats: Sequence[Seat],
    ) -> None:
        """Generates every choice, and reports a preemption only once the others have ended.

        If it stopped them, choices that do not fit in the cache together would never finish.
        """

        async def until_preempted(choice: wb.OpenChoice, handoff: Handoff | None, seat: Seat) -> ServeError | None:
            try:
                with seat:
                    await self._generate(prompt, choice, handoff, seat)
            except ServeError as error:
                if error.kind is not Kind.PREEMPTED:
                    raise
                return error
            return None

        preemptions = await together([until_preempted(*each) for each in zip(choices, handoffs, seats, strict=True)])
        if error := next(filter(None, preemptions), None):
            raise error

    async def _generate(self, prompt: Prompt, choice: wb.OpenChoice, handoff: Handoff | None, seat: Seat) -> None:
        pipeline = await self._prompts.pipeline(prompt, choice)
        hint = self._request.hint
        job = make_job(prompt, choice, self._arrival_micros, hint)
        job = replace(job, rank=seat.rank, chunk_tokens=hint.chunk_tokens)
        if handoff:
            check_fit(handoff, job)
        engine, meter = self._worker.engine, self._worker.meter
        with ExitStack() as running:
            if handoff:
                stream = running.enter_context(closing(await engine.submit(job, handoff.transfer)))
                self._claims.taken(handoff)
                with progress.excused(handoff.transfer.seconds), progress.following(self._worker.engine_work):
                    output = await self._wait_for_kv(stream)
            else:
                new_media = 0 if choice.index else self._tally.count
                async with self._worker.computing(self._entry, job.length, new_media) as finish:
                    stream = running.enter_context(closing(await engine.submit(job, None)))
                    finish(output := await stream.next())
            seat.start(prompt.plan.max_tokens - len(choice.token_ids))
            if not self._accepted:
                await self._accept(prompt, output, pipeline)
            send_delta = running.enter_context(
                self._outlet.choice(
                    choice.index,
                    lambda target, delta: wire.fill_delta(target, choice.index, delta, prompt, pipeline),
                    hint.token_gap_seconds or math.inf,
                    prompt.plan.whole,
                )
            )

            def send(output: Output) -> bool:
                delta = pipeline.feed(output)
                seat.generated += len(delta.token_ids)
                send_delta(delta)
                return delta.finish is not None

            if not (output.token_ids and send(output)):
                meter.begin_stream(seat, clock.now())
                running.callback(lambda: meter.end_stream(seat, clock.now()))
                with progress.following(lambda: (seat.generated, self._worker.work_ahead_of_streams())):
                    await stream.pump(send)

    async def _wait_for_kv(self, stream: Stream) -> Output:
        outcome, started = "released", clock.now()
        try:
            with tracing.span("kv_wait"), self._worker.metrics.kv_wait.time():
                output = await stream.next()
            outcome = "consumed"
            self._worker.meter.loaded(clock.now() - started)
            self._entry.has_kv(min(self._request.hint.work.tokens, self._worker.info.max_model_len))
            return output
        except ServeError as error:
            outcome = "" if error.kind is Kind.HANDOFF_REFUSED else "failed"  # `run` counts a refusal.
            raise
        finally:
            if outcome:
                self._handoffs.labels(outcome).inc()

    async def _accept(self, prompt: Prompt, first: Output, pipeline: Pipeline) -> None:
        info = await wire.prompt_info(prompt, first, pipeline)
        if not self._accepted:  # Another choice may have got there meanwhile.
            self._accepted = True
            plan, tally = self._prompts.pack_plan(prompt), self._tally
            accepted = wb.Accepted(
                media_processed=tally.count, prompt=info, plan=plan, media=tally.files, times=tally.times
            )
            self._outlet.new_event().accepted.CopyFrom(accepted)
