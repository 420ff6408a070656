"""How the code that serves a call shows that the call is advancing, so that slow work is not taken for a hang.

Work on a thread needs only `run_on`, and a wait for such work only `waiting`. Outside a call, these record nothing.
"""

import asyncio
import contextlib
import contextvars
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from typing import Any, TypeVar

T = TypeVar("T")

# One piece of work that has taken this much CPU time is taken for an endless loop.
_MOST_CPU_SECONDS = 600
# A blocked thread that only polls stays below this between two readings.
_CPU_STEP_SECONDS = 0.05


class Progress:
    """One call's signs of life."""

    def __init__(self) -> None:
        self.marks = 0
        self.gauges: list[Callable[[], object]] = []

    def reading(self) -> object:
        """A value that changes whenever the call has advanced."""
        return self.marks, [gauge() for gauge in self.gauges[:]]


CURRENT: contextvars.ContextVar[Progress | None] = contextvars.ContextVar("progress", default=None)


def current() -> Progress:
    return CURRENT.get() or Progress()


def mark() -> None:
    """Says that the call has advanced."""
    current().marks += 1


@contextlib.contextmanager
def following(gauge: Callable[[], object]) -> Iterator[None]:
    """Within the block, the call advances whenever the gauge's value changes."""
    call = current()
    call.gauges.append(gauge)
    try:
        yield
    finally:
        call.gauges.remove(gauge)
        call.marks += 1


def excused(seconds: float = math.inf) -> contextlib.AbstractContextManager[None]:
    """Counts the call as advancing for `seconds`, in a block that has a time limit of its own, such as a download."""
    end = time.monotonic() + seconds
    return following(lambda: min(time.monotonic(), end))


class _Threads:
    """The CPU time of all the work that `run_on` has started."""

    def __init__(self) -> None:
        self.finished_seconds = 0.0
        self.running: set[Callable[[], float]] = set()

    def steps(self) -> float:
        return (self.finished_seconds + sum(seconds() for seconds in self.running.copy())) // _CPU_STEP_SECONDS


_THREADS = _Threads()


def waiting() -> contextlib.AbstractContextManager[None]:
    """Within the block, the call waits for other calls' work on threads, and advances while any of that does."""
    return following(_THREADS.steps)


def run_on(executor: Executor | None, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
    """Runs the work on a thread. The call waits its turn for one, and then advances while that thread computes."""
    (queued := current().gauges).append(_THREADS.steps)

    def run() -> T:
        clock, started = time.pthread_getcpuclockid(threading.get_ident()), time.thread_time()

        def seconds() -> float:
            return min(time.clock_gettime(clock) - started, _MOST_CPU_SECONDS)

        queued.remove(_THREADS.steps)
        _THREADS.running.add(seconds)
        try:
            with following(lambda: seconds() // _CPU_STEP_SECONDS):
                return work(*arguments)
        finally:
            _THREADS.running.remove(seconds)
            _THREADS.finished_seconds += seconds()

    return asyncio.get_running_loop().run_in_executor(executor, contextvars.copy_context().run, run)
