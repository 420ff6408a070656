"""What `--dry-run` shows of a worker's engine, and the checks that need the model's files but not its weights."""

from vllm.renderers.chat_utils import load_chat_template
from vllm.tokenizers import cached_tokenizer_from_config

from pdserve_engine.errors import gathering, refuse_all
from pdserve_engine.vllm import lora
from pdserve_engine.vllm.startup import connector_flags, flags
from pdserve_engine.vllm.startup.settings import Settings


def check(settings: Settings) -> None:
    args, problems = settings.args, [*settings.problems]
    with gathering(problems), flags.explained(f"cannot load the tokenizer of {args.model}"):
        cached_tokenizer_from_config(settings.resolved.model_config)
    with gathering(problems), flags.explained("cannot read --chat-template"):
        load_chat_template(args.chat_template)
    with gathering(problems):
        lora.listed(args)
    refuse_all(problems)


def layout(settings: Settings) -> dict[str, str]:
    config = settings.resolved
    model, scheduler, speculative = config.model_config, config.scheduler_config, config.speculative_config
    weights = model.quantization or str(model.dtype).removeprefix("torch.")
    rows = {
        "model": f"{model.architecture} in {weights}, with a context of {model.max_model_len:,} tokens",
        "parallel sizes": _parallel_sizes(settings),
        "KV cache": _cache(settings),
        "batch": f"{scheduler.max_num_seqs:,} sequences and {scheduler.max_num_batched_tokens:,} tokens on each rank",
    }
    if settings.config.role == "encode":
        del rows["KV cache"]
    if tiers := _tiers(settings):
        rows["KV tiers"] = ", ".join(tiers)
    if speculative:
        rows["speculation"] = f"{speculative.method}, to a depth of {speculative.num_speculative_tokens}"
    return rows


def _tiers(settings: Settings) -> list[str]:
    config, transfer = settings.config, settings.resolved.kv_transfer_config
    tiers = [each["kv_connector"] for each in connector_flags.connectors(transfer)]
    if ram := (connector_flags.offloading(transfer) or {}).get("cpu_bytes_to_use"):
        tiers[tiers.index("OffloadingConnector")] = f"{int(ram) / (1 << 30):.3g} GiB of RAM"
    disk = f"{config.kv_cache_dir_bytes / (1 << 30):.3g} GiB in {config.kv_cache_dir}"
    return [*tiers, disk] if config.kv_cache_dir else tiers


def _parallel_sizes(settings: Settings) -> str:
    parallel = settings.resolved.parallel_config
    splits_experts = parallel.enable_expert_parallel and settings.resolved.model_config.is_moe
    per_stage = parallel.tensor_parallel_size * parallel.prefill_context_parallel_size * parallel.data_parallel_size
    sizes = {
        "tensor": parallel.tensor_parallel_size,
        "pipeline": parallel.pipeline_parallel_size,
        "data": parallel.data_parallel_size,
        "expert": per_stage if splits_experts else 1,
        "prefill context": parallel.prefill_context_parallel_size,
        "decode context": parallel.decode_context_parallel_size,
    }
    return ", ".join(f"{name} {size}" for name, size in sizes.items() if size > 1) or "none"


def _cache(settings: Settings) -> str:
    """Describes the KV cache's budget. The number and size of its blocks are known only once weights have loaded."""
    cache = settings.resolved.cache_config
    if cache.num_gpu_blocks_override:
        size = f"{cache.num_gpu_blocks_override:,} blocks"
    elif cache.kv_cache_memory_bytes:
        size = f"{cache.kv_cache_memory_bytes / (1 << 30):.3g} GiB"
    else:
        # From 0.34 on, the share is None if the user has left it to vLLM.
        share = cache.gpu_memory_utilization or cache.resolved_gpu_memory_utilization
        size = f"what the model leaves of {share:.0%} of the memory"
    return f"{size}, dtype {cache.cache_dtype}, prefix cache {'on' if cache.enable_prefix_caching else 'off'}"
