"""A simulated worker. Its servicers, its account and its room are real, and only the calls' work is modelled."""

import asyncio
import heapq
from collections.abc import Sequence
from typing import cast

from msgspec.structs import asdict

from pdserve.contract.speeds import Speeds
from pdserve.runtime import clock
from pdserve.tools.plan.caches import Cache
from pdserve.tools.plan.channel import LocalChannel
from pdserve.tools.plan.engine import Machine, ModelEngine, Served
from pdserve.worker.capacity.account import AccountEntry
from pdserve.worker.capacity.meter import Meter
from pdserve.worker.config import WorkerConfig
from pdserve.worker.media.directory import Directory
from pdserve.worker.media.files import Files
from pdserve.worker.services.common import StatusServicer
from pdserve.worker.services.decode import DecodeServicer
from pdserve.worker.services.outlet import CallOutlet
from pdserve.worker.services.prefill import PrefillServicer
from pdserve.worker.state import Worker
from pdserve_engine.config import EngineConfig, Role
from pdserve_engine.protocol import Generator
from pdserve_engine.types import Output, Transfer
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb

# The router reads no plan or hand-off, so any bytes will do.
_OPAQUE = b"modelled"


class _StatedMeter(Meter):
    def __init__(self, speeds: Speeds) -> None:
        super().__init__(1, 0)
        # In a report, a zero means that the figure has not been measured.
        self._stated = wb.Speeds(**{name: max(seconds, 1e-12) for name, seconds in asdict(speeds).items()})

    def speeds(self, now: float) -> wb.Speeds:
        return self._stated


def _prompt(answer: Served, cached: int) -> pb.PromptInfo:
    return pb.PromptInfo(token_ids=bytes(answer.request.prompt_tokens), cached_tokens=cached)


def _delta(answer: Served, since: int) -> pb.ChoiceDelta:
    finish = None if answer.left else pb.FINISH_REASON_LENGTH
    return pb.ChoiceDelta(token_ids=bytes(answer.tokens - since), finish_reason=finish)


class Shared:
    """What the workers of a fleet have in common: their encoders, and some tiers."""

    def __init__(self, machine: Machine, encoders: int) -> None:
        self.caches = {tier: Cache(tier.tokens) for tier in machine.tiers if tier.shared}
        self.encoders = [0.0] * encoders
        """When each encoder will be free, as a heap."""
        self._speeds = machine.speeds

    async def encode(self, items: int) -> None:
        """Each item goes to the encoder that is free first, which processes it while it encodes earlier ones."""
        ends = now = clock.now()
        for number in range(items):
            ready = now + self._speeds.render_seconds * (1 + number // len(self.encoders))
            heapq.heapreplace(self.encoders, done := max(ready, self.encoders[0]) + self._speeds.media_seconds)
            ends = max(ends, done)
        await asyncio.sleep(ends - now)


class SimulatedWorker:
    """Serves calls over a `ModelEngine`. A call's `request_id` is its place in `answers`."""

    def __init__(self, role: Role, machine: Machine, answers: Sequence[Served], shared: Shared) -> None:
        config = WorkerConfig(engine=EngineConfig(role=role, model="", kv_port=0), port=0)
        self._speeds = machine.speeds
        self._answers = answers
        self._engine = ModelEngine(machine, shared.caches)
        self._shared = shared
        # A worker's state reads only the engine's facts, load and health. The calls below do the rest.
        self.worker = worker = Worker(config, cast(Generator, self._engine))
        worker.meter = _StatedMeter(machine.speeds)

    def channel(self) -> LocalChannel:
        status = StatusServicer(self.worker, Directory(Files(0)))
        prefill = PrefillServicer(self.worker, self._prefill, lambda _: asyncio.sleep(0, 0), 0)
        decode = DecodeServicer(self.worker, self._decode)
        return LocalChannel(status.GetInfo, status.WatchStatus, prefill.PrefillInTurn, decode.DecodeMany)

    async def _compute(self, answer: Served, entry: AccountEntry, encodes: bool = False) -> int:
        if (media := 0 if answer.tokens else answer.request.media) and encodes and self._shared.encoders:
            await self._shared.encode(media)
            media = 0
        elif media:
            await asyncio.sleep(media * self._speeds.render_seconds)
        async with self.worker.computing(entry, answer.length, media) as finish:
            cached = await self._engine.compute(answer, entry.hint.chunk_tokens, media)
            finish(Output((), cached_tokens=cached))
        return cached

    async def _prefill(
        self, request: wb.PrefillRequest, held: list[Transfer], entry: AccountEntry, _: object
    ) -> wb.PrefillResponse:
        answer = self._answers[int(request.request.request_id)]
        # The router may have dropped a first token that it held back.
        answer.tokens = sent = sum(len(choice.token_ids) for choice in request.resume.choices)
        cached = await self._compute(answer, entry, encodes=True)
        continuation = wb.Continuation(plan=_OPAQUE, choices=[wb.OpenChoice(handoff=_OPAQUE)] if answer.left else [])
        prompt = None if request.HasField("resume") else _prompt(answer, cached)
        return wb.PrefillResponse(prompt=prompt, deltas=[_delta(answer, sent)], continuation=continuation)

    async def _decode(self, request: wb.DecodeRequest, outlet: CallOutlet, _: object) -> None:
        answer, choices = self._answers[number := int(request.request_id)], request.continuation.choices
        loads = any(choice.handoff for choice in choices)
        answer.tokens = sent = answer.tokens if loads else sum(len(choice.token_ids) for choice in choices)

        def send() -> None:
            nonlocal sent
            if answer.tokens > sent:
                outlet.new_event().delta.CopyFrom(_delta(answer, sent))
                sent = answer.tokens

        with self.worker.decode_call(request) as entry:
            async with self.worker.room.seated(request.reservation_id, [(answer.length, loads)], number, 0) as (seat,):
                with seat:
                    most_tokens = answer.left
                    if loads:
                        outlet.new_event().accepted.SetInParent()
                        await asyncio.sleep(self._speeds.handoff_seconds - self._speeds.step_seconds)
                        self._engine.remember(answer.request)
                        entry.has_kv(request.hint.work.tokens)
                    else:
                        prompt = _prompt(answer, await self._compute(answer, entry))
                        outlet.new_event().accepted.CopyFrom(wb.Accepted(prompt=prompt, plan=_OPAQUE))
                    seat.start(most_tokens)
                    try:
                        # The router needs the first token and the last. Those between are only counted.
                        if loads:
                            await self._engine.generate(answer, seat, 1)
                        send()
                        if answer.left:
                            await self._engine.generate(answer, seat, answer.left)
                    finally:
                        send()
