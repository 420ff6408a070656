"""The deny-list: all that `vllm serve` takes in a request and we refuse. Every other option is carried."""

from collections.abc import Mapping
from typing import Any

from pdserve_engine.errors import invalid

_OWN_TRANSFER = "pdserve moves KV and media between its workers itself"
_NOT_RETURNED = "workers do not return what it asks for"
NO_STORE = "pdserve keeps no store of responses"

# The refused fields of a request in any dialect, each with its reason.
FIELDS = {
    "use_beam_search": "beams cannot be handed from prefill to decode",
    "prompt_embeds": "requests cannot carry embeddings",
    "kv_transfer_params": _OWN_TRANSFER,
    "ec_transfer_params": _OWN_TRANSFER,
    "routed_experts_prompt_start": _NOT_RETURNED,
    "return_weight_versions": _NOT_RETURNED,
    "enable_response_messages": _NOT_RETURNED,
    "background": NO_STORE,
    "previous_response_id": f"{NO_STORE}; send the earlier items in input",
}
# The refused fields of `SamplingParams`, each with its reason.
SAMPLING = {
    "routed_experts_prompt_start": _NOT_RETURNED,
    "prompt_logprob_token_ids": _NOT_RETURNED,
    "prompt_logprob_start": _NOT_RETURNED,
    "trace_decode_token_ids": "a trace cannot be handed from prefill to decode",
}


def check(options: Any, refused: Mapping[str, str]) -> None:
    for name, reason in refused.items():
        if getattr(options, name, None):
            raise invalid(f"{name} is not supported: {reason}", name)


def check_extra_args(extra_args: Mapping[str, Any]) -> None:
    """Refuses a caller's `vllm_xargs` that use the keys by which hand-offs and resumes instruct the engine."""
    for name in extra_args:
        if name.endswith("_transfer_params") or name.startswith("pdserve_"):
            raise invalid(f"vllm_xargs cannot have the key {name[:100]!r}: pdserve sets it", "vllm_xargs")
