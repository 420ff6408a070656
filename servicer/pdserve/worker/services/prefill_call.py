"""One prefill call: render, compute the KV, sample the first token, hand over."""

import contextlib
import secrets
import time

from pdserve.worker.capacity.account import AccountEntry
from pdserve.worker.media.encoders import Encoders
from pdserve.worker.prompts.prompts import MediaTally, Prompts, make_job, without_prompt_logprobs
from pdserve.worker.services import wire
from pdserve.worker.services.aids import PrefillAids
from pdserve.worker.services.prefill import SendAhead
from pdserve.worker.state import Worker
from pdserve_engine.envelope import pack
from pdserve_engine.handoff import Handoff
from pdserve_engine.process.tasks import Background, meanwhile, together
from pdserve_engine.text.pipeline import Pipeline
from pdserve_engine.types import Job, Prefilled, Prompt, Transfer
from pdserve_proto.v1 import worker_pb2 as wb

# A shorter prompt crosses to decode in less time than two more messages take.
_AHEAD_TOKENS = 8192


class PrefillCall:
    def __init__(
        self,
        worker: Worker,
        prompts: Prompts,
        encoders: Encoders,
        request: wb.PrefillRequest,
        held: list[Transfer],
        entry: AccountEntry,
        send_ahead: SendAhead | None,
    ) -> None:
        """The call adds the KV that it holds to `held`, whose owner frees it if the call fails."""
        self._worker = worker
        self._entry = entry
        self._engine = worker.engine
        self._metrics = worker.metrics
        self._prompts = prompts
        self._request = request
        self._arrival_micros = request.arrival_micros or time.time_ns() // 1000
        self._held = held
        self._tally = MediaTally(worker.metrics.media)
        self._response = wb.PrefillResponse()
        self._identity = b""
        self._send_ahead = send_ahead
        self._sent_ahead = False
        self._tasks = Background()
        self._aids = PrefillAids(worker, encoders, request, entry.load.choices, self._arrival_micros, self._tasks)

    async def run(self) -> wb.PrefillResponse:
        response = self._response
        continuation = response.continuation
        async with contextlib.AsyncExitStack() as media, self._tasks:
            prompt, choices = await self._prepare(media)
            await self._aids.end()
            # Choices cannot share a hand-off: the first read frees its blocks. They share the prefix cache.
            count = self._handoff_count(prompt, choices)
            rest = without_prompt_logprobs(prompt)
            await together([self._prefill(rest if i else prompt, choice) for i, choice in enumerate(choices[:count])])
        continuation.choices.extend(choices[count:])
        self._describe(prompt)
        response.media_processed, response.media_encoded = self._tally.count, self._aids.encoded
        response.times.CopyFrom(self._tally.times)
        response.media.extend(self._tally.files)
        if prompt.plan.media_digests and continuation.choices:
            if all(choice.handoff for choice in continuation.choices):
                continuation.media_identity = self._identity
            response.media_needed = not continuation.media_identity
        if self._sent_ahead:
            continuation.plan = b""
            del continuation.prompt_token_ids[:], response.prompt.token_ids[:]
        return response

    async def _prepare(self, media: contextlib.AsyncExitStack) -> tuple[Prompt, list[wb.OpenChoice]]:
        request = self._request
        if not request.HasField("resume"):
            prompt = await self._prompts.render(request, media, self._tally, aids=self._aids)
            return prompt, [wb.OpenChoice(index=index) for index in range(prompt.plan.n)]
        prompt = self._prompts.resume(request.resume)
        if prompt.plan.media_digests:
            prompt = await self._prompts.render(request, media, self._tally, prompt, self._aids)
        return prompt, [wb.OpenChoice(index=each.index, token_ids=each.token_ids) for each in request.resume.choices]

    def _handoff_count(self, prompt: Prompt, choices: list[wb.OpenChoice]) -> int:
        """How many choices get a hand-off. All are held at once, so more than fit would wait for each other.

        Decode computes the prompt for the rest.
        """
        facts, footprint = self._engine.facts, self._engine.facts.footprint
        whole_blocks = (len(prompt.token_ids) - 1) // facts.block_size * facts.block_size
        shared = footprint.held(whole_blocks) if facts.shares_prefixes else 0
        longest = len(prompt.token_ids) + max(len(choice.token_ids) for choice in choices)
        # The last choice is computed while the others are held.
        others = (facts.rank_blocks - footprint.peak(longest)) // max(1, footprint.held(longest) - shared)
        return max(1, min(len(choices), 1 + others))

    async def _prefill(self, prompt: Prompt, choice: wb.OpenChoice) -> None:
        job = make_job(prompt, choice, self._arrival_micros, self._request.hint)
        result, (pipeline, digest) = await meanwhile(self._compute(job, choice), self._prepare_reply(job, choice))
        transfer, response = result.transfer, self._response
        if choice.index == 0 and not self._request.HasField("resume"):
            token_ids = response.continuation.prompt_token_ids
            response.prompt.CopyFrom(await wire.prompt_info(prompt, result.output, pipeline, token_ids))
        if transfer and result.token_usable:
            delta = pipeline.feed(result.output)
            wire.fill_delta(response.deltas.add(), choice.index, delta, prompt, pipeline)
            choice.token_ids.extend(delta.token_ids)
            if delta.finish:
                self._held.remove(transfer)
                self._engine.free(transfer)
                return
        if transfer:
            choice.handoff = self._handoff(job, transfer, digest)
            response.kv_bytes += result.kv_bytes
        response.continuation.choices.append(choice)

    async def _compute(self, job: Job, choice: wb.OpenChoice) -> Prefilled:
        new_media, begun = (0, False) if choice.index else (self._tally.count, self._aids.tokens > 0)
        async with self._worker.computing(self._entry, job.length, new_media, begun) as finish:
            result = await self._engine.prefill(job)
            if result.transfer:
                self._held.append(result.transfer)
            # What this request itself has computed is no hit.
            if begun and (before := await self._aids.cached_tokens()) is not None:
                result.output.created_cache_tokens += max(0, result.output.cached_tokens - before)
                result.output.cached_tokens = min(before, result.output.cached_tokens)
            finish(result.output)
        return result

    async def _prepare_reply(self, job: Job, choice: wb.OpenChoice) -> tuple[Pipeline, str]:
        """Does what needs nothing from the engine. Returns the choice's pipeline, and the digest of its KV."""
        if not (continuation := self._response.continuation).plan:
            self._describe(job.prompt)
            if self._send_ahead and job.length >= _AHEAD_TOKENS and not self._request.HasField("resume"):
                self._sent_ahead = True
                self._send_ahead(
                    wb.Continuation(plan=continuation.plan, prompt_token_ids=continuation.prompt_token_ids)
                )
            if job.prompt.plan.media_digests:
                self._identity = self._prompts.build_identity(job.prompt)
        pipeline = await self._prompts.pipeline(job.prompt, choice)
        return pipeline, job.prompt.plan.kv_digest(job.prompt.token_ids, job.continued)

    def _describe(self, prompt: Prompt) -> None:
        if not (continuation := self._response.continuation).plan:
            continuation.plan = self._prompts.pack_plan(prompt)
            continuation.prompt_token_ids.extend(prompt.token_ids)

    def _handoff(self, job: Job, transfer: Transfer, digest: str) -> bytes:
        self._metrics.handoffs.labels("created").inc()
        handoff = Handoff(
            id=secrets.token_hex(12),
            decode_worker_id=self._request.decode_worker_id,
            pairing=self._prompts.pairing,
            tokens=job.length,
            kv_digest=digest,
            transfer=transfer,
        )
        return pack(handoff)
