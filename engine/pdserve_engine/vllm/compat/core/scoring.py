"""Computes a prompt's logprobs a slice at a time. Runs in the engine's processes.

vLLM's first model runner holds several copies of the logits of all the tokens in a step, and keeps no memory free for
them. The second runner works in slices already.
"""

from collections.abc import Mapping
from typing import Any

from pdserve_engine.vllm.compat import releases

# A slice takes up to 17 bytes for each of its tokens and each word of the vocabulary.
_SLICE_TOKENS = 128


def teach_runner() -> None:
    if not releases.installed().first_runner:
        return
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    score = GPUModelRunner._get_prompt_logprobs_dict

    def in_slices(runner: Any, hidden_states: Any, scheduled: Mapping[str, int]) -> dict[str, Any]:
        """Shows vLLM each slice as if it were a step of a prompt that is computed in chunks."""
        finished: dict[str, Any] = {}
        for request_id in [each for each in runner.num_prompt_logprobs if each in scheduled]:
            request = runner.requests[request_id]
            computed, count = request.num_computed_tokens, scheduled[request_id]
            for done in range(0, count, _SLICE_TOKENS):
                request.num_computed_tokens = computed + done
                finished |= score(runner, hidden_states[done:], {request_id: min(_SLICE_TOKENS, count - done)})
            request.num_computed_tokens = computed
        return finished

    GPUModelRunner._get_prompt_logprobs_dict = in_slices
