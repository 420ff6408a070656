"""What two workers must agree on before one may use the other's KV or plan."""

import argparse
import dataclasses
import json
from typing import Any

import vllm
from vllm.config import VllmConfig
from vllm.renderers.chat_utils import load_chat_template
from vllm.v1.kv_cache_layout import KVCacheLayout

from pdserve_engine.envelope import digest
from pdserve_engine.types import KvShape
from pdserve_engine.vllm import weights
from pdserve_engine.vllm.compat.front import Handshake
from pdserve_engine.vllm.kv_cache import KvCache
from pdserve_engine.vllm.startup.flags import RENDERING_FLAGS


def _digest(value: Any) -> str:
    return digest(json.dumps(value, sort_keys=True, default=str).encode())[:16]


def _speculation(config: VllmConfig, cache: KvCache) -> str:
    """Describes speculation only as far as it changes the transferred KV. Workers may differ in the rest."""
    speculative, parts = config.speculative_config, []
    if drafter := weights.of_drafter(config):
        parts.append(f"{speculative.method} with {speculative.draft_model_config.model} at {drafter.wait()}")
    if speculative and cache.recurrent:  # A recurrent state has a slot for each draft token.
        parts.append(f"{speculative.num_speculative_tokens} draft tokens")
    return ", ".join(parts) or "no state"


def kv_shape(config: VllmConfig, cache: KvCache, handshake: Handshake) -> KvShape:
    parallel, model = config.parallel_config, config.model_config
    converts = config.kv_transfer_config.enable_permute_local_kv and cache.keeps_every_position
    return KvShape(
        tensor_parallel_size=max(parallel.tensor_parallel_size, parallel.decode_context_parallel_size),
        context_parallel_size=parallel.decode_context_parallel_size,
        pipeline_parallel_size=parallel.pipeline_parallel_size,
        kv_heads=model.get_total_num_kv_heads(),
        layout=handshake.layout,
        converts_layout="LBHNC" if converts and handshake.layout == "LBNHC" else "",
        contiguous_heads=KVCacheLayout[handshake.layout].is_block_contiguous,
        latent=model.use_mla,
        recurrent=cache.recurrent,
    )


def _as_text(values: dict[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in values.items()}


def encoder_facts(config: VllmConfig, tokenizer: Any) -> dict[str, str]:
    """The facts that embeddings and identities depend on. An encoder has only these."""
    model, media = config.model_config, config.model_config.multimodal_config
    values = {
        "vllm": vllm.__version__,
        "device": config.device_config.device_type,
        "model": model.model,
        "dtype": model.dtype,
        "weights": "random" if config.load_config.load_format == "dummy" else weights.of_model(config).wait(),
        "quantization": model.quantization,
        "hf_overrides": _digest(model.hf_overrides),
        "tokenizer": _digest([model.tokenizer_mode, sorted(tokenizer.get_vocab().items())]),
        "processor": _digest(media and [media.mm_processor_kwargs, media.media_io_kwargs]),
    }
    return _as_text(values)


def facts(
    config: VllmConfig, args: argparse.Namespace, tokenizer: Any, cache: KvCache, handshake: Handshake
) -> dict[str, str]:
    model = config.model_config
    rendering = {name: getattr(args, name) for name in RENDERING_FLAGS}
    rendering["chat_template"] = load_chat_template(args.chat_template) or getattr(tokenizer, "chat_template", None)
    parsers = {name: rendering.pop(name) for name in RENDERING_FLAGS if "tool" in name}
    values = {
        # NIXL's handshake compares these, or what follows from them.
        "kv_cache_dtype": config.cache_config.cache_dtype,
        "attention_backend": handshake.attention_backend,
        "hybrid_kv_cache": not config.scheduler_config.disable_hybrid_kv_cache_manager,
        "speculative": _speculation(config, cache),
        "nixl_handshake": handshake.digest[:16],
        # NIXL can regroup blocks of another size in some cases, which have never been run here.
        "block_size": config.cache_config.block_size,
        # NIXL's handshake compares none of the following.
        "max_model_len": model.max_model_len,
        "model_names": args.served_model_name,
        "template": _digest(rendering),
        "parsers": _digest([parsers, dataclasses.asdict(config.structured_outputs_config)]),
        "sampling": _digest([model.get_diff_sampling_param(), model.logprobs_mode, model.logits_processors]),
    }
    return encoder_facts(config, tokenizer) | _as_text(values)
