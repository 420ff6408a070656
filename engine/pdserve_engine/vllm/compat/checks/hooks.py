"""Every private part of vLLM and NIXL that we use, and why. A worker checks for them before it starts.

The check reads compiled code, so a name that survives only in a comment or a docstring does not pass.
"""

import dis
import inspect
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

from pdserve_engine.errors import SetupError, refuse_all
from pdserve_engine.process.device import Device
from pdserve_engine.vllm.compat.checks import fit
from pdserve_engine.vllm.compat.quoting import TEMPLATE_COMPLAINT
from pdserve_engine.vllm.compat.releases import SPAN, installed


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(code):
        yield instruction
        if isinstance(instruction.argval, CodeType):
            yield from _instructions(instruction.argval)


def _code(function: Any) -> Iterator[dis.Instruction]:
    return _instructions(inspect.unwrap(function).__code__)


@dataclass(frozen=True)
class Symbol:
    """A name in a module or a class, or an attribute that a class's constructor sets."""

    owner: str
    name: str
    purpose: str
    parameters: tuple[str, ...] = ()
    """The first parameters of a method, if we pass or take them by position."""

    def is_in(self, owner: Any) -> bool:
        if self.parameters:
            method = getattr(owner, self.name, None)
            found = list(inspect.signature(method).parameters)[1:] if method else []
            return tuple(found[: len(self.parameters)]) == self.parameters
        return hasattr(owner, self.name) or any(map(self._is_set_by, getattr(owner, "__mro__", ())))

    def _is_set_by(self, kind: type) -> bool:
        constructor = vars(kind).get("__init__")
        return self.name in inspect.get_annotations(kind) or (
            inspect.isfunction(constructor)
            and any(step.opname == "STORE_ATTR" and step.argval == self.name for step in _code(constructor))
        )


@dataclass(frozen=True)
class Use:
    """A name or a string that a function of vLLM or NIXL has to use, for a change of ours to have its effect."""

    owner: str
    name: str
    purpose: str

    def is_in(self, owner: Any) -> bool:
        return any(step.argval == self.name for step in _code(owner))


_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_NIXL = "vllm.distributed.kv_transfer.kv_connector.v1.nixl"
_CONNECTOR = f"{_NIXL}:NixlConnector"
_NIXL_SCHEDULER = f"{_NIXL}.base_scheduler:NixlBaseConnectorScheduler"
_NIXL_WORKER = f"{_NIXL}.base_worker:NixlBaseConnectorWorker"
_CLIENT = "vllm.v1.engine.core_client:AsyncMPClient"
_OUTPUTS = "vllm.v1.engine.output_processor"
_DETOKENIZER = "vllm.v1.engine.detokenizer:BaseIncrementalDetokenizer"
_PROCESSOR = "vllm.multimodal.processing.processor:BaseMultiModalProcessor"
_RENDERER = "vllm.renderers.base:BaseRenderer"
_MESSAGES = "vllm.entrypoints.anthropic.serving:AnthropicServingMessages"
_RUNNER = "vllm.v1.worker.gpu_model_runner:GPUModelRunner"
_OFFLOADING = "vllm.distributed.kv_transfer.kv_connector.v1.offloading.scheduler"
_EMBEDDINGS = "vllm.distributed.ec_transfer.ec_connector.base"
_RAM = "vllm.v1.kv_offload.cpu.manager:CPUOffloadingManager"
_SCORES = "to score a long prompt in slices"

PLACES_MEDIA = "_matched_updates_from_result"

HOOKS: tuple[Symbol | Use, ...] = (
    Symbol(
        _SCHEDULER,
        "_try_schedule_encoder_inputs",
        "to stop an encoder run that would kill the engine",
        ("request", "num_computed_tokens", "num_new_tokens", "encoder_compute_budget"),
    ),
    Symbol(_SCHEDULER, "_handle_blocked_waiting_request", "to wait for a clock or a grammar", ("request",)),
    Use(f"{_SCHEDULER}.schedule", "allocate_slots", "to load KV while a grammar compiles"),
    Symbol("vllm.v1.request:Request", "_all_token_ids", "to take a grammar through an answer so far"),
    Symbol("vllm.v1.request:Request", "prefill_stats", "to continue an answer"),
    Symbol(
        "vllm.v1.structured_output:StructuredOutputManager",
        "accept_tokens",
        "to take a grammar through an answer so far",
        ("request", "new_token_ids"),
    ),
    Use(f"{_NIXL_SCHEDULER}._nixl_handshake_listener", "perf_counter", "to read a prefill engine's clock"),
    Use("vllm.v1.engine.core:EngineCore.__init__", "get_request_block_hasher", "to hash only a prompt's new blocks"),
    Use(
        "vllm.v1.core.kv_cache_utils:generate_block_hash_extra_keys",
        "_gen_lora_extra_hash_keys",
        "to name an adapter's KV by its weights",
    ),
    Symbol(f"{_OFFLOADING}:OffloadingConnectorScheduler", "_req_status", "to bound what a request loads and stores"),
    Symbol(f"{_OFFLOADING}:RequestOffloadState", "max_load_tokens", "to give up on a slow tier"),
    Symbol(f"{_OFFLOADING}:RequestOffloadState", "max_offload_tokens", "to store nothing of a request that failed"),
    Symbol(f"{_OFFLOADING}:OffloadingConnectorScheduler", "_current_batch_jobs_to_flush", "to reset the tiers"),
    Symbol(_RAM, "_num_chunks", "to report the RAM tier's size"),
    Symbol(_RAM, "_get_num_free_chunks", "to report the RAM tier's use"),
    Symbol("vllm.v1.kv_offload.tiering.base:SecondaryTierManager", "_primary_kv_view", "to read and write the disk"),
    Symbol(f"{_EMBEDDINGS}:ECConnectorBase", "_get_connector_metadata", "to give the model an encoder's embeddings"),
    Symbol(_SCHEDULER, "kv_event_publisher", "to publish KV events under vLLM's own names"),
    Symbol(_SCHEDULER, "encoder_cache_mismatch_reqs", "to fail one request from inside a step"),
    Symbol(_SCHEDULER, "finished_recving_kv_req_ids", "to tell which KV loads are done"),
    Symbol(_SCHEDULER, "_update_from_kv_xfer_finished", "to run a request once it has KV", ("kv_connector_output",)),
    Symbol(_SCHEDULER, "grammar_compile_error_reqs", "to report a bad grammar as the caller's mistake"),
    Symbol(
        _CONNECTOR,
        "get_num_new_matched_tokens",
        "to load just what prefill computed",
        ("request", "num_computed_tokens"),
    ),
    Symbol(_CONNECTOR, "_connector_metadata", "to tell each rank of a lease that ends early"),
    Use(f"{_NIXL_SCHEDULER}.set_xfer_handshake_metadata", "side_channel_port", "to listen on --kv-port"),
    Symbol(_NIXL_SCHEDULER, "_reqs_need_send", "to end a lease early"),
    Symbol(_NIXL_WORKER, "_reqs_to_send", "to end a lease early"),
    Symbol(_NIXL_WORKER, "_reqs_to_process", "to end a lease early"),
    Symbol("vllm.v1.worker.gpu_worker:Worker", "get_kv_connector_handshake_metadata", "to learn what NIXL compares"),
    Symbol(_CLIENT, "core_engines", "to count the data-parallel ranks"),
    Symbol(_CLIENT, "_send_input", "to abort a finished request on every rank", ("request_type", "request", "engine")),
    Symbol(_CLIENT, "call_utility_all_async", "to ask every rank for its counts", ("method",)),
    Use("vllm.v1.engine.core:EngineCoreProc._invoke_utility_method", "add_done_callback", "to wait for a disk's reset"),
    Symbol("vllm.v1.engine.core:EngineCore", "get_kv_cache_group_metadata", "to learn what the KV cache keeps"),
    Use(f"{_OUTPUTS}:OutputProcessor.process_outputs", "put", "to take tokens as they come"),
    Symbol(f"{_OUTPUTS}:OutputProcessor", "request_states", "to take tokens without an output around them"),
    Symbol(f"{_OUTPUTS}:RequestState", "stream_interval", "to take tokens without an output around them"),
    Symbol(f"{_OUTPUTS}:RequestState", "logprobs_processor", "to take tokens without an output around them"),
    Symbol(
        f"{_OUTPUTS}:OutputProcessor",
        "process_outputs",
        "to take tokens without an output around them",
        ("engine_core_outputs", "engine_core_timestamp", "iteration_stats"),
    ),
    Symbol(
        f"{_OUTPUTS}:OutputProcessor",
        "_update_stats_from_output",
        "to count those tokens in vLLM's metrics",
        ("req_state", "engine_core_output", "engine_core_timestamp", "iteration_stats"),
    ),
    Symbol(_DETOKENIZER, "token_ids", "to detokenize one token at a time"),
    Symbol(_DETOKENIZER, "decode_next", "to detokenize one token at a time", ("next_token_id",)),
    Symbol(
        "vllm.v1.engine.logprobs:LogprobsProcessor",
        "_verify_tokens",
        "to spell tokens as vLLM does",
        ("decoded_tokens_list", "tokens", "context_token_ids"),
    ),
    Symbol(
        "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest",
        "_grammar_from_parser",
        "to rebuild a parser's request",
    ),
    Symbol(_MESSAGES, "_should_merge_inline_system", "to place system messages as vLLM does"),
    Symbol("vllm.multimodal.media.connector", "global_thread_pool", "to decode media on vLLM's own threads"),
    Symbol("vllm.multimodal.video_decoders.opencv", "decode_opencv", "to learn which frames of a video are sampled"),
    Use("vllm.multimodal.video_decoders.opencv:decode_opencv", "read_frames", "to decode only the frames that count"),
    Symbol("vllm.multimodal.video_decoders.opencv:OpenCVVideoBackendMixin", "open_video_capture", "to skip a seek"),
    Symbol(_PROCESSOR, PLACES_MEDIA, "to report media with no place in the prompt as the caller's mistake"),
    Symbol(_PROCESSOR, "_cached_apply_hf_processor", "to process one media item at a time", ("inputs", "timing_ctx")),
    Use(f"{_PROCESSOR}._get_cache_missing_items", "is_cached", "to process one media item at a time"),
    Use(f"{_PROCESSOR}._merge_mm_kwargs", "get_and_update_item", "to remember processed media"),
    Use(f"{_RENDERER}._process_tokens_async", "_process_multimodal_async", "to decode only media that is new"),
    Symbol(_RENDERER, "_executor", "to tokenize sooner"),
    Symbol(_RENDERER, "_tokenize_prompt", "to tokenize only what is new", ("prompt", "params")),
    Symbol(_RENDERER, "_mm_executor", "to keep a processor that is not thread-safe on one thread"),
    Symbol("vllm.renderers.mistral:MistralRenderer", "_apply_chat_template_async", "to keep URLs from mistral_common"),
    Symbol("vllm.v1.engine.async_llm:AsyncLLM", "logger_manager", "to record metrics after a first token has left"),
    Use("vllm.renderers.hf:safe_apply_chat_template", TEMPLATE_COMPLAINT, "to keep prompts out of the log"),
)
FIRST_RUNNER_HOOKS: tuple[Symbol | Use, ...] = (
    Use(f"{_RUNNER}._update_states", "CachedRequestState", "to continue an answer"),
    Symbol("vllm.v1.worker.gpu_input_batch:CachedRequestState", "__post_init__", "to continue an answer"),
    Symbol(_RUNNER, "_get_prompt_logprobs_dict", _SCORES, ("hidden_states", "num_scheduled_tokens")),
    Use(f"{_RUNNER}._get_prompt_logprobs_dict", "num_computed_tokens", _SCORES),
    Symbol(_RUNNER, "num_prompt_logprobs", _SCORES),
)
NO_RESOLVER_HOOKS: tuple[Symbol | Use, ...] = (
    Symbol(_MESSAGES, "_get_disabled_thinking_effort", "to turn thinking off as vLLM does"),
    Symbol(_MESSAGES, "_disabled_thinking_effort", "to turn thinking off as vLLM does"),
)
CPU_HOOKS: tuple[Symbol | Use, ...] = (
    Use("nixl._api:nixl_agent.__init__", "pthrDelay", "to keep an idle worker from spinning"),
    Use("nixl._api:nixl_agent.__init__", "nixlAgent", "to keep an idle worker from spinning"),
    Use(f"{_NIXL_WORKER}.__init__", "sched_setaffinity", "to keep workers from sharing one core"),
)
_LORA_OPS, _BASE_TOKENS = "vllm.lora.ops.torch_ops.lora_ops", "to keep adapters from the base model's tokens"
CPU_LORA_HOOKS = (
    Use(f"{_LORA_OPS}:sgmv_expand", "bgmv_expand", _BASE_TOKENS),
    Use(f"{_LORA_OPS}:sgmv_expand_slice", "bgmv_expand_slice", _BASE_TOKENS),
    Use("vllm.lora.punica_wrapper.punica_cpu:PunicaWrapperCPU.add_lora_logits", "bgmv_expand", _BASE_TOKENS),
)
_COPIES, _TIERS_ON_CPU = "vllm.v1.kv_offload.cpu", "to run the KV tiers on a CPU"
CPU_STREAM_HOOKS = (
    Symbol(f"{_COPIES}.spec:CPUOffloadingSpec", "_worker", _TIERS_ON_CPU),
    Symbol(f"{_COPIES}.gpu_worker", "_select_swap_blocks_fn", _TIERS_ON_CPU),
)
CPU_RUNTIME_HOOKS = (
    Symbol(f"{_COPIES}.platforms.factory:DeviceRuntimeFactory", "_registry", _TIERS_ON_CPU),
    Symbol("vllm.platforms.cpu:CpuPlatform", "_enum", _TIERS_ON_CPU),
)


def check(on: Device) -> None:
    release, advice = installed(), f"install vLLM {SPAN} and its NIXL"
    older = (*FIRST_RUNNER_HOOKS * release.first_runner, *NO_RESOLVER_HOOKS * (not release.effort_resolver))
    tiers = CPU_RUNTIME_HOOKS if release.device_runtimes else CPU_STREAM_HOOKS
    on_cpu = (*CPU_HOOKS, *tiers, *CPU_LORA_HOOKS * (not release.masks_cpu_lora))
    for hook in (*HOOKS, *older, *on_cpu * (on == "cpu")):
        try:
            found = hook.is_in(pkgutil.resolve_name(hook.owner))
        except ImportError as error:
            raise SetupError(f"cannot import {hook.owner} ({error}): {advice}") from error
        except AttributeError:
            found = False
        if not found:
            raise SetupError(f"{hook.owner} lacks the {hook.name!r} that is needed {hook.purpose}: {advice}")
    refuse_all([f"{problem}: {advice}" for problem in fit.misfits(release)])
