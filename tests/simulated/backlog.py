"""Serves an endless backlog on vLLM's real scheduler, with pdserve and without, and measures how full it runs.

The router's admission, the worker's room and the messages between them are real. Prefill, the link and the time that
a step takes are made up.
"""

import asyncio
import contextlib
import copy
import dataclasses
import itertools
import random
import statistics
import time
from types import SimpleNamespace

from pdserve.contract.load import Load
from pdserve.router.config import RouterConfig
from pdserve.router.fleet.pool import Pool
from pdserve.router.scheduling.admission import Admission
from pdserve.router.scheduling.filters import Criteria
from pdserve.router.scheduling.request import Caller, SchedulingRequest
from pdserve.router.scheduling.token_estimate import PromptSummary
from pdserve.tools.plan.channel import LocalChannel
from pdserve.worker.config import WorkerConfig
from pdserve.worker.media.directory import Directory
from pdserve.worker.media.files import Files
from pdserve.worker.services.common import StatusServicer
from pdserve.worker.services.decode import DecodeServicer
from pdserve.worker.state import Worker
from pdserve_engine.errors import ServeError
from pdserve_engine.process.tasks import Background
from pdserve_engine.types import Facts
from pdserve_engine.vllm.compat.core import guard
from pdserve_engine.vllm.kv_cache import rank_sequences
from pdserve_engine.vllm.monitor import Monitor
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb
from tests.simulated.engine import TOKEN, Engine
from tests.simulated.prefill import handoff

STEP_SECONDS, HOP_SECONDS = 0.05, 0.001
PREFILL_SECONDS, PREFILL_TOKENS_PER_SECOND, PREFILLS_PER_RANK = 0.03, 20_000, 2
# A token takes this much in all layers together, as it does in a model of 8B parameters.
TOKEN_BYTES, LINK_BYTES_PER_SECOND = 128 << 10, 10e9


@dataclasses.dataclass(frozen=True)
class Traffic:
    """Lengths are log-normal around these medians. Half of the answers stop before their `max_tokens`."""

    prompt: int = 1500
    answer: int = 150
    seconds: float = 32
    seed: int = 0

    def requests(self, context):
        rng = random.Random(self.seed)
        for number in itertools.count():
            answer = min(context // 4, 2 + int(self.answer * rng.lognormvariate(0, 0.9)))
            prompt = min(context - answer - 2, 1 + int(self.prompt * rng.lognormvariate(0, 1)))
            yield SimpleNamespace(
                number=number,
                token_ids=[number] * prompt,
                text_bytes=int(prompt * rng.uniform(3, 5)),
                answer=answer,
                max_tokens=rng.choice([answer, context - prompt]),
                affinity=rng.getrandbits(32),
            )

    @property
    def steps(self):
        return int(self.seconds / STEP_SECONDS)


@dataclasses.dataclass
class Fill:
    """Means over the ranks and the steps. The first quarter of a run fills the cache, and does not count."""

    sequences: float
    blocks: float

    @classmethod
    def of(cls, samples):
        return cls(*map(statistics.fmean, zip(*samples[len(samples) // 4 :], strict=True)))


def _sample(engine):
    return len(engine.scheduler.running), engine.usage


def _own(settings):
    """An engine writes to its configuration."""
    return dataclasses.replace(settings, resolved=copy.deepcopy(settings.resolved))


def plain(settings, layers, traffic):
    """One rank stands for all, since with a backlog at each of them they do not depend on each other."""
    config = (settings := _own(settings)).resolved
    config.kv_transfer_config = config.scheduler_config.scheduler_cls = None
    config.scheduler_config.policy = "fcfs"
    engine, samples = Engine(settings, layers), []
    requests = traffic.requests(config.model_config.max_model_len)
    for _ in range(traffic.steps):
        while len(engine.scheduler.waiting) < 16:
            request = next(requests)
            engine.add(str(request.number), request.token_ids, request.answer, None)
        engine.step()
        samples.append(_sample(engine))
    return Fill.of(samples)


class _Rank(Engine):
    """Its link moves the blocks that vLLM asks for, one load after another."""

    def __init__(self, settings, layers):
        super().__init__(_own(settings), layers)
        self.block_bytes = TOKEN_BYTES * self.config.cache_config.block_size // len(layers)
        self.followers = {}
        """For each request, what to call after a step."""
        self._arrivals, self._free_at = {}, 0

    def has_arrived(self, name):
        if name not in self._arrivals:
            seconds = sum(map(len, self.loads[name])) * self.block_bytes / LINK_BYTES_PER_SECOND
            self._arrivals[name] = self._free_at = max(self._free_at, time.monotonic()) + seconds
        return self._arrivals[name] <= time.monotonic()


class Fleet:
    """A router, prefill with time to spare, and one decode worker."""

    def __init__(self, settings, layers, ranks, traffic):
        self.expired, self.waits = [], []
        self._traffic = traffic
        self._life = settings.config.handoff_seconds
        self._ranks = [_Rank(settings, layers) for _ in range(ranks)]
        self._monitor = monitor = Monitor(stall_seconds=60)
        self._recorders = [monitor.recorder(None, number) for number in range(ranks)]
        first = self._ranks[0]
        facts = Facts(
            model_names=["m"],
            max_model_len=first.config.model_config.max_model_len,
            vocab_size=1,
            block_size=first.config.cache_config.block_size,
            blocks=first.blocks * ranks,
            pairing={},
            footprint=first.kv_cache.footprint(first.block_bytes),
            sequences=rank_sequences(first.config) * ranks,
            watermark=first.config.scheduler_config.watermark,
            ranks=ranks,
        )
        engine = SimpleNamespace(facts=facts, load=lambda: monitor.load(first.blocks), health=monitor.health)
        self._config = WorkerConfig(engine=settings.config, port=0)
        self._worker = Worker(self._config, engine)
        self._requests = traffic.requests(facts.max_model_len)
        self._prefills = asyncio.Semaphore(PREFILLS_PER_RANK * ranks)
        self._unloaded = set()

    async def run(self):
        async with Background() as tasks:
            pool = self._connect()
            tasks.spawn(self._worker.room.run())
            callers = [tasks.spawn(self._caller()) for _ in range(100 * len(self._ranks))]
            samples = []
            for _ in range(self._traffic.steps):
                await self._step()
                samples += map(_sample, self._ranks)
            last = set(self._unloaded)
            while last & self._unloaded:
                await self._step()
            for caller in filter(asyncio.Task.done, callers):
                caller.result()
        await pool.close()
        return Fill.of(samples)

    def _connect(self):
        config = RouterConfig(prefill=["127.0.0.1:1"], decode=["127.0.0.1:2"], warm_up=False)
        engine_config = dataclasses.replace(self._config.engine, role="prefill")
        prefill = Worker(dataclasses.replace(self._config, engine=engine_config), self._worker.engine)

        def open_channel(address, *_):
            worker = prefill if address in config.prefill else self._worker
            status = StatusServicer(worker, Directory(Files(0)))
            return LocalChannel(status.GetInfo, status.WatchStatus, DecodeServicer(worker, None).DecodeMany)

        pool = Pool(config, open_channel)
        self._admission = Admission(pool)
        pool.start()
        return pool

    async def _step(self):
        await asyncio.sleep(STEP_SECONDS)
        for rank, recorder in zip(self._ranks, self._recorders, strict=True):
            rank.step()
            recorder.record(rank.stats)
            for follow in rank.followers.values():
                follow()

    async def _caller(self):
        for request in self._requests:
            size, tokens = PromptSummary(0, request.text_bytes), len(request.token_ids)
            async with self._admission.admit(
                SchedulingRequest(Criteria(), pb.GenerateRequest(), Caller(), 1, size)
            ) as assignment:
                async with self._prefills:
                    await asyncio.sleep(PREFILL_SECONDS + tokens / PREFILL_TOKENS_PER_SECOND)
                assignment.computed(tokens, 0)
                assignment.handed_over()
                assignment.decode.fleet.estimators[assignment.decode.group].learn(size, tokens)
                self._unloaded.add(request.number)
                try:
                    await self._decode(request, assignment.reservation.id)
                except ServeError as error:
                    self.expired.append(str(error))
                self._unloaded.discard(request.number)

    async def _decode(self, request, reservation_id):
        name, tokens, held_since = str(request.number), len(request.token_ids), time.monotonic()
        await asyncio.sleep(HOP_SECONDS)
        async with contextlib.AsyncExitStack() as holding:
            holding.enter_context(self._worker.call(wb.Hint(), Load(1), under_way=True))
            seated = self._worker.room.seated(reservation_id, [(tokens + 1, True)], request.number, request.affinity)
            (seat,) = await holding.enter_async_context(seated)
            holding.enter_context(seat)
            rank, ended = self._ranks[seat.rank], asyncio.Event()
            transfer = handoff(tokens, time.monotonic() - held_since, **{guard.GOOD_FOR: self._life})
            rank.add(name, [*request.token_ids, TOKEN], request.answer - 1, transfer, priority=request.number)
            seen = rank.outputs[name]

            def follow():
                if seen.tokens and not seat.generated:
                    self._unloaded.remove(request.number)
                    self.waits.append(time.monotonic() - held_since)
                    seat.start(request.max_tokens - 1)
                seat.generated = seen.tokens
                if seen.finish:
                    ended.set()

            rank.followers[name] = follow
            await ended.wait()
            del rank.followers[name]
            if seen.finish != "length":
                self.expired.append(seen.reason)
