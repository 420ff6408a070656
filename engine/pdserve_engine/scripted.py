"""An engine with no model, for tests and for timing the data path.

Tokens are bytes. After a prompt that ends in "say: TEXT" the answer is TEXT. Otherwise it is letters that depend
on every earlier token, on the media and, with a seed, on how many were drawn, so that a wrong resume shows.
"""

import argparse
import asyncio
import codecs
import secrets
import time
import zlib
from array import array
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

from pdserve_engine.config import EngineConfig
from pdserve_engine.errors import Kind, ServeError, SetupError, invalid
from pdserve_engine.protocol import Health, Stream
from pdserve_engine.scripted_cache import BLOCK_SIZE, ScriptedCache, ask
from pdserve_engine.tasks import Background
from pdserve_engine.text import Pipeline
from pdserve_engine.types import (
    Candidate,
    Facts,
    Job,
    Load,
    LoadedMedia,
    Output,
    Plan,
    Prefilled,
    Prompt,
    Request,
    Row,
    Transfer,
)

EOS, MEDIA_TOKEN = 256, 257
_CONTEXT = 65536
_BLOCKS = 1 << 20
_MOST_LOGPROBS = 20

Hook = Callable[[str, Job | None], Awaitable[None]]


class _Detokenizer:
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def step(self, token_id: int) -> str:
        return self._decoder.decode(bytes([token_id])) if token_id < EOS else ""

    def spell(self, token_ids: Sequence[int], context: Sequence[int]) -> list[str]:
        def after_context(token_id: int) -> str:
            fresh = _Detokenizer()
            return [fresh.step(each) for each in (*context, token_id)][-1]

        return [after_context(token_id) for token_id in token_ids]


def _row(token_id: int, alternatives: int) -> Row:
    others = [Candidate((token_id + rank) % 128, -float(rank), rank) for rank in range(2, alternatives + 1)]
    return [Candidate(token_id, -0.5, 1), *others]


def _script(job: Job) -> Iterator[Output]:
    plan = job.prompt.plan
    said = plan.engine["say"]
    script = said and [*said.encode(), *([] if plan.engine["ignore_eos"] else [EOS])]
    state = zlib.crc32(bytes(job.prompt.media or b"") + array("H", job.token_ids).tobytes())
    scored = job.prompt.token_ids[1:] if plan.prompt_logprobs is not None else ()
    prompt_rows = [_row(token_id, plan.prompt_logprobs or 0) for token_id in scored]
    for drawn in range(job.max_tokens):
        position = len(job.continued) + drawn
        noise = 0 if job.seed is None else zlib.crc32(f"{job.seed} {drawn}".encode())
        token_id = script[position] if script and position < len(script) else ord("a") + (state + noise) % 26
        state = zlib.crc32(array("H", [token_id]).tobytes(), state)
        stop_token = token_id if token_id in plan.engine["stop_token_ids"] else None
        rows = () if plan.logprobs is None else [_row(token_id, plan.logprobs)]
        stopped = token_id == EOS or stop_token is not None
        yield Output([token_id], rows, stopped, stop_token, prompt_rows=() if drawn else prompt_rows)


class _Stream:
    def __init__(self, engine: "ScriptedEngine", job: Job, transfer: Transfer | None) -> None:
        self._engine = engine
        self._job = job
        self._transfer = transfer
        self._outputs = _script(job)
        engine.streams.add(self)

    async def next(self) -> Output:
        engine = self._engine
        if self._transfer:
            await engine.pause("load", self._job)
            transfer, self._transfer = self._transfer, None
            if not await asyncio.shield(engine.background.spawn(ask("read", transfer))):
                raise ServeError(Kind.KV_LOAD_FAILED, "the KV is gone")
        await engine.next_step()
        if engine.hook or engine.state == "dead":
            await engine.pause("step", self._job)
        engine.tokens_generated += 1
        return next(self._outputs)

    async def pump(self, take: Callable[[Output], bool]) -> None:
        while not take(await self.next()):
            pass

    def close(self) -> None:
        self._engine.streams.discard(self)
        if self._transfer:
            self._engine.release(self._transfer)


class ScriptedEngine:
    def __init__(self, config: EngineConfig) -> None:
        parser = argparse.ArgumentParser(allow_abbrev=False)
        parser.add_argument("--step-ms", type=float, default=0)
        parser.add_argument("--revision", default="main")
        args, unknown = parser.parse_known_args(config.flags)
        if unknown:
            raise SetupError(f"{unknown[0]} is not a flag of the scripted engine: use --step-ms or --revision")
        self._config = config
        self._step_seconds = args.step_ms / 1000
        self._waiters: list[asyncio.Future[None]] = []
        pairing = {"model": config.model, "weights": args.revision}
        self.facts = Facts([config.model], _CONTEXT, MEDIA_TOKEN + 1, BLOCK_SIZE, _BLOCKS, pairing, _BLOCKS)
        self.cache = ScriptedCache(config)
        self.background = Background()
        self.streams: set[_Stream] = set()
        self.tokens_generated = 0
        self.state: Health = "ok"
        self.hook: Hook | None = None
        """Awaited at "render", "prefill", "submit", "load" and "step". It may wait or raise."""

    @classmethod
    async def start(cls, config: EngineConfig) -> "ScriptedEngine":
        engine = cls(config)
        await engine.cache.listen()
        return engine

    async def pause(self, point: str, job: Job | None = None) -> None:
        if self.hook:
            await self.hook(point, job)
        if self.state == "dead":
            raise ServeError(Kind.WORKER_LOST, "the engine has died")

    def next_step(self) -> asyncio.Future[None]:
        """All jobs step together, as they do in a batch."""
        loop = asyncio.get_running_loop()
        if not self._waiters:
            loop.call_later(self._step_seconds, self._step)
        self._waiters.append(waiter := loop.create_future())
        return waiter

    def _step(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def render(self, request: Request, media: Sequence[LoadedMedia]) -> Prompt:
        await self.pause("render")
        options, prompt = request.options, request.prompt
        if request.chat:
            contents = [message["content"] or "" for message in request.chat["messages"]]
            prompt = "\n".join(c if isinstance(c, str) else "".join(p.get("text", "") for p in c) for c in contents)
        text = prompt if isinstance(prompt, str) else bytes(i % 128 for i in prompt or ()).decode()
        token_ids = [MEDIA_TOKEN] * (8 * len(media)) + (prompt if isinstance(prompt, list) else [*text.encode()])
        if not 0 < len(token_ids) < _CONTEXT or max(token_ids) > MEDIA_TOKEN:
            raise invalid(f"the prompt must be 1 to {_CONTEXT - 1} tokens of the vocabulary", "prompt")
        if max(options.get("logprobs", 0), options.get("prompt_logprobs", 0)) > _MOST_LOGPROBS:
            raise invalid(f"at most {_MOST_LOGPROBS} logprobs are allowed", "logprobs")
        echo = bool(options.get("echo")) and not request.chat
        plan = Plan(
            n=options.get("n", 1),
            max_tokens=min(max(1, options.get("max_tokens", 32)), _CONTEXT - len(token_ids)),
            min_tokens=options.get("min_tokens", 0),
            seed=options.get("seed"),
            replay="seed" in options,
            logprobs=options.get("logprobs"),
            prompt_logprobs=options.get("prompt_logprobs", options.get("logprobs") if echo else None),
            stop=options.get("stop", ()),
            include_stop=options.get("include_stop_str_in_output", False),
            echo_only=options.get("max_tokens") == 0,
            cache_salt=options.get("cache_salt"),
            engine={
                "say": text.partition("say: ")[2],
                "ignore_eos": options.get("ignore_eos", False),
                "stop_token_ids": options.get("stop_token_ids", []),
            },
        )
        return Prompt(plan, token_ids, "".join(m.digest for m in media).encode() or None, text if echo else "")

    def identify(self, prompt: Prompt) -> bytes:
        return bytes(prompt.media)

    def restore(self, identity: bytes, token_ids: Sequence[int], /) -> Any:
        return identity

    def pipeline(self, prompt: Prompt, index: int) -> Pipeline:
        return Pipeline(prompt.plan, _Detokenizer())

    async def prefill(self, job: Job) -> Prefilled:
        await self.pause("prefill", job)
        await self.next_step()
        output = next(_script(job))
        output.cached_tokens = self.cache.remember(job)
        key = secrets.token_hex(8)
        self.cache.hold(key, len(job.token_ids))
        params = {"host": self._config.kv_host, "port": self._config.kv_port, "key": key}
        transfer = Transfer(params, time.time() + self._config.handoff_seconds)
        return Prefilled(output, transfer, token_usable=not job.prompt.plan.replay)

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

    def load(self) -> Load:
        return Load(running=len(self.streams), blocks_used=self.cache.blocks_held + len(self.streams))

    def health(self) -> Health:
        return self.state

    async def close(self) -> None:
        await self.background.close(grace=1)
        self.cache.close()
