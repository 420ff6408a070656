"""Refuses a recording whose end the model would not hear.

Many processors cut a recording to a window and say nothing, and no setting that all of them share gives its length.
So the processor is tried on two noises that differ only at their ends.
"""

import bisect
import logging
import math
import threading
from dataclasses import dataclass, replace

import numpy as np
from cachetools import LRUCache
from vllm.multimodal.inputs import nested_tensors_equal

from pdserve_engine.vllm.compat.processor import ProcessorCall

logger = logging.getLogger(__name__)

_RATE = 16000
# The two noises differ for this long. Processors round a length down to their own frames, which are shorter.
_END_SECONDS = 0.25
_REMEMBERED = 64


@dataclass
class _Known:
    heard: float = 0
    """The longest recording that is known to be heard whole."""
    is_all: bool = False


class Hearing:
    def __init__(self) -> None:
        self._known: LRUCache[str, _Known] = LRUCache(_REMEMBERED)
        self._lock = threading.Lock()

    def window(self, call: ProcessorCall, seconds: float) -> float | None:
        """How many seconds the model hears of a recording, or None if it hears all. It blocks."""
        # With this option the processor would ask for a video too.
        options = {name: value for name, value in call.processor_options.items() if name != "use_audio_in_video"}
        call = replace(call, processor_options=options)
        with self._lock:
            known = self._known.setdefault(repr(options), _Known())
        if seconds > known.heard + _END_SECONDS and not known.is_all:
            whole = math.ceil(seconds)
            # The second try keeps a processor that only drops a short last chunk from passing for one with a window.
            if _hears(call, whole) or _hears(call, whole + 1):
                known.heard = max(known.heard, whole)
            else:
                known.heard = bisect.bisect(range(1, whole), False, key=lambda length: not _hears(call, length))
                known.is_all = True
        return known.heard if known.heard and seconds > known.heard + _END_SECONDS else None


def _hears(call: ProcessorCall, seconds: int) -> bool:
    noise, end = np.random.default_rng(0).random(seconds * _RATE, np.float32) - 0.5, int(_END_SECONDS * _RATE)
    # The same samples backwards leave the loudness as it is, by which a processor may scale the whole.
    other = np.concatenate([noise[:-end], noise[-end:][::-1]])
    try:
        first, second = (call.tensors("audio", (wave, _RATE)) for wave in (noise, other))
    except Exception:  # A processor that refuses a length will tell the caller so itself.
        logger.debug("the processor could not be tried on %d s of noise", seconds, exc_info=True)
        return True
    return not nested_tensors_equal(first, second)
