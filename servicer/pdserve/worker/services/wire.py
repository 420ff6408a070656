"""Writes the engine's values as the contract's messages."""

from collections.abc import Sequence

from pdserve.runtime.time_slice import pace
from pdserve_engine.text.pipeline import Delta, Logprobs, Pipeline
from pdserve_engine.types import Output, Prompt
from pdserve_proto.v1 import inference_pb2 as pb

_FINISH = {
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
    "repetition": pb.FINISH_REASON_REPETITION,
}


def _logprobs(entry: Logprobs, alternatives: int) -> pb.TokenLogprobs:
    row = [
        pb.Logprob(token_id=candidate.token_id, text=text, logprob=candidate.logprob, rank=candidate.rank)
        for candidate, text in zip(entry.row, entry.texts, strict=True)
    ]
    # The chosen token loses a tie: if it were among the likeliest, the row would be one shorter.
    ranked = sorted((each for each in (*row[1:], row[0]) if each.rank), key=lambda each: each.rank)
    return pb.TokenLogprobs(chosen=row[0], top=ranked if alternatives < 0 else ranked[:alternatives])


async def prompt_info(
    prompt: Prompt, first: Output, pipeline: Pipeline, token_ids: Sequence[int] = ()
) -> pb.PromptInfo:
    """Describes a prompt. `token_ids` may be its ids in another message's field, which is far faster to copy."""
    info = pb.PromptInfo(
        token_ids=token_ids or prompt.token_ids,
        echo=prompt.echo,
        reply_json=prompt.reply,
        ignored_fields=prompt.ignored,
        cached_tokens=first.cached_tokens,
        created_cache_tokens=first.created_cache_tokens,
    )
    if (alternatives := prompt.plan.prompt_logprobs) is not None:
        for position, entry in enumerate(pipeline.prompt_logprobs(prompt.token_ids, first.prompt_rows)):
            if position % 16 == 0:  # A long prompt takes seconds.
                await pace()
            info.logprobs.append(_logprobs(entry, alternatives))
    return info


def fill_delta(target: pb.ChoiceDelta, index: int, delta: Delta, prompt: Prompt, pipeline: Pipeline) -> None:
    """Writes a delta into `target`. It runs for every token, so it touches only the fields that are set."""
    target.token_ids.extend(delta.token_ids)
    target.text = delta.text
    if index:
        target.index = index
    if delta.reasoning:
        target.reasoning = delta.reasoning
    for call in delta.tool_calls:
        target.tool_calls.add(index=call.index, id=call.id, name=call.name, arguments=call.arguments)
    for entry in delta.logprobs:
        target.logprobs.append(_logprobs(entry, prompt.plan.logprobs or 0))
    if delta.finish:
        target.finish_reason = _FINISH[delta.finish]
        if isinstance(delta.stop_reason, str):
            target.stop_string = delta.stop_reason
        elif delta.stop_reason is not None:
            target.stop_token_id = delta.stop_reason
        target.usage.prompt_tokens = len(prompt.token_ids)
        target.usage.completion_tokens = len(pipeline.token_ids)
        if (reasoning_tokens := pipeline.reasoning_tokens()) is not None:
            target.usage.reasoning_tokens = reasoning_tokens
