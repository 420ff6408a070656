"""Remembers the hashes of KV blocks, which vLLM works out for a prompt's whole history. Runs in the engine's process.

vLLM's own hasher names each span of many blocks as if it were one block. That name covers all that the blocks' hashes
depend on, since a media item's hash settles its length. So they can be kept under it.
"""

import threading
from collections.abc import Callable
from typing import Any

from cachetools import LRUCache
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.kv_cache_utils import get_request_block_hasher
from vllm.v1.engine import core

_SPAN_BLOCKS = 64
# A span's hashes take about 5 KB, so this is 40 MB. With blocks of 16 tokens, it covers eight million tokens.
_MOST_SPANS = 8192

# The key in extra_args under which the adapter gives the name and the digest of a request's LoRA adapter.
ADAPTER = "pdserve_adapter"

COUNTS = {"hit": 0, "miss": 0}
"""How many blocks in whole spans were remembered, and how many were not."""


def remembering_hasher(block_size: int, hash_function: Any, *rest: Any) -> Callable[[Any], list[bytes]]:
    """Replaces vLLM's `get_request_block_hasher`. The hasher gives the hashes that a request does not have yet."""
    hash_blocks = get_request_block_hasher(block_size, hash_function, *rest)
    name_spans = get_request_block_hasher(block_size * _SPAN_BLOCKS, sha256, *rest)
    spans: LRUCache[bytes, list[bytes]] = LRUCache(_MOST_SPANS)
    lock = threading.Lock()

    def hasher(request: Any) -> list[bytes]:
        hashes: list[bytes] = request.block_hashes
        if hashes or not (names := name_spans(request)):
            return list(hash_blocks(request))
        with lock:
            for name in names:
                if name not in spans:
                    break
                hashes += spans[name]
        known = len(hashes) // _SPAN_BLOCKS
        every = hashes + hash_blocks(request)  # vLLM goes on from the hashes that the request has.
        hashes.clear()
        with lock:
            COUNTS["hit"] += known * _SPAN_BLOCKS
            COUNTS["miss"] += (len(names) - known) * _SPAN_BLOCKS
            for number in range(known, len(names)):
                spans[names[number]] = every[number * _SPAN_BLOCKS : (number + 1) * _SPAN_BLOCKS]
        return list(every)

    return hasher


def _adapter_keys(request: Any) -> list[tuple[str, ...]]:
    """vLLM would hash an adapter's path, which differs between workers, and stays the same when its weights change."""
    return [("lora", *request.sampling_params.extra_args[ADAPTER])] if request.lora_request else []


def take_over() -> None:
    """Installs our hashing. Call it while the engine's core builds its scheduler, which comes before its hasher."""
    core.get_request_block_hasher = remembering_hasher
    kv_cache_utils._gen_lora_extra_hash_keys = _adapter_keys
