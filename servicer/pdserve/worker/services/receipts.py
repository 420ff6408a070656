"""Keeps a decode worker from sending messages faster than its router reads them."""

import asyncio

from pdserve.runtime import clock

_MESSAGES_PER_RECEIPT = 8
_LATE_SECONDS = 0.05


class Receipts:
    """While receipts come late, each message waits for the last one's receipt, and the tokens are joined meanwhile.

    gRPC alone would buffer megabytes of steps, which a router could only read one by one, ever further behind.
    """

    def __init__(self) -> None:
        self._offered = False
        self._ended = False
        self._unasked = 0
        self._asked_at = 0.0
        self._came_late = False
        self._answered = asyncio.Event()
        self._answered.set()

    def begin(self) -> None:
        """Notes that the router has said that it sends receipts."""
        self._offered = True

    def end(self) -> None:
        """Notes that the router can send no more receipts."""
        self._ended = True
        self._answered.set()

    def ask(self) -> bool:
        """Call it for each message. Returns whether the message is to ask for a receipt."""
        self._unasked += 1
        is_due = self._came_late or self._unasked >= _MESSAGES_PER_RECEIPT
        if not (is_due and self._offered and self._answered.is_set()) or self._ended:
            return False
        self._unasked, self._asked_at = 0, clock.now()
        self._answered.clear()
        return True

    def take(self) -> None:
        self._came_late = self._is_late()
        self._answered.set()

    async def wait_if_behind(self) -> None:
        if self._came_late or self._is_late():
            await self._answered.wait()

    def _is_late(self) -> bool:
        return clock.now() - self._asked_at > _LATE_SECONDS
