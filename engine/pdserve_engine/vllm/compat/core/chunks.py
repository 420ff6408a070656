"""Computes prompts in small chunks while other requests stream. Runs in the engine's process.

It sets vLLM's limit on each prompt's tokens in a step. A smaller budget for the whole step would not do: a prompt would
use it up, and no hand-off could start until that prompt was done.
"""

import math
from typing import Any

from vllm.v1.request import Request, RequestStatus

# The key in extra_args under which the adapter says how many prompt tokens a step may compute beside streams.
CHUNK_TOKENS = "pdserve_chunk_tokens"

# vLLM applies the limit to a stream's draft tokens too.
_LEAST_TOKENS = 64


class Chunks:
    """The prompts that an engine computes itself. They share the largest chunk that any of them names."""

    def __init__(self, config: Any, alignment: int) -> None:
        """`config` is vLLM's `SchedulerConfig`. A limit that is not above `alignment` would stop a prompt for good."""
        self._config = config
        self._configured: int = config.long_prefill_token_threshold
        self._least = max(_LEAST_TOKENS, alignment + 1)
        self._allowed: dict[Request, float] = {}
        self._places = math.inf
        """How many more prompts may start in this step."""

    def add(self, request: Request) -> None:
        tokens = (request.sampling_params.extra_args or {}).get(CHUNK_TOKENS, 0)
        whole_items = request.mm_features and self._config.disable_chunked_mm_input
        if self._config.enable_chunked_prefill:
            self._allowed[request] = math.inf if whole_items else tokens

    def limit_next_step(self, unfinished: int) -> None:
        """`unfinished` counts all of the engine's requests."""
        self._allowed = {
            request: tokens
            for request, tokens in self._allowed.items()
            if request.num_computed_tokens < request.num_prompt_tokens and not request.is_finished()
        }
        limit, chunk = self._configured, max(self._allowed.values(), default=0)
        self._places = math.inf
        if 0 < chunk < math.inf and unfinished > len(self._allowed):
            running = sum(request.status == RequestStatus.RUNNING for request in self._allowed)
            sharing = max(1, running, min(len(self._allowed), int(chunk) // self._least))
            each = max(self._least, int(chunk) // sharing)
            limit, self._places = min(each, limit or each), sharing - running
        self._config.long_prefill_token_threshold = limit

    def take_place(self, request: Request) -> bool:
        """Whether a waiting request may start in this step. It may not if the chunk cannot be shared further."""
        if request not in self._allowed:
            return True
        self._places -= 1
        return self._places >= 0
