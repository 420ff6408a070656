"""Tells when the router itself is too far behind to take more requests."""

import asyncio
import logging
import statistics
import time
from collections import deque

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 0.1
_LOOKS = 7
_BEHIND_SECONDS = 0.25
# With so few requests, a router that lags is short of CPU for some other reason, and refusing more would not help.
_FEW_REQUESTS = 128


class Lag:
    """How late the event loop runs a timer. It is a median, so that one stall or one burst does not count."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._warned = False

    def turns_away(self, open_requests: int) -> bool:
        is_behind = self.seconds > _BEHIND_SECONDS and open_requests > _FEW_REQUESTS
        if is_behind and not self._warned:
            logger.warning("the router is behind, and turns new requests away; add routers")
            self._warned = True
        return is_behind

    async def watch(self) -> None:
        delays = deque([0.0] * _LOOKS, maxlen=_LOOKS)
        while True:
            due = time.monotonic() + _LOOK_SECONDS
            await asyncio.sleep(_LOOK_SECONDS)
            delays.append(max(0, time.monotonic() - due))
            self.seconds = statistics.median(delays)
            self._warned &= self.seconds > _BEHIND_SECONDS
