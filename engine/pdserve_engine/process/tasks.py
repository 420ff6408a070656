"""Ways to own tasks and processes."""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import threading
from collections.abc import Coroutine, Iterator, Sequence
from typing import Any, TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")
U = TypeVar("U")


@contextlib.contextmanager
def _first_failure() -> Iterator[None]:
    try:
        yield
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__


async def together(work: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs the coroutines concurrently. The first failure cancels the rest, and is raised as it is."""
    if len(work) <= 1:
        return [await each for each in work]
    with _first_failure():
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in work]
    return [task.result() for task in tasks]


async def meanwhile(work: Coroutine[Any, Any, T], other: Coroutine[Any, Any, U]) -> tuple[T, U]:
    """As `together`, but `work` runs in the caller's own task, and `other` starts only once it has to wait."""
    with _first_failure():
        async with asyncio.TaskGroup() as group:
            task = group.create_task(other)
            result = await work
    return result, task.result()


def exit_with_parent() -> None:
    """Ends this process with its parent. An engine that outlived a killed worker would keep its GPU and KV port."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


class Background:
    """Tasks that outlive whoever started them, such as the clean-up after a cancelled request."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._done)
        return task

    def _done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("a background task failed", exc_info=error)

    async def close(self, grace: float = 0) -> None:
        """Gives the tasks `grace` seconds, then cancels the rest."""
        if self._tasks and grace:
            await asyncio.wait(self._tasks, timeout=grace)
        # With none left to wait for, this does not suspend, so finished work cannot be cancelled here.
        await asyncio.gather(*[task for task in self._tasks if task.cancel()], return_exceptions=True)

    async def __aenter__(self) -> "Background":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
