"""Tells from a worker's log which stage of its start it is in."""

import re
from collections.abc import Sequence

FIRST = "starting"
# Each pattern is what vLLM logs as that stage begins. If a release rewords one, the stage before it lasts longer.
_STAGES = {
    "loading the tokenizer and the processor": "Resolved architecture",
    "starting the engine": "Initializing a V1 LLM engine",
    "fetching and loading the weights": "Starting to load model|Loading model from scratch",
    "measuring memory": "Loading weights took|Model loading took",
    "compiling the model": "for vLLM's torch.compile|Warming up model for the compilation",
    "setting up the KV cache": "KV cache size: ",
    "capturing CUDA graphs": "Capturing CUDA graphs",
    "warming up": r"init engine \(profile",
}


def latest(log: Sequence[str], before: str) -> str:
    """The last stage that begins in these lines. `before` is the one that was seen earlier."""
    begun = (stage for line in reversed(log) for stage, pattern in _STAGES.items() if re.search(pattern, line))
    return next(begun, before)
