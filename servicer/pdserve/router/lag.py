"""Tells when the router itself is too far behind to take more requests."""

import asyncio
import logging
import statistics
import time
from collections import deque

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 0.1
_LOOKS = 7
_BEHIND_SECONDS = 0.15


class Lag:
    """How late the event loop runs a timer. It is a median, so that one stall or one burst does not count."""

    def __init__(self) -> None:
        self.seconds = 0.0

    @property
    def behind(self) -> bool:
        return self.seconds > _BEHIND_SECONDS

    async def watch(self) -> None:
        delays = deque([0.0] * _LOOKS, maxlen=_LOOKS)
        while True:
            due = time.monotonic() + _LOOK_SECONDS
            await asyncio.sleep(_LOOK_SECONDS)
            delays.append(max(0, time.monotonic() - due))
            was_behind, self.seconds = self.behind, statistics.median(delays)
            if self.behind and not was_behind:
                logger.warning("the router is behind, and turns new requests away; add routers")
