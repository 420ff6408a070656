"""What an engine's KV cache keeps, and so what a hand-off has to cover.

Decode's first step computes the last position of its prompt. Full attention keeps every position, so that step may
repeat one that was loaded. A sliding window has by then dropped the oldest block that the step reads, and a recurrent
state cannot go back at all. Neither gives an error, only another answer. So for them a hand-off always stops short of
the end of decode's prompt: decode adds prefill's token to the prompt, or else prefill leaves the last token out.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from vllm.config import VllmConfig

from pdserve_engine.footprint import Footprint, KvGroup
from pdserve_engine.types import Job
from pdserve_engine.vllm.compat.decoded import TransferParams
from pdserve_engine.vllm.compat.front import CacheGroup

_KEEP_EVERY_POSITION = ("full_attention", "mla_attention")


def _media_end(job: Job) -> int:
    media = job.prompt.media
    places = [place for found in media.placeholders.values() for place in found] if media else []
    return max((place.offset + place.length for place in places), default=0)


def _kv_group(config: VllmConfig, group: CacheGroup) -> KvGroup:
    if group.kind in (*_KEEP_EVERY_POSITION, "sink_full_attention"):
        return KvGroup(group.block_size)
    if group.sliding_window:
        return KvGroup(group.block_size, window=group.sliding_window)
    if group.kind == "chunked_local_attention":
        return KvGroup(group.block_size, chunk=config.model_config.attention_chunk_size)
    if group.kind == "mamba":
        # Each draft token has a state of its own, and the prefix cache keeps the state of the last block's edge.
        cache = config.cache_config
        drafts = 0 if cache.use_replayssm else config.num_speculative_tokens
        return KvGroup(state_blocks=1 + drafts + bool(cache.enable_prefix_caching))
    return KvGroup(state_blocks=1)  # The kinds that vLLM has no name for are buffers that do not grow, such as rings.


def rank_sequences(config: VllmConfig) -> int:
    """How many jobs one rank runs at once."""
    scheduler = config.scheduler_config
    return int(scheduler.max_num_active_seqs or scheduler.max_num_seqs)


class KvCache:
    def __init__(self, config: VllmConfig, groups: Sequence[CacheGroup]) -> None:
        self._groups = [_kv_group(config, group) for group in groups] or [KvGroup(config.cache_config.block_size)]
        self._in_flight_tokens: int = config.max_in_flight_tokens
        self.keeps_every_position = all(group.kind in _KEEP_EVERY_POSITION for group in groups)
        self.recurrent = any(group.kind == "mamba" for group in groups)
        windows = {config.model_config.attention_chunk_size, *(group.sliding_window for group in groups)}
        self.windows: list[int] = sorted(filter(None, windows))
        self._block_size: int = config.cache_config.block_size
        # The connector drops this many tokens of a prompt by itself, unless the prompt is being scored.
        self._dropped: int = max(self.recurrent, config.num_prefill_lookahead_tokens - 1)

    def footprint(self, block_bytes: int) -> Footprint:
        return Footprint(self._groups, block_bytes, self._in_flight_tokens)

    def prefill_length(self, job: Job, samples: bool) -> int | None:
        """How many of the job's tokens prefill is given, or None if it gets all and there can be no hand-off.

        `samples` says whether the token that prefill samples can be the answer's first.
        """
        length = job.length
        scored = job.prompt.plan.prompt_logprobs is not None
        dropped = 0 if scored or length <= self._dropped else self._dropped
        short = int(not (self.keeps_every_position or samples or dropped))
        # A prompt that is cut inside a media item has positions that no model can number.
        if (short and scored) or length - dropped - short < max(1, _media_end(job)):
            return None
        return length - short

    def leaves_a_gap(self, params: Mapping[str, Any], job: Job) -> bool:
        """Whether the job's first step would read KV that was not handed over."""
        return not self.keeps_every_position and params["remote_num_tokens"] >= job.length

    def check(self, params: Mapping[str, Any], tokens: int) -> None:
        """Raises `ValueError` for unsafe parameters. The connector trusts them, and would die or hang on one."""
        try:
            parsed = msgspec.convert(params, TransferParams)
        except msgspec.ValidationError as error:
            raise ValueError(f"its transfer parameters are malformed: {error}") from error
        counts = [len(group) for group in parsed.remote_block_ids]
        if not any(counts) or parsed.remote_num_tokens > tokens:
            raise ValueError("it has no blocks, or more tokens than its prompt")
        needed = -(-parsed.remote_num_tokens // (self._block_size * parsed.dcp_size))
        if self.keeps_every_position and len(self._groups) == 1 and counts != [needed]:
            raise ValueError(f"its blocks do not match a prompt of {tokens} tokens")
