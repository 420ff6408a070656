"""Starts a request in the middle of its answer, in the state that vLLM's own preemption leaves it in.

Penalties, bad words and grammars tell the answer's tokens from the prompt's, and a seeded sampler counts its draws. So
the tokens that the caller already has become the request's output, not part of its prompt. Runs in the engine's
processes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.v1.request import Request

from pdserve_engine.vllm.compat import releases

# The key in a request's extra_args under which the adapter passes the tokens of the answer so far.
ANSWERED = "pdserve_answered"

# Each draw moves a CUDA generator on by this much. vLLM takes a draw back in the same way.
_OFFSET_PER_DRAW = 4


def _answered(sampling_params: Any) -> Sequence[int]:
    tokens: Sequence[int] = (getattr(sampling_params, "extra_args", None) or {}).get(ANSWERED, ())
    return tokens


def restore_output(request: Request) -> None:
    """Makes the answer so far the request's output. It must run before the scheduler has seen the request."""
    if tokens := _answered(request.sampling_params):
        request.append_output_token_ids(list(tokens))
        request.prefill_stats = None  # The stats cannot count more cached tokens than the prompt has.


def restore_grammar(manager: Any, request: Request) -> bool:
    """Takes a newly compiled grammar through the answer so far. Returns whether it allows that answer.

    Each token is shown as the request's last, since that is how a reasoning parser finds where the grammar starts.
    """
    tokens, so_far = _answered(request.sampling_params), request._all_token_ids
    del so_far[request.num_prompt_tokens :]
    allowed = True
    for token_id in tokens:
        so_far.append(token_id)
        allowed = allowed and manager.accept_tokens(request, [token_id])
    return allowed


def _skip_draws(generator: torch.Generator, draws: int, model: Any) -> None:
    if generator.device.type != "cpu":
        generator.set_offset(generator.get_offset() + _OFFSET_PER_DRAW * draws)
    elif model.use_fp64_gumbel:
        noise = torch.empty(model.get_vocab_size(), dtype=torch.float64)
        for _ in range(draws):
            noise.exponential_(generator=generator)
    else:
        torch.randint(0, 2**31, (draws,), generator=generator)


def teach_runner(model: Any) -> None:
    """Lets vLLM's first model runner start a request that has output already. The second runner can as it is."""
    if not releases.installed().first_runner:
        return
    from vllm.v1.worker import gpu_input_batch, gpu_model_runner

    class ContinuedState(gpu_input_batch.CachedRequestState):  # type: ignore[misc]
        def __post_init__(self) -> None:
            super().__post_init__()
            if tokens := _answered(self.sampling_params):
                self.output_token_ids.extend(tokens)
                if self.generator:
                    _skip_draws(self.generator, len(tokens), model)

    gpu_model_runner.CachedRequestState = ContinuedState
