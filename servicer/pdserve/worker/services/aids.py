"""What shortens one prefill call's wait for its media: encoders, and an engine that starts on what is ready."""

import asyncio
import contextlib
import logging
from typing import Any

import msgspec

from pdserve.telemetry import tracing
from pdserve.worker.media.encoders import Encoders
from pdserve.worker.prompts.prompts import make_job
from pdserve.worker.prompts.reading import MEDIA_OPTIONS
from pdserve.worker.state import Worker
from pdserve_engine import progress
from pdserve_engine.errors import ServeError
from pdserve_engine.process.tasks import Background
from pdserve_engine.protocol import Aids
from pdserve_engine.types import Encoded, LoadedMedia, Plan, Prompt, Reading
from pdserve_proto.v1 import worker_pb2 as wb

logger = logging.getLogger(__name__)


class PrefillAids:
    """Makes one call's `Aids`, and serves as their `Early`. Its early jobs run in `tasks`."""

    def __init__(
        self, worker: Worker, encoders: Encoders, call: wb.PrefillRequest, choices: int, arrival: int, tasks: Background
    ) -> None:
        self.tokens = 0
        self.encoded = 0
        """How many items have come from encoders."""
        self._worker = worker
        self._encoders = encoders
        self._call = call
        self._choices = choices
        self._arrival_micros = arrival
        self._tasks = tasks
        self._jobs: list[asyncio.Task[int | None]] = []
        self._ahead = 0
        """How many of the jobs have to end before the next one is added."""
        self._ended = self._may_start = False
        self._in_order = asyncio.Semaphore(len(call.encoders) + 1)
        """Items that are all sent at once are all ready at once. In order, the engine can start on the first ones."""

    def __call__(self, reading: Reading, plan: Plan) -> Aids:
        """Chooses the aids for a request. `plan` has the salt and the adapter that name its KV."""
        fields, call, worker = reading.request.fields, self._call, self._worker
        self._plan, self._options = plan, {name: fields[name] for name in MEDIA_OPTIONS if name in fields}
        # A prompt that is scored is never read from the cache, so an early start would be wasted.
        scored = fields.get("prompt_logprobs") is not None or fields.get("echo")
        self._may_start = early = worker.engine.facts.shares_prefixes and not (scored or call.hint.tier)
        return Aids(self._encode if call.encoders and worker.info.takes_embeddings else None, self if early else None)

    async def _encode(self, item: LoadedMedia, pixels: int) -> Encoded | None:
        call = self._call
        if pixels < call.encode_from_pixels:
            self._encoders.count("small")
            return None
        request = wb.EncodeRequest(
            media=wb.NamedMedia(digest=item.digest, modality=item.modality, frame_list=item.frame_list, data=item.data),
            options_json=msgspec.json.encode(self._options),
            caller=call.caller,
            pairing=self._worker.info.pairing,
            request_id=call.request.request_id,
        )
        async with self._in_order if self._may_start and self.is_wanted() else contextlib.nullcontext():
            encoded = await self._encoders.encode(call.encoders, request)
        self.encoded += bool(encoded)
        return encoded

    def is_wanted(self) -> bool:
        """Whether an early job would find the engine idle. Beside other requests, it would only cost them time."""
        return not self._ended and self._worker.requests <= self._choices

    async def compute(self, token_ids: list[int], media: Any) -> None:
        await self._until_turn()
        if self._ended or (new := len(token_ids) - self.tokens) <= 0:
            return
        self.tokens = len(token_ids)
        self._jobs.append(self._tasks.spawn(self._compute(Prompt(self._plan, token_ids, media))))
        # Blocks enter the prefix cache as they are scheduled. So a job that takes one step can be followed at once,
        # and the next one's tensors travel while it runs. A longer one's work might be done twice.
        step = self._worker.engine.facts.step_tokens
        self._ahead = len(self._jobs) - (not step or new <= step)
        await self._until_turn()

    async def _until_turn(self) -> None:
        while running := [job for job in self._jobs[: self._ahead] if not job.done()]:
            await asyncio.wait(running)

    async def _compute(self, prompt: Prompt) -> int | None:
        """Returns how many of its tokens were cached, or None if it has computed no more than a block."""
        worker, length = self._worker, len(prompt.token_ids)
        try:
            with tracing.span("early"), progress.following(worker.engine_work):
                job = make_job(prompt, wb.OpenChoice(), self._arrival_micros)
                with contextlib.closing(await worker.engine.submit(job, None)) as stream:
                    cached = (await stream.next()).cached_tokens
        except ServeError as error:  # If it matters, the prompt itself fails in the same way.
            logger.debug("a prompt's beginning could not be computed early", exc_info=error)
            return None
        worker.metrics.early.inc(length - cached)
        return cached if length - cached > worker.engine.facts.block_size else None

    async def end(self) -> None:
        """Waits until the whole prompt would find the jobs' work in the prefix cache."""
        self._ended = True
        await self._until_turn()

    async def cached_tokens(self) -> int | None:
        """What the engine had of the prompt before it started early. None if it has computed none of it."""
        if self._jobs:
            await asyncio.wait(self._jobs)
        found = [job.result() for job in self._jobs if not job.exception()]
        return min((cached for cached in found if cached is not None), default=None)
