"""Shortens the way from a prompt's text to its tokens, which are still those of vLLM's renderer."""

from contextvars import ContextVar
from typing import Any

from tokenizers import Tokenizer
from vllm.utils.async_utils import make_async

# For a text up to this long, the switch to vLLM's thread and back takes longer than tokenizing.
_SHORT_CHARACTERS = 1000

_IDS_ONLY = ContextVar("ids_only", default=False)
_with_offsets = Tokenizer.encode_batch


def _encode_batch(self: Tokenizer, *texts: Any, **options: Any) -> Any:
    """Skips the tokens' offsets unless they are wanted. Transformers always asks, at a quarter of the total cost."""
    return (Tokenizer.encode_batch_fast if _IDS_ONLY.get() else _with_offsets)(self, *texts, **options)


def hasten(renderer: Any) -> None:
    Tokenizer.encode_batch = _encode_batch
    theirs = renderer.tokenize_prompt_async

    def tokenize(prompt: Any, params: Any) -> Any:
        token = _IDS_ONLY.set(not params.return_token_offsets)
        try:
            return renderer.tokenize_prompt(prompt, params)
        finally:
            _IDS_ONLY.reset(token)

    on_thread = make_async(tokenize, executor=renderer._executor)
    # With few cores, a thread that starts after gRPC's finds no heap of its own left in glibc. On the main thread's,
    # which loading has fragmented, tokenizing takes 40% longer.
    renderer._executor.submit(int).result()

    async def tokenize_async(prompt: Any, params: Any) -> Any:
        if not isinstance(text := prompt.get("prompt"), str):
            return await theirs(prompt, params)
        return tokenize(prompt, params) if len(text) <= _SHORT_CHARACTERS else await on_thread(prompt, params)

    renderer.tokenize_prompt_async = tokenize_async
