"""Runs many requests, a bounded number at a time."""

import asyncio
import contextvars
import itertools
import queue
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sized
from concurrent.futures import Executor, Future
from typing import TypeVar

from pdserve.client.answer import Answer
from pdserve.client.progress import Progress
from pdserve.client.requests import checked
from pdserve.contract.errors import Unreachable
from pdserve_engine.errors import ServeError
from pdserve_proto.v1 import inference_pb2 as pb

CONCURRENCY = 64

T = TypeVar("T")
R = TypeVar("R")
Result = Answer | ServeError
OnResult = Callable[[int, Result], object]
"""Is given each request's place in the order and its result, as soon as there is one."""


async def in_tasks(
    items: Iterable[T], work: Callable[[T], Awaitable[R]], ended: Callable[[T, R], None], concurrency: int
) -> None:
    """Takes an item only when there is room for it. The first exception cancels all work, and is raised as it is."""
    waiting = iter(items)

    async def take_turns(first: T) -> None:
        for item in itertools.chain([first], waiting):
            ended(item, await work(item))

    try:
        async with asyncio.TaskGroup() as tasks:
            for item in itertools.islice(waiting, concurrency):
                tasks.create_task(take_turns(item))
    except BaseExceptionGroup as group:
        raise group.exceptions[0] from None


def in_threads(
    items: Iterable[T], work: Callable[[T], R], ended: Callable[[T, R], None], concurrency: int, pool: Executor
) -> None:
    """Does what `in_tasks` does, with `work` in the pool. After an exception, the caller has to end that work."""
    waiting, running = iter(items), dict[Future[R], T]()
    finished = queue.SimpleQueue[Future[R]]()
    while True:
        for item in itertools.islice(waiting, concurrency - len(running)):
            running[future := pool.submit(contextvars.copy_context().run, work, item)] = item
            future.add_done_callback(finished.put)
        if not running:
            return
        future = finished.get()
        ended(running.pop(future), future.result())


class Results:
    """Hands out the requests of one `complete_many`, and keeps what comes of them."""

    def __init__(
        self, requests: Iterable[pb.GenerateRequest], concurrency: int, progress: bool, on_result: OnResult | None
    ) -> None:
        if concurrency < 1:
            raise ValueError("concurrency must be at least 1")
        self.progress = Progress(len(requests) if isinstance(requests, Sized) else None, progress)
        self._requests, self._on_result = requests, on_result
        self._results: dict[int, Result] = {}
        self._router_gone: Unreachable | None = None

    def to_send(self) -> Iterator[tuple[int, pb.GenerateRequest]]:
        """Once a request has waited for the router in vain, the unsent ones get its error instead of waiting too."""
        for item in enumerate(self._requests):
            checked(item[1], f"request {item[0]}")
            if self._router_gone:
                self.add(item, self._router_gone)
            else:
                yield item

    def add(self, item: tuple[int, pb.GenerateRequest], result: Result) -> None:
        if isinstance(result, ServeError):
            result.__traceback__ = result.__context__ = None  # Their frames would keep the request's media in memory.
        if isinstance(result, Unreachable):
            self._router_gone = result
        self._results[item[0]] = result
        self.progress.advance(failed=isinstance(result, ServeError))
        if self._on_result:
            self._on_result(item[0], result)

    def in_order(self) -> list[Result]:
        return [self._results[index] for index in range(len(self._results))]
