"""Finds the part of a prompt that can be computed before all of its media is ready.

It is only a guess at the prompt's beginning, and needs no proof: the prompt gets its KV through the prefix cache, whose
hashes cover every token and item.
"""

import asyncio
import logging
import weakref
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from pdserve_engine.protocol import Early
from pdserve_engine.vllm.compat.processor import ItemOutput, ProcessorCall
from pdserve_engine.vllm.media.items import Items

logger = logging.getLogger(__name__)

# Text alone goes ahead only of an item that is slow. Items that are ready within the second time go together.
_SLOW_SECONDS, _TOGETHER_SECONDS = 0.05, 0.01
# Each start leaves the GPU idle for a few ms, in which it would compute about a tenth of this.
_LEAST_TOKENS = 1024
# The tokens just before an item may open it, and a model may look for the item after them.
_OPENING_TOKENS = 16

_SAMPLES: weakref.WeakKeyDictionary[Any, dict[str, Sequence[Any]]] = weakref.WeakKeyDictionary()
"""For each processor, how some item of each modality changed its prompt. That shows where the next one will start."""


def note_samples(call: ProcessorCall, items: Items) -> None:
    samples = _SAMPLES.setdefault(call.processor, {})
    for place, key in items.keys.items():
        if found := items.found.get(key):
            samples[place[0]] = found.identity.value[items.hash(place)].updates


class Beginning:
    def __init__(self, early: Early, call: ProcessorCall, items: Items, run: Callable[..., Awaitable[Any]]) -> None:
        self.advanced = asyncio.Event()
        """Set it when another item is ready."""
        self._early = early
        self._call = call
        self._items = items
        self._run = run

    async def follow(self) -> None:
        """Runs until it is cancelled."""
        waiting = asyncio.get_running_loop().call_later(_SLOW_SECONDS - _TOGETHER_SECONDS, self.advanced.set)
        try:
            while await self.advanced.wait():
                await asyncio.sleep(_TOGETHER_SECONDS)
                self.advanced.clear()
                await self.compute()
        except Exception:  # No request fails for its early start.
            logger.debug("a prompt's beginning could not be computed early", exc_info=True)
        finally:
            waiting.cancel()

    async def compute(self) -> None:
        items = self._items
        awaited = [place for place, key in items.keys.items() if key not in items.found]
        note_samples(self._call, items)
        samples = _SAMPLES[self._call.processor]
        if not (awaited and self._early.is_wanted() and all(kind in samples for kind, _ in awaited)):
            return
        guessed = {items.hash(place): ItemOutput(None, samples[place[0]]) for place in awaited}
        whole = await self._run(self._call.assemble, items.outputs() | guessed)
        ranges = whole["mm_placeholders"]
        end = min(ranges[kind][n].offset for kind, n in awaited)
        ready = {kind: some for kind, spans in ranges.items() if (some := [it for it in spans if it.offset < end])}
        end = max([end - _OPENING_TOKENS, *(span.offset + span.length for spans in ready.values() for span in spans)])
        if end - self._early.tokens >= _LEAST_TOKENS:
            media = items.for_engine(ready, end, self._early.tokens) if ready else None
            await self._early.compute(whole["prompt_token_ids"][:end], media)
