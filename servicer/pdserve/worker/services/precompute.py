"""Caches the KV of a finished answer while prefill is idle, so that the conversation's next turn finds it."""

import asyncio

from msgspec.structs import replace

from pdserve.worker.prompts.prompts import Prompts, make_job
from pdserve.worker.state import Worker
from pdserve_engine import limits
from pdserve_engine.types import Job
from pdserve_proto.v1 import worker_pb2 as wb

# A GPU cannot leave a step that it has begun. This many tokens take about as long as a step with none, and a request
# that arrives meanwhile spends that time on being read and rendered.
STEP_TOKENS = 128


class Precomputer:
    def __init__(self, worker: Worker, prompts: Prompts) -> None:
        self._worker = worker
        self._prompts = prompts
        self._turn = asyncio.Lock()

    def _is_idle(self) -> bool:
        return not self._worker.requests and not self._worker.unready()

    async def __call__(self, answered: wb.Continuation) -> int:
        """Caches the answer's KV for as long as the worker is idle, and returns how many tokens it has cached."""
        facts = self._worker.engine.facts
        if self._turn.locked() or not self._is_idle() or not facts.shares_prefixes:
            return 0
        prompt = self._prompts.resume(answered)
        if prompt.plan.media_digests:
            identity = answered.media_identity
            if not (identity and (restored := self._prompts.restore_identity(prompt, identity))):
                return 0
            prompt = restored
        # Nothing is sampled, so only what names the KV is kept of the plan.
        plan = replace(
            prompt.plan, sampling={}, seed=None, logprobs=None, parsing=None, priority=limits.ENGINE_PRIORITY
        )
        async with self._turn:
            done = await self._in_steps(make_job(replace(prompt, plan=plan), answered.choices[0], 0))
        self._worker.metrics.precomputed.inc(done)
        return done

    async def _in_steps(self, job: Job) -> int:
        """Computes the answer in short steps. Each ends at a block's edge, since only whole blocks are cached."""
        engine, start, done = self._worker.engine, len(job.prompt.token_ids), 0
        block = engine.facts.block_size
        last = min(job.length, engine.facts.max_model_len - 1) // block * block
        step = STEP_TOKENS // block * block
        for cached in range(start // block * block, last, step) if step else ():
            tokens = min(cached + step, last) - start
            part = replace(job, continued=job.continued[:tokens])
            if not (self._is_idle() and await engine.precompute(part, step)):
                break
            done = tokens
        return done
