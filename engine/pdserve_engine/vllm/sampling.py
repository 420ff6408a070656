"""Carries vLLM's sampling options through a plan: each that it defines, unless `denied` names it."""

from typing import Any

import msgspec
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from pdserve_engine.types import Job, Plan
from pdserve_engine.vllm import denied

# The plan has fields of its own for these options, since the worker acts on them.
PLANNED = ("n", "max_tokens", "min_tokens", "seed", "logprobs", "prompt_logprobs", "stop", "include_stop_str_in_output")
# No caller sets these options. They follow from the others, or say how the engine hands its output to us.
DERIVED = (
    "detokenize",
    "output_kind",
    "skip_clone",
    "flat_logprobs",
    "output_text_buffer_length",
    "skip_reading_prefix_cache",
)
# These options act alike whether a token is the prompt's or the answer's. Any other option makes a plan stateful,
# which is always correct, and only a little slower.
_STATELESS = {
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "logit_bias",
    "allowed_token_ids",
    "stop_token_ids",
    "ignore_eos",
    "logprob_token_ids",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "stream_interval",
    "watermarking",
    "extra_args",
}
_DEFAULTS = {
    name: default
    for name, default in msgspec.structs.asdict(SamplingParams()).items()
    if not name.startswith("_") and name not in (*PLANNED, *DERIVED)
}


def make_plan(params: SamplingParams, engine_keeps_state: bool) -> Plan:
    denied.check(params, denied.SAMPLING)
    denied.check_extra_args(params.extra_args or {})
    carried = {name: value for name, default in _DEFAULTS.items() if (value := getattr(params, name)) != default}
    seed = params.seed if params.temperature > 0 else None
    return Plan(
        n=params.n,
        max_tokens=params.max_tokens,
        min_tokens=params.min_tokens,
        seed=seed,
        stateful=engine_keeps_state or seed is not None or not carried.keys() <= _STATELESS,
        logprobs=-1 if params.logprob_token_ids else params.logprobs,
        prompt_logprobs=params.prompt_logprobs,
        stop=params.stop,
        include_stop=params.include_stop_str_in_output,
        sampling=msgspec.to_builtins(carried, str_keys=True),
    )


def constraint(plan: Plan) -> StructuredOutputsParams | None:
    return msgspec.convert(plan.sampling.get("structured_outputs"), StructuredOutputsParams | None)


def for_job(job: Job, **overrides: Any) -> SamplingParams:
    plan = job.prompt.plan
    fields = {
        **plan.sampling,
        "seed": job.seed,
        "max_tokens": job.max_tokens,
        "min_tokens": job.min_tokens,
        "logprobs": None if "logprob_token_ids" in plan.sampling else plan.logprobs,
        "prompt_logprobs": plan.prompt_logprobs,
        # Text, and so stop strings, are the pipeline's work.
        "detokenize": False,
        "output_kind": RequestOutputKind.DELTA.value,
        "skip_clone": True,
        **overrides,
        "extra_args": {**plan.sampling.get("extra_args", {}), **overrides.get("extra_args", {})} or None,
    }
    params = msgspec.convert(fields, SamplingParams, str_keys=True)
    params.seed = fields["seed"]  # The constructor reads -1 as "none", but seed + index may be -1.
    return params
