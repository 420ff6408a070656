"""Threads for work on a disk that may hang."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_STUCK_SECONDS = 2


class Threads:
    """A pool of threads. Unlike an executor, it does not keep its process from exiting, and tells when it is stuck."""

    def __init__(self, count: int, name: str) -> None:
        self.count = count
        self._queue: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._open: set[Future[Any]] = set()
        self._progress_at = time.monotonic()
        for _ in range(count):
            threading.Thread(target=self._run, name=name, daemon=True).start()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        if not self._open:
            self.note_progress()
        self._open.add(future := Future[T]())
        self._queue.put((future, work))
        return future

    @property
    def waiting(self) -> int:
        """The number of submitted calls that have not ended."""
        return len(self._open)

    def note_progress(self) -> None:
        self._progress_at = time.monotonic()

    def is_stuck(self) -> bool:
        """Whether the threads have had work for a while, and none of it has advanced."""
        return bool(self._open) and time.monotonic() - self._progress_at > _STUCK_SECONDS

    def _run(self) -> None:
        while True:
            self._do(*self._queue.get())

    def _do(self, future: Future[Any], work: Callable[[], Any]) -> None:
        with contextlib.ExitStack() as afterwards:
            afterwards.callback(self._open.discard, future)
            afterwards.callback(self.note_progress)
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except Exception as error:  # noqa: BLE001  Raised again where the result is read.
                    future.set_exception(error)
