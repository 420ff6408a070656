"""The engine protocol on vLLM's AsyncLLM, with KV moved by NIXL."""

import argparse
import asyncio
import contextlib
import uuid
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from vllm import envs
from vllm.inputs import mm_input, tokens_input
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from pdserve_engine.config import EngineConfig
from pdserve_engine.device import Device
from pdserve_engine.errors import Kind, ServeError, SetupError
from pdserve_engine.protocol import Health, Stream
from pdserve_engine.tasks import Background
from pdserve_engine.text import Pipeline
from pdserve_engine.types import Facts, Job, Load, LoadedMedia, Prefilled, Prompt, Request, Transfer
from pdserve_engine.vllm import failures, flags, guard, identity, pairing, private, sampling
from pdserve_engine.vllm.monitor import Monitor
from pdserve_engine.vllm.rendering import Renderer
from pdserve_engine.vllm.stream import VllmStream
from pdserve_engine.vllm.transfer import check as check_transfer


def _engine_input(job: Job) -> Any:
    media, salt = job.prompt.media, job.prompt.plan.cache_salt
    if media is None:
        return tokens_input(job.token_ids, cache_salt=salt)
    built = mm_input(job.token_ids, media.items, media.hashes, media.placeholders, cache_salt=salt)
    if media.identity_only:  # Honoured from vLLM 0.35 on.
        built["mm_metadata_only"] = {modality: set(range(len(found))) for modality, found in media.hashes.items()}
    return built


class VllmEngine:
    def __init__(
        self, llm: AsyncLLM, args: argparse.Namespace, config: EngineConfig, monitor: Monitor, groups: int
    ) -> None:
        self._llm = llm
        self._config = config
        self._monitor = monitor
        self._background = Background()
        self._renderer = Renderer(llm, args)
        resolved, model = llm.vllm_config, llm.model_config
        special = (model.is_hybrid, model.is_attention_free, model.get_sliding_window(), model.attention_chunk_size)
        self._plain_cache = groups == 1 and not (any(special) or resolved.speculative_config)
        blocks = resolved.cache_config.num_gpu_blocks - 1  # vLLM keeps one as its null block.
        self.facts = Facts(
            model_names=args.served_model_name or [config.model],
            max_model_len=model.max_model_len,
            vocab_size=model.get_vocab_size(),
            block_size=resolved.cache_config.block_size,
            blocks=blocks,
            pairing=pairing.facts(resolved, args, llm.renderer.get_tokenizer()),
            prompt_blocks=blocks // (groups * resolved.parallel_config.data_parallel_size),
            shares_prefixes=self._plain_cache and resolved.cache_config.enable_prefix_caching,
        )

    @classmethod
    async def start(cls, config: EngineConfig, on: Device) -> "VllmEngine":
        private.check()
        args = flags.parse(config, on)
        resolved = flags.engine_config(args, config, on)
        monitor = Monitor(config.stall_seconds)
        try:
            llm = AsyncLLM.from_vllm_config(
                resolved,
                usage_context=UsageContext.OPENAI_API_SERVER,
                stat_loggers=[monitor.recorder],
                enable_log_requests=args.enable_log_requests,
                aggregate_engine_logging=args.aggregate_engine_logging,
                disable_log_stats=args.disable_log_stats,
            )
        except RuntimeError as error:
            raise SetupError("the engine did not start; the first error in its log says why") from error
        except (OSError, ValueError) as error:
            raise flags.setup_error(f"cannot load {config.model}", error) from error
        groups = await llm.engine_core.call_utility_async("get_kv_cache_group_metadata")
        engine = cls(llm, args, config, monitor, max(1, len(groups)))
        try:
            await engine._warm_up()
        except ServeError as error:
            llm.shutdown()
            raise flags.setup_error(f"cannot load {config.model}; check its tokenizer and settings", error) from error
        engine._background.spawn(monitor.ping(llm))
        return engine

    async def _warm_up(self) -> None:
        self._renderer.online.warmup()
        options = {"max_tokens": 2, "ignore_eos": True, "logprobs": 0, "cache_salt": uuid.uuid4().hex}
        prompt = await self.render(Request("Warm up", None, options), ())
        stream = await self._add(Job(prompt), {}, lambda _: None)
        while not stream.finished:
            await stream.next()
        # Otherwise vLLM reads the environment again for every token.
        envs.enable_envs_cache()

    async def render(self, request: Request, media: Sequence[LoadedMedia]) -> Prompt:
        with failures.typed():
            return await self._renderer.render(request, media)

    def identify(self, prompt: Prompt) -> bytes:
        return identity.build(prompt.media, prompt.token_ids, self._renderer.metadata_fields)

    def restore(self, data: bytes, token_ids: Sequence[int], /) -> Any:
        return identity.restore(data, token_ids, self._llm.model_config.uses_mrope)

    def pipeline(self, prompt: Prompt, index: int) -> Pipeline:
        return self._renderer.pipeline(prompt, index)

    async def prefill(self, job: Job) -> Prefilled:
        plan = job.prompt.plan
        overrides: dict[str, Any] = {"max_tokens": 1, "min_tokens": min(1, job.min_tokens)}
        if plan.replay:
            overrides |= {"temperature": 0, "seed": None, "structured_outputs": None, "logprobs": None}
        # A model with recurrent state hands over KV that stops short of the prompt's end, unless it is scoring
        # the prompt. Decode then has to compute the prompt itself.
        if self._plain_cache or plan.prompt_logprobs is None:
            overrides["extra_args"] = {"kv_transfer_params": {"do_remote_decode": True}}
        stream = await self._add(job, overrides, self._close_prefill)
        try:
            output = await stream.next()
        except BaseException:
            stream.close()
            raise
        params = stream.transfer_params
        if params is None:
            return Prefilled(output, None, token_usable=False)
        whole = params["remote_num_tokens"] == len(job.prompt.token_ids) + len(job.continued)
        transfer = Transfer(params, params[guard.HELD_SINCE] + self._config.handoff_seconds)
        return Prefilled(output, transfer, token_usable=self._plain_cache and whole and not plan.replay)

    def _close_prefill(self, stream: VllmStream) -> None:
        self._spawn(self._llm.abort(stream.request_id, internal=True))
        self._spawn(self._end_lease(stream.request_id))

    def free(self, transfer: Transfer) -> None:
        self._spawn(self._end_lease(transfer.params["remote_request_id"]))

    async def _end_lease(self, request_id: str) -> None:
        """AsyncLLM drops an abort for a finished request. Our scheduler takes one as the end of its lease."""
        core = self._llm.engine_core
        for rank in core.core_engines:
            await core._send_input(EngineCoreRequestType.ABORT, [request_id], rank)

    def check(self, transfer: Transfer, tokens: int) -> None:
        check_transfer(transfer.params, tokens, self.facts.block_size, self._plain_cache)

    async def submit(self, job: Job, transfer: Transfer | None) -> Stream:
        overrides: dict[str, Any] = {}
        if transfer:
            params = {
                **transfer.params,
                guard.EXPIRES_AT: transfer.expires_at,
                guard.IDENTITY_ONLY: bool(job.prompt.media and job.prompt.media.identity_only),
            }
            # Asking for prompt logprobs would turn the load off.
            overrides = {"extra_args": {"kv_transfer_params": params}, "prompt_logprobs": None}

        def close(stream: VllmStream) -> None:
            if not stream.finished:
                self._spawn(self._llm.abort(stream.request_id, internal=True))
            elif transfer and stream.failure and stream.failure.kind in (Kind.KV_LOAD_FAILED, Kind.INTERNAL):
                self.release(transfer)  # Prefill hears of a read only if it succeeds.

        return await self._add(job, overrides, close)

    def release(self, transfer: Transfer) -> None:
        self._spawn(self._llm.notify_kv_transfer_request_rejected(uuid.uuid4().hex, dict(transfer.params)))

    async def _add(self, job: Job, overrides: dict[str, Any], on_close: Callable[[VllmStream], None]) -> VllmStream:
        request_id = uuid.uuid4().hex
        try:
            with failures.typed():
                queue = await self._llm.add_request(
                    request_id,
                    _engine_input(job),
                    sampling.for_job(job, **overrides),
                    priority=job.priority,
                    trace_headers=job.trace_headers,
                    **job.prompt.plan.engine.get("generate", {}),
                )
        except asyncio.CancelledError:
            self._spawn(self._llm.abort(request_id))  # The core may have the request already.
            raise
        return VllmStream(queue, on_close)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        async def unless_dead() -> None:
            with contextlib.suppress(EngineDeadError):
                await work

        self._background.spawn(unless_dead())

    def load(self) -> Load:
        return self._monitor.load(self.facts.blocks)

    def health(self) -> Health:
        return "dead" if self._llm.errored else self._monitor.health()

    async def close(self) -> None:
        await self._background.close()
        self._llm.shutdown()
