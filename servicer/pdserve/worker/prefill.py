"""`PrefillService`: render, compute the KV, sample the first token, hand over."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pdserve import logs, rpc, tracing, validation
from pdserve.worker import wire
from pdserve.worker.prompts import Prompts, make_job, without_prompt_logprobs
from pdserve.worker.state import State
from pdserve_engine.errors import invalid
from pdserve_engine.handoff import Handoff
from pdserve_engine.sealed import seal
from pdserve_engine.tasks import together
from pdserve_engine.types import Prompt, Transfer
from pdserve_proto.v1 import worker_pb2 as wb


@dataclass
class _Call:
    """What `Abandon` has to undo."""

    task: asyncio.Task[Any] | None
    transfers: list[Transfer] = field(default_factory=list)
    forget_at: float = float("inf")


class PrefillServicer:
    def __init__(self, state: State, prompts: Prompts, lease_seconds: float) -> None:
        self._state = state
        self._engine = state.engine
        self._prompts = prompts
        self._lease_seconds = lease_seconds
        self._running: dict[str, _Call] = {}
        self._answered: dict[str, _Call] = {}

    async def Prefill(self, request: wb.PrefillRequest, context: rpc.Context) -> wb.PrefillResponse:
        logs.REQUEST_ID.set(request.request.request_id)
        response = wb.PrefillResponse()
        async with rpc.boundary(context):
            if not request.decode_worker_id:
                raise invalid("name the decode worker that will take the hand-off", "decode_worker_id")
            resumed = request.HasField("resume")
            choices = len(request.resume.choices) if resumed else validation.choice_count(request.request)
            with (
                tracing.span("prefill", rpc.metadata(context)),
                self._state.admit(max(1, choices), under_way=resumed),
                self._holding(request.prefill_id or secrets.token_hex(8)) as call,
            ):
                async with contextlib.AsyncExitStack() as holding:
                    await self._prefill(request, response, call, holding)
        return response

    async def Abandon(self, request: wb.AbandonRequest, context: rpc.Context) -> wb.AbandonResponse:
        if (call := self._running.get(request.prefill_id)) and call.task:
            call.task.cancel()
        elif call := self._answered.pop(request.prefill_id, None):
            self._free(call)
        return wb.AbandonResponse()

    @contextlib.contextmanager
    def _holding(self, prefill_id: str) -> Iterator[_Call]:
        """Frees the call's KV if it fails, and otherwise remembers it for as long as the lease lasts."""
        now = time.monotonic()
        while self._answered and self._answered[oldest := next(iter(self._answered))].forget_at < now:
            del self._answered[oldest]
        if prefill_id in self._running or prefill_id in self._answered:
            raise invalid("another call has this prefill_id", "prefill_id")
        self._running[prefill_id] = call = _Call(asyncio.current_task())
        try:
            yield call
        except BaseException:
            self._free(call)
            raise
        else:
            self._answered[prefill_id] = _Call(None, call.transfers, time.monotonic() + self._lease_seconds)
        finally:
            del self._running[prefill_id]

    def _free(self, call: _Call) -> None:
        for transfer in call.transfers:
            self._engine.free(transfer)
        self._state.metrics.handoffs.labels("abandoned").inc(len(call.transfers))

    async def _prefill(
        self, request: wb.PrefillRequest, response: wb.PrefillResponse, call: _Call, holding: contextlib.AsyncExitStack
    ) -> None:
        if request.HasField("resume"):
            prompt = self._prompts.resume(request.resume)
            if prompt.plan.media_digests:
                prompt = await self._prompts.render(request.request, holding, expected=prompt)
            choices = [wb.OpenChoice(index=c.index, token_ids=c.token_ids) for c in request.resume.choices]
        else:
            prompt = await self._prompts.render(request.request, holding)
            choices = [wb.OpenChoice(index=index) for index in range(prompt.plan.n)]

        # Choices cannot share a hand-off: the first read frees its blocks. They share the prefix cache.
        room = self._room(prompt, choices)
        prompts = [prompt, *[without_prompt_logprobs(prompt)] * (room - 1)]
        await together([self._run(*pair, request, response, call) for pair in zip(prompts, choices, strict=False)])
        response.continuation.choices.extend(choices[room:])

        response.media_processed = len(prompt.plan.media_digests)
        continuation = response.continuation
        continuation.plan = self._prompts.seal_plan(prompt)
        continuation.prompt_token_ids.extend(prompt.token_ids)
        if prompt.plan.media_digests and continuation.choices:
            if all(choice.handoff for choice in continuation.choices):
                continuation.media_identity = self._prompts.build_identity(prompt)
            response.media_needed = not continuation.media_identity

    def _room(self, prompt: Prompt, choices: list[wb.OpenChoice]) -> int:
        """How many choices get a hand-off. All are held at once, so more than fit would wait for each other.

        Decode computes the prompt for the rest.
        """
        facts = self._engine.facts
        shared = (len(prompt.token_ids) - 1) // facts.block_size if facts.shares_prefixes else 0
        longest = len(prompt.token_ids) + max(len(choice.token_ids) for choice in choices)
        own = -(-longest // facts.block_size) - shared
        return max(1, min(len(choices), (facts.prompt_blocks - shared) // own))

    async def _run(
        self,
        prompt: Prompt,
        choice: wb.OpenChoice,
        request: wb.PrefillRequest,
        response: wb.PrefillResponse,
        call: _Call,
    ) -> None:
        pipeline = await self._prompts.pipeline(prompt, choice)
        job = make_job(prompt, choice)
        result = await self._engine.prefill(job)
        transfer = result.transfer
        if transfer:
            call.transfers.append(transfer)
        if choice.index == 0 and not request.HasField("resume"):
            response.prompt.CopyFrom(await wire.prompt_info(prompt, result.output, pipeline))
        if result.token_usable:
            delta = pipeline.feed(result.output)
            wire.fill_delta(response.deltas.add(), choice.index, delta, prompt, pipeline)
            choice.token_ids.extend(delta.token_ids)
            if delta.finish:
                if transfer:
                    call.transfers.remove(transfer)
                    self._engine.free(transfer)
                return
        if transfer:
            token_ids = job.token_ids
            choice.handoff = seal(
                Handoff(
                    id=secrets.token_hex(12),
                    decode_worker_id=request.decode_worker_id,
                    pairing=self._prompts.pairing,
                    tokens=len(token_ids),
                    kv_digest=prompt.plan.kv_digest(token_ids),
                    transfer=transfer,
                )
            )
            self._state.metrics.handoffs.labels("created").inc()
        response.continuation.choices.append(choice)
