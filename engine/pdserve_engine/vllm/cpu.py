"""What vLLM's CPU build needs, and where it would die or answer wrongly."""

import argparse
from collections.abc import Collection
from typing import Any

from pdserve_engine.config import Role
from pdserve_engine.errors import invalid, unsupported
from pdserve_engine.types import Prompt

DEFAULTS: dict[str, object] = {
    # In float32, answers do not depend on the batch.
    "dtype": "float32",
    "enforce_eager": True,
    "skip_mm_profiling": True,
    "kv_cache_memory_bytes": 1 << 30,
    "gpu_memory_utilization": 0.1,
    # A seeded request whose prompt is computed in chunks kills the CPU engine.
    "enable_chunked_prefill": False,
}
_SHORTEST_GDN_PROMPT = 3


def _has_gdn(model: Any) -> bool:
    return hasattr(model.hf_text_config, "linear_num_value_heads")


def has_fp8() -> bool:
    import torch  # Not at the top: `make bench` reads the defaults in a process that has no other use for it.

    return bool(torch.backends.cpu.get_cpu_capability() == "AVX512")


def fit(args: argparse.Namespace, given: Collection[str], role: Role, model: Any) -> None:
    """Sets what this family of models needs. A flag in `given` that says otherwise is refused."""

    def settle(name: str, value: object, reason: str) -> None:
        if name in given and getattr(args, name) != value:
            raise unsupported(name, f"on a CPU, {reason}")
        setattr(args, name, value)

    if role == "decode":
        settle("enable_chunked_prefill", False, "it lets a seeded request kill the decode engine")
    if model.is_hybrid or model.is_attention_free:
        settle("enable_prefix_caching", False, "a model with recurrent state has to run without a prefix cache")
    if _has_gdn(model):
        settle("dtype", "bfloat16", "gated delta nets run only in bfloat16")
    if args.kv_cache_dtype.startswith("fp8"):
        if not has_fp8():
            raise unsupported("kv_cache_dtype", "on a CPU, an fp8 KV cache needs AVX-512")
        settle("dtype", "bfloat16", "an fp8 KV cache works only with bfloat16")
    if model.use_mla:
        settle("max_num_seqs", 1, "vLLM's latent attention answers wrongly with more than one sequence in a batch")


class Requests:
    def __init__(self, config: Any) -> None:
        self._speculates = config.speculative_config is not None
        self._latent = config.model_config.use_mla
        self._shortest = _SHORTEST_GDN_PROMPT if _has_gdn(config.model_config) else 1

    def check(self, prompt: Prompt) -> None:
        if self._speculates and prompt.plan.sampling.get("temperature", 1) > 0:
            raise invalid("on a CPU, vLLM's speculation answers wrongly unless temperature is 0", "temperature")
        if len(prompt.token_ids) < self._shortest:
            raise invalid(f"on a CPU, this model needs a prompt of at least {self._shortest} tokens", "prompt")
        # Decode would compute the prompt's last position, with the kernel that one server uses only after it.
        if self._latent and prompt.plan.stateful:
            raise invalid(
                "on a CPU, vLLM's two kernels for latent attention disagree, so this model cannot take a seed, "
                "a presence or frequency penalty, bad words or a constraint"
            )
