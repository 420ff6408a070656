"""One prefill call: render, compute the KV, sample the first token, hand over."""

import contextlib
import secrets

from pdserve.worker import wire
from pdserve.worker.prompts import Prompts, make_job, without_prompt_logprobs
from pdserve.worker.state import State
from pdserve_engine.handoff import Handoff
from pdserve_engine.sealed import seal
from pdserve_engine.tasks import together
from pdserve_engine.types import Job, Prompt, Transfer
from pdserve_proto.v1 import worker_pb2 as wb


class PrefillCall:
    def __init__(self, state: State, prompts: Prompts, request: wb.PrefillRequest, held: list[Transfer]) -> None:
        """It adds the KV that it holds to `held`, whose owner frees it if the call fails."""
        self._engine = state.engine
        self._metrics = state.metrics
        self._prompts = prompts
        self._request = request
        self._held = held
        self._response = wb.PrefillResponse()

    async def run(self) -> wb.PrefillResponse:
        response = self._response
        continuation = response.continuation
        async with contextlib.AsyncExitStack() as media:
            prompt, choices = await self._prepare(media)
            # Choices cannot share a hand-off: the first read frees its blocks. They share the prefix cache.
            room = self._room(prompt, choices)
            rest = without_prompt_logprobs(prompt)
            await together([self._prefill(rest if i else prompt, choice) for i, choice in enumerate(choices[:room])])
        continuation.choices.extend(choices[room:])
        continuation.plan = self._prompts.seal_plan(prompt)
        continuation.prompt_token_ids.extend(prompt.token_ids)
        response.media_processed = len(prompt.plan.media_digests)
        if prompt.plan.media_digests and continuation.choices:
            if all(choice.handoff for choice in continuation.choices):
                continuation.media_identity = self._prompts.build_identity(prompt)
            response.media_needed = not continuation.media_identity
        return response

    async def _prepare(self, media: contextlib.AsyncExitStack) -> tuple[Prompt, list[wb.OpenChoice]]:
        request = self._request
        if not request.HasField("resume"):
            prompt = await self._prompts.render(request.request, media)
            return prompt, [wb.OpenChoice(index=index) for index in range(prompt.plan.n)]
        prompt = self._prompts.resume(request.resume)
        if prompt.plan.media_digests:
            prompt = await self._prompts.render(request.request, media, expected=prompt)
        return prompt, [wb.OpenChoice(index=each.index, token_ids=each.token_ids) for each in request.resume.choices]

    def _room(self, prompt: Prompt, choices: list[wb.OpenChoice]) -> int:
        """How many choices get a hand-off. All are held at once, so more than fit would wait for each other.

        Decode computes the prompt for the rest.
        """
        facts = self._engine.facts
        shared = (len(prompt.token_ids) - 1) // facts.block_size if facts.shares_prefixes else 0
        longest = len(prompt.token_ids) + max(len(choice.token_ids) for choice in choices)
        own = -(-longest // facts.block_size) - shared
        return max(1, min(len(choices), (facts.prompt_blocks - shared) // own))

    async def _prefill(self, prompt: Prompt, choice: wb.OpenChoice) -> None:
        pipeline = await self._prompts.pipeline(prompt, choice)
        job = make_job(prompt, choice)
        result = await self._engine.prefill(job)
        transfer, response = result.transfer, self._response
        if transfer:
            self._held.append(transfer)
        if choice.index == 0 and not self._request.HasField("resume"):
            response.prompt.CopyFrom(await wire.prompt_info(prompt, result.output, pipeline))
        if transfer and result.token_usable:
            delta = pipeline.feed(result.output)
            wire.fill_delta(response.deltas.add(), choice.index, delta, prompt, pipeline)
            choice.token_ids.extend(delta.token_ids)
            if delta.finish:
                self._held.remove(transfer)
                self._engine.free(transfer)
                return
        if transfer:
            choice.handoff = self._handoff(job, transfer)
        response.continuation.choices.append(choice)

    def _handoff(self, job: Job, transfer: Transfer) -> bytes:
        self._metrics.handoffs.labels("created").inc()
        token_ids = job.token_ids
        handoff = Handoff(
            id=secrets.token_hex(12),
            decode_worker_id=self._request.decode_worker_id,
            pairing=self._prompts.pairing,
            tokens=len(token_ids),
            kv_digest=job.prompt.plan.kv_digest(token_ids),
            transfer=transfer,
        )
        return seal(handoff)
