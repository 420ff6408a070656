"""Takes a lent prefill worker back: ends the answers that it generates, so that their routers resume them on decode."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

from prometheus_client import Counter

from pdserve_engine.errors import Kind, ServeError

# The resumes are short and mostly cached. They get this long to reach the engine before the long prompt does.
_HEAD_START_SECONDS = 0.05


class Lending:
    """The calls that do both legs on a prefill worker, each with the token gap that it allows."""

    def __init__(self, taken_back: Counter) -> None:
        self._taken_back = taken_back
        self._calls: dict[asyncio.Task[Any], float] = {}
        self._ended: set[asyncio.Task[Any]] = set()

    def __bool__(self) -> bool:
        return bool(self._calls)

    @contextlib.contextmanager
    def call(self, token_gap_seconds: float) -> Iterator[None]:
        task = asyncio.current_task()
        assert task
        self._calls[task] = token_gap_seconds
        try:
            yield
        except asyncio.CancelledError:
            if task in self._ended and not task.uncancel():
                raise ServeError(Kind.PREEMPTED, "the prefill worker is needed for prompts") from None
            raise
        finally:
            self._calls.pop(task, None)
            self._ended.discard(task)

    async def make_way(self, hold_up: float) -> None:
        """Ends the calls that do not allow a gap this long."""
        if ending := [task for task, gap in self._calls.items() if hold_up > gap]:
            for task in ending:
                del self._calls[task]
                self._ended.add(task)
                task.cancel()
            self._taken_back.inc(len(ending))
            await asyncio.sleep(_HEAD_START_SECONDS)
