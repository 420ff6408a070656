"""The generating half of the engine, on vLLM's AsyncLLM, with KV moved by NIXL."""

import contextlib
import uuid
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace
from vllm.inputs import mm_input, tokens_input
from vllm.v1.engine.async_llm import AsyncLLM

from pdserve_engine.errors import Kind, ServeError, SetupError
from pdserve_engine.folder import Folder
from pdserve_engine.handoff import refused
from pdserve_engine.memory import MediaMemory
from pdserve_engine.protocol import WARM_UP_PROMPT
from pdserve_engine.ranks import choose_rank
from pdserve_engine.types import Adapter, AdapterFiles, EngineLoad, Facts, Job, Parsing, Prefilled, Request, Transfer
from pdserve_engine.vllm import cpu, failures, lora, pairing, running, sampling
from pdserve_engine.vllm.compat import front
from pdserve_engine.vllm.compat.core import block_hashes, chunks, continuing, guard
from pdserve_engine.vllm.compat.tiers import disk
from pdserve_engine.vllm.kv_cache import KvCache, rank_sequences
from pdserve_engine.vllm.media.stored import Stored
from pdserve_engine.vllm.monitor import Monitor
from pdserve_engine.vllm.rendering.renderer import VllmRenderer
from pdserve_engine.vllm.startup import connector_flags, flags
from pdserve_engine.vllm.startup.settings import Settings
from pdserve_engine.vllm.stream import MediaMissed, VllmStream


def _engine_input(job: Job, length: int | None, salt: str | None) -> Any:
    media = job.prompt.media
    token_ids = job.token_ids if length in (None, job.length) else job.token_ids[:length]
    if media is None:
        return tokens_input(token_ids, cache_salt=salt)
    built = mm_input(token_ids, media.items, media.hashes, media.placeholders, cache_salt=salt)
    for modality, number in media.bare:  # vLLM reads this key from 0.35 on.
        built.setdefault("mm_metadata_only", {}).setdefault(modality, set()).add(number)
    return built


def _may_miss(job: Job) -> bool:
    """Whether some of the job's media goes as identities alone, and this worker could supply the tensors."""
    media = job.prompt.media
    return bool(media and media.bare and media.complete)


async def _completed(job: Job, computed: int) -> Job:
    return replace(job, prompt=replace(job.prompt, media=await job.prompt.media.complete(computed)))


def _reasoning(parsing: Parsing | None) -> dict[str, Any]:
    """The arguments that tell the engine where reasoning ends, which is where a constraint starts."""
    if parsing is None:
        return {}
    options = {"chat_template_kwargs": parsing.template_kwargs} if parsing.reasons else None
    return {"reasoning_ended": parsing.reasoning_ended, "reasoning_parser_kwargs": options}


def _for_caches(job: Job) -> tuple[dict[str, Any], str | None]:
    """A job's `extra_args` for the engine's caches, and its cache salt there."""
    plan, salt = job.prompt.plan, job.prompt.plan.cache_salt
    extra: dict[str, Any] = {block_hashes.ADAPTER: [plan.adapter.name, plan.adapter.weights]} if plan.adapter else {}
    if (media := job.prompt.media) and (places := media.bare | media.encoded):
        extra[guard.BARE] = [media.placeholders[modality][number].offset for modality, number in places]
    if job.tier == "ram":
        extra |= {guard.UNCACHED: True, "kv_transfer_params": {"kv_load_tiers": []}}
    elif job.tier == "disk":
        extra["kv_transfer_params"], salt = {disk.ALIAS: plan.kv_digest(job.token_ids)}, uuid.uuid4().hex
    return extra, salt


class VllmEngine(running.RunningLlm):
    def __init__(
        self, llm: AsyncLLM, settings: Settings, monitor: Monitor, cache: KvCache, handshake: front.Handshake
    ) -> None:
        super().__init__(llm, monitor)
        resolved, model, args = llm.vllm_config, llm.model_config, settings.args
        self._steps = front.StepReader(llm)
        self._config = settings.config
        self._adapters = lora.Adapters(llm)
        self._check_request = cpu.Requests(resolved).check if settings.on == "cpu" else lambda prompt: None
        self._stored = Stored(Folder(*settings.folder)) if settings.folder else None
        self._has_tiers = bool(connector_flags.connectors(resolved.kv_transfer_config))
        memory = MediaMemory(settings.media_memory_bytes, settings.config.pixel_budget)
        self.renderer = VllmRenderer(llm, args, memory, self._check_request, self._stored)
        ranks = front.rank_count(llm)
        self._rank_jobs = [0] * ranks
        self.cache = cache
        shape = pairing.kv_shape(resolved, cache, handshake)
        # Ranks hold copies of latent KV, and of each head where there are more ranks than heads.
        copies = max(1, shape.tensor_parallel_size // (1 if shape.latent else shape.kv_heads))
        blocks = resolved.cache_config.num_gpu_blocks - ranks  # Each rank keeps one as its null block.
        plain = cache.keeps_every_position and not resolved.speculative_config
        scheduler = resolved.scheduler_config
        self.facts = Facts(
            model_names=args.served_model_name or [settings.config.model],
            max_model_len=model.max_model_len,
            vocab_size=model.get_vocab_size(),
            block_size=resolved.cache_config.block_size,
            blocks=blocks,
            pairing=pairing.facts(resolved, args, llm.renderer.get_tokenizer(), cache, handshake),
            footprint=cache.footprint(sum(handshake.block_bytes) // copies),
            shares_prefixes=plain and resolved.cache_config.enable_prefix_caching,
            kv_shape=shape,
            attention_windows=cache.windows,
            takes_pictures=running.takes_pictures(llm),
            takes_embeddings=resolved.ec_transfer_config is not None,
            sequences=rank_sequences(resolved) * ranks,
            watermark=scheduler.watermark,
            dialects=sorted(self.renderer.readers),
            ranks=ranks,
            generates=not (settings.on == "cpu" and scheduler.enable_chunked_prefill),
            step_tokens=scheduler.max_num_batched_tokens if scheduler.enable_chunked_prefill else 0,
        )

    @classmethod
    async def start(cls, settings: Settings) -> "VllmEngine":
        config, args = settings.config, settings.args
        monitor, adapters = Monitor(config.stall_seconds), lora.listed(args)
        llm = running.start_llm(settings, monitor)
        cache = KvCache(llm.vllm_config, await front.cache_groups(llm))
        engine = cls(llm, settings, monitor, cache, await front.handshake(llm))
        try:
            loaded = [await engine.load_adapter(files) for files in adapters]
        except ServeError as error:
            await engine.close()
            raise SetupError(f"--lora-modules: {error.message}") from error
        engine.facts = replace(engine.facts, adapters={each.name: each.weights for each in loaded})
        try:
            await engine.warm_up()
        except ServeError as error:
            llm.shutdown()
            raise flags.setup_error(f"cannot load {config.model}; check its tokenizer and settings", error) from error
        if config.role == "prefill":
            front.record_afterwards(llm)
        return engine

    async def warm_up(self) -> None:
        self.renderer.online.warmup()
        options = {"max_tokens": 2, "temperature": 0, "ignore_eos": True, "logprobs": 0, "cache_salt": uuid.uuid4().hex}
        reading = await self.renderer.read(Request("completions", {"prompt": WARM_UP_PROMPT, **options}))
        prompt = await self.renderer.render(reading, (), lambda: None)
        with contextlib.closing(await self.submit(Job(prompt), None)) as stream:
            while not stream.finished:
                await stream.next()
        await self._watch()

    async def prefill(self, job: Job) -> Prefilled:
        plan = job.prompt.plan
        overrides: dict[str, Any] = {"max_tokens": 1, "min_tokens": min(1, job.min_tokens)}
        if plan.stateful:
            overrides |= {"temperature": 0, "seed": None, "structured_outputs": None, "logprobs": None}
        length = self.cache.prefill_length(job, samples=not plan.stateful)
        if length:
            overrides["extra_args"] = {"kv_transfer_params": {"do_remote_decode": True}}
        with contextlib.closing(await self._start(job, overrides, self._close_prefill, length)) as stream:
            output = await stream.next()
        params = stream.transfer_params
        if params is None:
            return Prefilled(output, None, token_usable=False)
        transfer = Transfer(params, params[guard.HELD_SINCE], self._config.handoff_seconds)
        whole = params["remote_num_tokens"] == job.length
        size = self.facts.footprint.load_bytes(params["remote_num_tokens"])
        return Prefilled(output, transfer, whole and not plan.stateful, size)

    async def precompute(self, job: Job, most_new: int) -> bool:
        overrides = {"max_tokens": 1, "min_tokens": 0, "extra_args": {guard.MOST_NEW: most_new}}
        try:
            with contextlib.closing(await self._add(job, overrides, self._abort_unfinished, None)) as stream:
                await stream.next()
        except ServeError as error:
            if error.kind not in (Kind.PREEMPTED, Kind.MEDIA_NEEDED):
                raise
            return False
        return True

    def _abort_unfinished(self, stream: VllmStream) -> None:
        if not stream.finished:
            self._spawn(self._llm.abort(stream.request_id, internal=True))

    def _close_prefill(self, stream: VllmStream) -> None:
        if stream.transfer_params is None:
            self._spawn(self._llm.abort(stream.request_id, internal=True))
            self._end_lease(stream.request_id)

    def free(self, transfer: Transfer) -> None:
        self._end_lease(transfer.params["remote_request_id"])

    def _end_lease(self, request_id: str) -> None:
        """Frees a finished prefill's KV. Our scheduler takes an abort of such a request as the end of its lease."""
        self._spawn(front.abort_on_every_rank(self._llm, request_id))

    def check(self, transfer: Transfer, tokens: int) -> None:
        self.cache.check(transfer.params, tokens)

    async def submit(self, job: Job, transfer: Transfer | None) -> VllmStream:
        self._check_request(job.prompt)  # Prefill checked the prompt only under its own flags.
        plan, length = job.prompt.plan, None
        extra: dict[str, Any] = {chunks.CHUNK_TOKENS: job.chunk_tokens} if job.chunk_tokens else {}
        overrides: dict[str, Any] = {"extra_args": extra}
        if plan.stateful and job.continued:
            extra[continuing.ANSWERED], length = list(job.continued), len(job.prompt.token_ids)
            overrides |= {"max_tokens": plan.max_tokens, "min_tokens": plan.min_tokens}
        if transfer:
            if self.cache.leaves_a_gap(transfer.params, job):
                raise refused("this model needs the token that prefill sampled among the choice's tokens")
            extra["kv_transfer_params"] = {
                **transfer.params,
                guard.HELD_SINCE: transfer.held_since,
                guard.GOOD_FOR: transfer.seconds,
            }
            if self._has_tiers:  # A search of the tiers would only hold the hand-off up.
                extra["kv_transfer_params"]["max_load_tokens"] = 0
            overrides["prompt_logprobs"] = None  # Asking for prompt logprobs would turn the KV load off.
            if _may_miss(job):  # A second try would have no hand-off.
                job = await _completed(job, 0)

        def close(stream: VllmStream) -> None:
            self._abort_unfinished(stream)
            if transfer and stream.failure and stream.failure.kind in (Kind.KV_LOAD_FAILED, Kind.INTERNAL):
                self.release(transfer)  # Prefill hears of a read only if it succeeds.

        return await (self._add if transfer else self._start)(job, overrides, close, length)

    def release(self, transfer: Transfer) -> None:
        self._spawn(self._llm.notify_kv_transfer_request_rejected(uuid.uuid4().hex, dict(transfer.params)))

    async def _start(
        self, job: Job, overrides: dict[str, Any], on_close: Callable[[VllmStream], None], length: int | None
    ) -> VllmStream:
        """Adds the job, and adds it again with more tensors each time that the engine misses some of its media."""
        while _may_miss(job):
            stream = await self._add(job, overrides, on_close, length)
            try:
                await stream.start()
                return stream
            except BaseException as error:
                stream.close()
                if not isinstance(error, MediaMissed):
                    raise
                bare, job = job.prompt.media.bare, await _completed(job, error.computed)
            if job.prompt.media.bare == bare:
                job = await _completed(job, 0)
        return await self._add(job, overrides, on_close, length)

    async def _add(
        self, job: Job, overrides: dict[str, Any], on_close: Callable[[VllmStream], None], length: int | None
    ) -> VllmStream:
        (extra, salt), given = _for_caches(job), overrides.get("extra_args", {})
        if transfer_params := extra.get("kv_transfer_params", {}) | given.get("kv_transfer_params", {}):
            given = given | {"kv_transfer_params": transfer_params}
        overrides = {**overrides, "extra_args": extra | given}
        request_id, jobs = uuid.uuid4().hex, self._rank_jobs
        rank = choose_rank(job.prompt.plan.affinity, jobs, range(len(jobs))) if job.rank is None else job.rank
        adapter = job.prompt.plan.adapter

        def count(change: int) -> None:
            jobs[rank] += change
            self._adapters.jobs[adapter] += change

        count(1)
        try:
            with failures.typed():
                queue = await self._llm.add_request(
                    request_id,
                    _engine_input(job, length, salt),
                    sampling.for_job(job, **overrides),
                    lora_request=self._adapters.request(adapter),
                    priority=job.priority,
                    trace_headers=job.trace_headers,
                    data_parallel_rank=rank,
                    session_id=job.prompt.plan.session_id,
                    **_reasoning(job.prompt.plan.parsing),
                )
        except BaseException:
            count(-1)
            self._spawn(self._llm.abort(request_id))  # After a cancellation, the core may have the request already.
            raise

        def close(stream: VllmStream) -> None:
            count(-1)
            on_close(stream)

        return VllmStream(self._steps, queue, close)

    async def load_adapter(self, files: AdapterFiles) -> Adapter:
        with failures.typed():
            return await self._adapters.load(files)

    async def drop_adapter(self, adapter: Adapter) -> bool:
        with failures.typed():
            return await self._adapters.drop(adapter)

    async def reset_cache(self) -> bool:
        with failures.typed():
            return await front.empty_caches(self._llm) and (
                not self._stored or await self._stored.clear(lambda: front.empty_folders(self._llm))
            )

    def load(self) -> EngineLoad:
        return self._monitor.load(self.facts.rank_blocks)

    async def close(self) -> None:
        await super().close()
        self._adapters.close()
