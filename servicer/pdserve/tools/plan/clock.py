"""An event loop whose clock jumps to the next timer, so that a run takes no longer than its computing."""

import asyncio
import contextvars
import selectors
from collections.abc import Coroutine
from typing import Any, TypeVar

from pdserve.runtime import clock

T = TypeVar("T")


class _Skipping(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[Any]:
        assert timeout is not None, "every task waits for another"
        self.now += timeout
        return []


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._skipping = _Skipping()
        super().__init__(self._skipping)

    def time(self) -> float:
        return self._skipping.now


def run(main: Coroutine[Any, Any, T]) -> T:
    """Runs `main` on the virtual clock, which starts at 0 and drives both the loop's timers and `clock.now`."""
    with asyncio.Runner(loop_factory=_Loop) as runner:
        context = contextvars.copy_context()
        context.run(clock.SOURCE.set, runner.get_loop().time)
        return runner.run(main, context=context)
