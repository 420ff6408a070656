"""An engine with no model, for tests and for timing the data path.

After a prompt that ends in "say: TEXT" the answer is TEXT. Otherwise it is letters that depend
on every earlier token, on the media and, with a seed, on how many were drawn, so that a wrong resume shows.
"""

import argparse
import asyncio
import math
import secrets
import time
import zlib
from array import array
from collections.abc import Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pdserve_engine.config import EngineConfig
from pdserve_engine.errors import Kind, ServeError, SetupError, invalid
from pdserve_engine.footprint import Footprint, KvGroup
from pdserve_engine.handoff import refused
from pdserve_engine.memory import MediaMemory
from pdserve_engine.process.tasks import Background
from pdserve_engine.protocol import Health, Stream
from pdserve_engine.scripted.batch import Batch, Core, Link
from pdserve_engine.scripted.cache import BLOCK_SIZE, HELD, LATE, ScriptedCache, ask
from pdserve_engine.scripted.readers import CONTEXT, READERS
from pdserve_engine.scripted.renderer import EOS, MEDIA_TOKEN, Identity, ScriptedRenderer
from pdserve_engine.types import (
    Adapter,
    AdapterFiles,
    Candidate,
    Encoded,
    EngineLoad,
    Facts,
    Job,
    KvShape,
    LoadedMedia,
    Output,
    Prefilled,
    Row,
    Transfer,
)

_BLOCKS = 1 << 20
_SEQUENCES = 1 << 20
_KV_HEADS = 4
_BYTES_PER_TOKEN = 1024
_MEMORY_GB = 0.25

Hook = Callable[[str, Job | None], Awaitable[None]]


def _row(token_id: int, alternatives: int) -> Row:
    others = [Candidate((token_id + rank) % 128, -float(rank), rank) for rank in range(2, alternatives + 1)]
    return [Candidate(token_id, -0.5, 1), *others]


def _script(job: Job) -> Iterator[Output]:
    plan = job.prompt.plan
    said = plan.sampling["say"]
    script = said and [*said.encode(), *([] if plan.sampling["ignore_eos"] else [EOS])]
    weights = plan.adapter.weights.encode() if plan.adapter else b""
    state = zlib.crc32(weights + bytes(job.prompt.media or b"") + array("H", job.token_ids).tobytes())
    scored = job.prompt.token_ids[1:] if plan.prompt_logprobs is not None else ()
    prompt_rows = [_row(token_id, plan.prompt_logprobs or 0) for token_id in scored]
    for drawn in range(job.max_tokens):
        position = len(job.continued) + drawn
        noise = 0 if job.seed is None else zlib.crc32(f"{job.seed} {position}".encode())
        token_id = script[position] if script and position < len(script) else ord("a") + (state + noise) % 26
        state = zlib.crc32(array("H", [token_id]).tobytes(), state)
        stop_token = token_id if token_id in plan.sampling["stop_token_ids"] else None
        rows = () if plan.logprobs is None else [_row(token_id, plan.logprobs)]
        stopped = token_id == EOS or stop_token is not None
        yield Output([token_id], rows, stopped, stop_token, prompt_rows=() if drawn else prompt_rows)


class _Stream:
    def __init__(self, engine: "ScriptedEngine", job: Job, transfer: Transfer | None) -> None:
        self._engine = engine
        self._job = job
        self._transfer = transfer
        self._outputs = _script(job)
        self._length = job.length
        self._started = False
        self._expires = time.monotonic() + transfer.seconds if transfer else math.inf

    async def next(self) -> Output:
        engine, cached = self._engine, 0
        if not self._started:
            self._started = True
            cached = await self._start()
        await engine.next_step()
        output = await self._step_with_pause()
        output.cached_tokens = cached
        return output

    async def _step_with_pause(self) -> Output:
        self._grow()
        await self._engine.pause("step", self._job)
        return self._generate()

    def _grow(self) -> None:
        self._length += 1
        if self._length % BLOCK_SIZE == 1 or self not in self._engine.batch.running:
            self._engine.batch.grow(self)

    def _generate(self) -> Output:
        self._engine.tokens_generated += 1
        return next(self._outputs)

    async def _start(self) -> int:
        """Returns the cached tokens. As in vLLM, a load starts once there is room, and the hand-off ages meanwhile."""
        engine, job = self._engine, self._job
        if not await engine.batch.join(self, job.priority, -(-job.length // BLOCK_SIZE), self._expires):
            raise ServeError(Kind.PREEMPTED, "the KV cache had no room for the request")
        if self._transfer:
            try:
                async with asyncio.timeout(self._expires - time.monotonic()):
                    await engine.pause("load", job)
                    await engine.link.move(job.length * engine.bytes_per_token)
            except TimeoutError:
                problem = "the KV transfer was not done before the hand-off expired"
                raise ServeError(Kind.KV_LOAD_FAILED, problem) from None
            transfer, self._transfer = self._transfer, None
            reading = engine.background.spawn(ask("read", transfer))
            await asyncio.wait([reading], timeout=transfer.seconds)
            if reading.done() and reading.result() == LATE:
                raise refused("it has expired")
            if not (reading.done() and reading.result() == HELD):
                raise ServeError(Kind.KV_LOAD_FAILED, "the KV is gone")
            return engine.cache.remember(job)
        if isinstance(job.prompt.media, Identity) and not engine.cache.has_media(job):
            raise ServeError(Kind.MEDIA_NEEDED, "the media's KV is not cached")
        return await engine.compute(job)

    async def pump(self, take: Callable[[Output], bool]) -> None:
        def step() -> bool:
            self._grow()
            return take(self._generate())

        while not (await self._engine.next_step(step) or take(await self._step_with_pause())):
            pass

    def close(self) -> None:
        self._engine.batch.leave(self)
        if self._transfer:
            self._engine.release(self._transfer)


class ScriptedEngine:
    def __init__(self, config: EngineConfig) -> None:
        parser = argparse.ArgumentParser(allow_abbrev=False)
        parser.add_argument("--step-ms", type=float, default=0)
        parser.add_argument("--prompt-token-ms", type=float, default=0)
        parser.add_argument("--max-num-seqs", type=int, default=_SEQUENCES)
        parser.add_argument("--num-gpu-blocks-override", type=int, default=_BLOCKS)
        parser.add_argument("--kv-bytes-per-token", type=int, default=_BYTES_PER_TOKEN)
        parser.add_argument("--link-bytes-per-second", type=float, default=math.inf)
        parser.add_argument("--lora-modules", nargs="+", default=[], metavar="NAME=WEIGHTS")
        parser.add_argument("--mm-processor-cache-gb", type=float, default=_MEMORY_GB)
        parser.add_argument("--revision", default="main")
        parser.add_argument("--tensor-parallel-size", type=int, default=1)
        args, unknown = parser.parse_known_args(config.flags)
        if unknown:
            flags = ", ".join(f"--{name.replace('_', '-')}" for name in vars(args))
            raise SetupError(f"{unknown[0]} is not a flag of the scripted engine: use {flags}")
        if config.kv_cache_dir:
            raise SetupError("the scripted engine has no KV to store: drop --kv-cache-dir")
        self._config = config
        self._step_seconds = args.step_ms / 1000
        self._token_seconds = args.prompt_token_ms / 1000
        self._core = Core()
        self._waiters: list[tuple[asyncio.Future[bool], Callable[[], bool] | None]] = []
        pairing = {"model": config.model, "weights": args.revision}
        shape = KvShape(args.tensor_parallel_size, kv_heads=_KV_HEADS)
        self.facts = Facts(
            model_names=[config.model],
            max_model_len=CONTEXT,
            vocab_size=MEDIA_TOKEN + 1,
            block_size=BLOCK_SIZE,
            blocks=args.num_gpu_blocks_override,
            pairing=pairing,
            footprint=Footprint([KvGroup(BLOCK_SIZE)], args.kv_bytes_per_token * BLOCK_SIZE),
            kv_shape=shape,
            takes_embeddings=True,
            sequences=args.max_num_seqs,
            dialects=sorted(READERS),
            adapters=dict(module.split("=", 1) for module in args.lora_modules),
        )
        self.bytes_per_token: int = args.kv_bytes_per_token
        self.batch = Batch(self.facts.sequences, self.facts.blocks)
        self.link = Link(args.link_bytes_per_second)
        self.renderer = ScriptedRenderer(MediaMemory(int(args.mm_processor_cache_gb * (1 << 30))), self.pause)
        self.cache = ScriptedCache(config, self.facts.blocks)
        self.background = Background()
        self.tokens_generated = 0
        self.state: Health = "ok"
        self.hook: Hook | None = None
        """A test's hook. It may wait or raise at "render", "media", "prefill", "submit", "load", "step" and so on."""

    @classmethod
    async def start(cls, config: EngineConfig) -> "ScriptedEngine":
        engine = cls(config)
        if config.role != "encode":
            await engine.cache.listen()
        return engine

    async def pause(self, point: str, job: Job | None = None) -> None:
        if self.hook:
            await self.hook(point, job)
        if self.state == "dead":
            raise ServeError(Kind.WORKER_LOST, "the engine has died")

    def next_step(self, step: Callable[[], bool] | None = None) -> asyncio.Future[bool]:
        """Returns a future for the next step. All jobs step together, as they do in a batch.

        Steps that need no pause call `step` instead, and wake no task. The future says whether that has returned true.
        """
        waiter: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._join_step(waiter, step)
        return waiter

    def _join_step(self, waiter: asyncio.Future[bool], step: Callable[[], bool] | None) -> None:
        if not self._waiters:
            asyncio.get_running_loop().call_later(self._step_seconds, self._step)
        self._waiters.append((waiter, step))

    async def compute(self, job: Job) -> int:
        """Returns the prompt's cached tokens. Computing the rest waits its turn, and holds up every step."""
        cached = self.cache.remember(job)
        if self._token_seconds:
            await self._core.compute(job.priority, (job.length - cached) * self._token_seconds)
        return cached

    def _step(self) -> None:
        if self._token_seconds and (seconds := self._core.busy_until - time.monotonic()) > 0:
            asyncio.get_running_loop().call_later(seconds, self._step)
            return
        waiters, self._waiters = self._waiters, []
        pauses = self.hook or self.state == "dead"
        for waiter, step in waiters:
            if waiter.done():
                continue
            try:
                if pauses or not step:
                    waiter.set_result(False)
                elif step():
                    waiter.set_result(True)
                else:
                    self._join_step(waiter, step)
            except Exception as error:  # noqa: BLE001  Raised again in the job that it belongs to.
                waiter.set_exception(error)

    async def prefill(self, job: Job) -> Prefilled:
        await self.pause("prefill", job)
        cached = await self.compute(job)
        if not self._token_seconds:
            await self.next_step()
        output = next(_script(job))
        output.cached_tokens = cached
        key = secrets.token_hex(8)
        self.cache.hold(key, len(job.token_ids))
        params = {"host": self._config.kv_host, "port": self._config.kv_port, "key": key}
        transfer = Transfer(params, time.perf_counter(), self._config.handoff_seconds)
        return Prefilled(output, transfer, not job.prompt.plan.stateful, job.length * self.bytes_per_token)

    async def precompute(self, job: Job, most_new: int) -> bool:
        await self.pause("precompute", job)
        if known := self.cache.has(job, job.length - most_new):
            await self.compute(replace(job, continued=[*job.continued, EOS]))  # A job's last token is never cached.
        return known

    def free(self, transfer: Transfer) -> None:
        self.cache.settle(transfer.params["key"], "free")

    def check(self, transfer: Transfer, tokens: int) -> None:
        if transfer.params.keys() != {"host", "port", "key"}:
            raise ValueError("its transfer parameters are malformed")

    async def submit(self, job: Job, transfer: Transfer | None) -> Stream:
        await self.pause("submit", job)
        return _Stream(self, job, transfer)

    def release(self, transfer: Transfer) -> None:
        self.background.spawn(ask("release", transfer))

    async def load_adapter(self, files: AdapterFiles) -> Adapter:
        """The path is a file whose text stands for the weights."""
        await self.pause("adapter")
        try:
            return Adapter(files.name, await asyncio.to_thread(Path(files.path).read_text))
        except (OSError, ValueError):
            raise invalid(f"there is no adapter at {files.path!r}", "lora_path") from None

    async def drop_adapter(self, adapter: Adapter) -> bool:
        return True

    async def reset_cache(self) -> bool:
        self.cache.forget()
        return True

    async def encode(self, item: LoadedMedia, options: Mapping[str, Any], on_processed: Callable[[], None]) -> Encoded:
        return await self.renderer.encode(item, on_processed)

    async def ping(self) -> None:
        await self.pause("ping")

    def load(self) -> EngineLoad:
        batch = self.batch
        blocks, work = self.cache.blocks_held + batch.blocks_used, min(time.monotonic(), self._core.busy_until)
        return EngineLoad(len(batch.running), len(batch.waiting), blocks, work=work + self.tokens_generated)

    def health(self) -> Health:
        return self.state

    def fail(self) -> None:
        self.state = "dead"

    async def close(self) -> None:
        await self.background.close(grace=1)
        self.cache.close()
