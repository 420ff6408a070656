"""What two workers must agree on before one may use the other's KV or plan."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

import vllm
from huggingface_hub import try_to_load_from_cache
from vllm.config import VllmConfig
from vllm.renderers.chat_utils import load_chat_template
from vllm.v1.kv_cache_layout import KVCacheLayout

from pdserve_engine.envelope import digest
from pdserve_engine.types import KvShape
from pdserve_engine.vllm.compat.front import Handshake
from pdserve_engine.vllm.flags import RENDERING_FLAGS
from pdserve_engine.vllm.kv_cache import KvCache

_WEIGHTS = (".safetensors", ".bin", ".pt", ".gguf")
_SETTINGS = (".json", ".jinja")
_SAMPLES, _SAMPLE_BYTES = 64, 4096
_DRAFTERS_WITHOUT_KV = ("ngram", "ngram_gpu", "suffix", "medusa", "mlp_speculator")


def _digest(value: Any) -> str:
    return digest(json.dumps(value, sort_keys=True, default=str).encode())[:16]


def _sample(path: Path) -> str:
    """Reads evenly spaced pieces, since hashing every weight would take minutes."""
    size = path.stat().st_size
    pieces = []
    with path.open("rb") as file:
        for number in range(_SAMPLES):
            file.seek(size * number // _SAMPLES)
            pieces.append(file.read(_SAMPLE_BYTES))
    return f"{size} {digest(b''.join(pieces))}"


def _revision(name: str, revision: str | None) -> str:
    """A hub model's commit, or a digest of a folder's weights and settings."""
    folder = Path(name)
    if not folder.is_dir():
        try:
            cached = try_to_load_from_cache(name, "config.json", revision=revision)
        except ValueError:  # Not a hub name: a file, or a bucket.
            cached = None
        return Path(cached).parent.name if isinstance(cached, str) else str(revision)
    files = sorted(path for path in folder.iterdir() if path.is_file())
    weights = {path.name: _sample(path) for path in files if path.suffix in _WEIGHTS}
    return _digest(weights | {p.name: digest(p.read_bytes()) for p in files if p.suffix in _SETTINGS})


def _speculation(config: VllmConfig, cache: KvCache) -> str:
    """Speculation matters only as far as it changes what is transferred."""
    speculative, parts = config.speculative_config, []
    if speculative and speculative.method not in _DRAFTERS_WITHOUT_KV:
        draft = speculative.draft_model_config
        parts.append(f"{speculative.method} with {draft.model} at {_revision(draft.model, draft.revision)}")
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


def facts(
    config: VllmConfig, args: argparse.Namespace, tokenizer: Any, cache: KvCache, handshake: Handshake
) -> dict[str, str]:
    model, media = config.model_config, config.model_config.multimodal_config
    rendering = {name: getattr(args, name) for name in RENDERING_FLAGS}
    rendering["chat_template"] = load_chat_template(args.chat_template) or getattr(tokenizer, "chat_template", None)
    parsers = {name: rendering.pop(name) for name in RENDERING_FLAGS if "tool" in name}
    values = {
        # NIXL's handshake compares these, or what follows from them.
        "vllm": vllm.__version__,
        "device": config.device_config.device_type,
        "model": model.model,
        "dtype": model.dtype,
        "kv_cache_dtype": config.cache_config.cache_dtype,
        "attention_backend": handshake.attention_backend,
        "hybrid_kv_cache": not config.scheduler_config.disable_hybrid_kv_cache_manager,
        "speculative": _speculation(config, cache),
        "nixl_handshake": handshake.digest[:16],
        # NIXL can regroup blocks of another size in some cases, which have never been run here.
        "block_size": config.cache_config.block_size,
        # It compares none of these.
        "max_model_len": model.max_model_len,
        "model_names": args.served_model_name,
        "weights": _revision(model.model, model.revision),
        "quantization": model.quantization,
        "hf_overrides": _digest(model.hf_overrides),
        "tokenizer": _digest([model.tokenizer_mode, sorted(tokenizer.get_vocab().items())]),
        "template": _digest(rendering),
        "processor": _digest(media and [media.mm_processor_kwargs, media.media_io_kwargs]),
        "parsers": _digest([parsers, dataclasses.asdict(config.structured_outputs_config)]),
        "sampling": _digest([model.get_diff_sampling_param(), model.logprobs_mode, model.logits_processors]),
    }
    return {name: str(value) for name, value in values.items()}
