"""Carries vLLM's sampling options through a plan."""

import dataclasses
import secrets
from collections.abc import Mapping
from typing import Any

from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from pdserve_engine.types import Job, Plan

_CARRIED = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "stop_token_ids",
    "ignore_eos",
    "allowed_token_ids",
    "bad_words",
    "skip_special_tokens",
    "spaces_between_special_tokens",
)


def make_plan(params: SamplingParams, engine_keeps_state: bool, extras: Mapping[str, Any]) -> Plan:
    is_random = params.temperature > 0
    # Each of these tells the answer's tokens from the prompt's, or counts the draws made so far.
    replay = bool(
        engine_keeps_state
        or (is_random and params.seed is not None)
        or params.structured_outputs
        or params.presence_penalty
        or params.frequency_penalty
        or params.bad_words
    )
    seed = params.seed if is_random else None
    if replay and is_random and seed is None:
        seed = secrets.randbits(62)
    constraint = params.structured_outputs
    return Plan(
        n=params.n,
        max_tokens=params.max_tokens,
        min_tokens=params.min_tokens,
        seed=seed,
        replay=replay,
        logprobs=params.logprobs,
        prompt_logprobs=params.prompt_logprobs,
        stop=params.stop,
        include_stop=params.include_stop_str_in_output,
        engine={
            "sampling": {name: getattr(params, name) for name in _CARRIED},
            "logit_bias": list((params.logit_bias or {}).items()),
            "constraint": constraint
            and {f.name: getattr(constraint, f.name) for f in dataclasses.fields(constraint) if f.init},
            **extras,
        },
    )


def constraint(plan: Plan) -> StructuredOutputsParams | None:
    fields = plan.engine["constraint"]
    return StructuredOutputsParams(**fields) if fields else None


def for_job(job: Job, **overrides: Any) -> SamplingParams:
    plan = job.prompt.plan
    fields = {
        **plan.engine["sampling"],
        "logit_bias": dict(plan.engine["logit_bias"]) or None,
        "structured_outputs": constraint(plan),
        "seed": job.seed,
        "max_tokens": job.max_tokens,
        "min_tokens": job.min_tokens,
        "logprobs": plan.logprobs,
        "prompt_logprobs": plan.prompt_logprobs,
        # Text, and so stop strings, are the pipeline's work.
        "detokenize": False,
        "output_kind": RequestOutputKind.DELTA,
        "skip_clone": True,
    }
    params = SamplingParams(**fields | overrides)
    params.seed = (fields | overrides)["seed"]  # The constructor reads -1 as "none", but seed + index may be -1.
    return params
