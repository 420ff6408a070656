"""Sets up where an engine keeps KV and embeddings beyond its own cache, once its model is known."""

import json
import os
from typing import Any

import vllm
from vllm.config import VllmConfig
from vllm.config.utils import hash_factors
from vllm.platforms import current_platform

from pdserve_engine.config import EngineConfig
from pdserve_engine.envelope import digest
from pdserve_engine.errors import SetupError, unsupported
from pdserve_engine.folder import Folder
from pdserve_engine.vllm import weights
from pdserve_engine.vllm.compat import releases
from pdserve_engine.vllm.startup import connector_flags

FolderSettings = tuple[str, int, str]
"""The arguments of a `Folder`, in a form that reaches each of the engine's processes."""


def check(resolved: VllmConfig, config: EngineConfig) -> None:
    cache, flag = resolved.cache_config, "kv_cache_dir" if config.kv_cache_dir else "kv_offloading_size"
    if connector_flags.offloading(resolved.kv_transfer_config) is not None and not cache.enable_prefix_caching:
        recurrent = resolved.model_config.is_hybrid or resolved.model_config.is_attention_free
        why = ", as it has to be on a CPU for a model with recurrent state" * (recurrent and current_platform.is_cpu())
        raise unsupported(flag, f"KV tiers need the prefix cache, which is off{why}")
    if not config.kv_cache_dir:
        return
    if "xxhash" in cache.prefix_caching_hash_algo:
        raise unsupported(flag, "it needs a --prefix-caching-hash-algo that is the same after a restart, as sha256 is")
    if resolved.parallel_config.nnodes_within_dp > 1:
        raise unsupported(flag, "vLLM's tiers cannot store the KV of a rank that spans hosts")
    if resolved.load_config.load_format == "dummy" or "://" in (resolved.model_config.model_weights or ""):
        raise unsupported(flag, "it needs weights from a folder or the hub, so that a change of them shows")


def _hash(config: Any) -> str:
    """Covers the settings in one of vLLM's configs that affect what the model computes."""
    return str(
        hash_factors(config.compile_factors()) if releases.installed().compile_factors else config.compute_hash()
    )


def _namespace(resolved: VllmConfig) -> str:
    """Names all that changes KV, identities or embeddings, but for what a block's own hash and layout cover."""
    model, cache, drafter = resolved.model_config, resolved.cache_config, weights.of_drafter(resolved)
    media, attention = model.multimodal_config, resolved.attention_config
    parts = [
        (vllm.__version__, current_platform.device_type, current_platform.get_device_capability()),
        (weights.of_model(resolved).wait(), drafter and drafter.wait(), _hash(model)),
        (cache.cache_dtype, cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype, _hash(attention)),
        media and (media.mm_processor_kwargs, media.media_io_kwargs),
        resolved.lora_config and resolved.lora_config.enable_tower_connector_lora,
        resolved.kv_events_config is not None,  # An identity then has one more hash.
    ]
    return digest(json.dumps(parts, sort_keys=True, default=str).encode())


def add_folder(resolved: VllmConfig, config: EngineConfig) -> FolderSettings | None:
    """Tells the engine's connectors of `--kv-cache-dir`. It reads all of a local model's files first."""
    if not config.kv_cache_dir or config.dry_run:
        return None
    folder = os.path.abspath(config.kv_cache_dir), config.kv_cache_dir_bytes, _namespace(resolved)
    try:
        Folder(*folder).prepare()
    except OSError as error:
        raise SetupError(f"cannot use --kv-cache-dir {folder[0]}: {error.strerror}") from None
    (connector_flags.offloading(resolved.kv_transfer_config) or {})["secondary_tiers"][0]["folder"] = folder
    if resolved.ec_transfer_config:
        resolved.ec_transfer_config.ec_connector_extra_config["folder"] = folder
    return folder
