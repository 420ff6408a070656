"""Shortens the way from a prompt's text to its checked tokens, which are still those of vLLM's renderer."""

import asyncio
import contextlib
from array import array
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any

import numpy as np
from tokenizers import Tokenizer

# For a text up to this long, the switch to vLLM's thread and back takes longer than tokenizing.
_SHORT_CHARACTERS = 1000
_MANY_IDS = 1000

_IDS_ONLY = ContextVar("ids_only", default=False)
_with_offsets = Tokenizer.encode_batch


def _encode_batch(self: Tokenizer, *texts: Any, **options: Any) -> Any:
    """Skips the tokens' offsets unless they are wanted. Transformers always asks, at a quarter of the total cost."""
    return (Tokenizer.encode_batch_fast if _IDS_ONLY.get() else _with_offsets)(self, *texts, **options)


def _check_extremes(validate: Callable[..., None]) -> Callable[..., None]:
    """vLLM checks only a prompt's least and greatest id, but walks it twice in Python to find them."""

    def instead(token_ids: Any, **named: Any) -> None:
        if len(token_ids) > _MANY_IDS:
            with contextlib.suppress(OverflowError, TypeError):  # vLLM names what is wrong with such ids.
                packed = np.asarray(array("I", token_ids))
                token_ids = [int(packed.min()), int(packed.max())]
        validate(token_ids, **named)

    return instead


def hasten(renderer: Any, shortcut: Callable[..., list[int] | None]) -> None:
    """`shortcut` takes the tokenizer's arguments. It returns the tokenizer's ids, or None to have that called."""
    Tokenizer.encode_batch = _encode_batch
    renderer.validate_token_ids = _check_extremes(renderer.validate_token_ids)
    theirs, long_way = renderer.tokenize_prompt_async, renderer._tokenize_prompt

    def tokenize_text(prompt: Any, params: Any) -> Any:
        if len(text := prompt["prompt"]) <= _SHORT_CHARACTERS or params.return_token_offsets:
            return long_way(prompt, params)
        ids = shortcut(text, **params.get_encode_kwargs())
        return long_way(prompt, params) if ids is None else {"prompt_token_ids": ids, **prompt}

    def tokenize(prompt: Any, params: Any) -> Any:
        token = _IDS_ONLY.set(not params.return_token_offsets)
        try:
            return renderer.tokenize_prompt(prompt, params)
        finally:
            _IDS_ONLY.reset(token)

    # With few cores, a thread that starts after gRPC's finds no heap of its own left in glibc. On the main thread's,
    # which loading has fragmented, tokenizing takes 40% longer.
    renderer._executor.submit(int).result()

    async def tokenize_async(prompt: Any, params: Any) -> Any:
        if not isinstance(text := prompt.get("prompt"), str):
            return await theirs(prompt, params)
        if len(text) <= _SHORT_CHARACTERS:
            return tokenize(prompt, params)
        return await asyncio.wrap_future(renderer._executor.submit(copy_context().run, tokenize, prompt, params))

    renderer.tokenize_prompt_async, renderer._tokenize_prompt = tokenize_async, tokenize_text
