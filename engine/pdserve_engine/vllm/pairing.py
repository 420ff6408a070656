"""What two workers must agree on before one may use the other's KV or plan."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

import vllm
from huggingface_hub import try_to_load_from_cache
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.renderers.chat_utils import load_chat_template

from pdserve_engine.sealed import digest
from pdserve_engine.vllm.flags import RENDERING_FLAGS

_WEIGHTS = (".safetensors", ".bin", ".pt", ".gguf")
_SETTINGS = (".json", ".jinja")
_SAMPLES, _SAMPLE_BYTES = 64, 4096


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


def _default_backend() -> str:
    """vLLM picks it inside the engine, by the GPU's generation."""
    capability = current_platform.get_device_capability()
    return f"the default of compute capability {capability.major}" if capability else "the default"


def facts(config: VllmConfig, args: argparse.Namespace, tokenizer: Any) -> dict[str, str]:
    model, media, speculative = (config.model_config, config.model_config.multimodal_config, config.speculative_config)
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
        "attention_backend": config.attention_config.backend or _default_backend(),
        "hybrid_kv_cache": not config.scheduler_config.disable_hybrid_kv_cache_manager,
        "speculative": speculative and (speculative.method, speculative.model, speculative.num_speculative_tokens),
        # It compares none of these.
        "block_size": config.cache_config.block_size,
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
