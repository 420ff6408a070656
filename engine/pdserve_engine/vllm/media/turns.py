"""A request's turns at the worker's threads for media, and at its budgets of pixels."""

import asyncio
import contextlib
import contextvars
import os
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, NamedTuple

from vllm import envs

from pdserve_engine import progress
from pdserve_engine.budget import Budget, Claim, Claimant
from pdserve_engine.memory import MediaMemory
from pdserve_engine.vllm.compat import front

# Video threads are nice enough to let text go first, but not so nice that busy cores starve a video.
_VIDEO_NICENESS = 5
_VIDEO_THREADS = min(8, len(os.sched_getaffinity(0)))


class Pool(NamedTuple):
    """Some threads. Work waits for one in the budget, where tenants take turns, and not in the executor's queue."""

    executor: Executor
    budget: Budget


class Pools:
    """Videos have threads of their own, which give way, so that neither text nor a picture waits behind one."""

    def __init__(self, only_thread: Executor | None = None) -> None:
        videos = ThreadPoolExecutor(_VIDEO_THREADS, "video", initializer=os.nice, initargs=(_VIDEO_NICENESS,))
        self._videos = Pool(videos, Budget(_VIDEO_THREADS))
        self._others = Pool(front.media_threads(), Budget(envs.VLLM_MEDIA_LOADING_THREAD_COUNT))
        self.only = Pool(only_thread, Budget(1)) if only_thread else None
        """The one thread of a processor that is not known to be thread-safe."""

    def decoding(self, video: bool) -> Pool:
        return self._videos if video else self._others

    def processing(self, video: bool) -> Pool:
        return self.only or self.decoding(video)


class Turns:
    """A request takes what it needs in one order: room for processed pixels, room for decoded ones, and a thread."""

    def __init__(self, pools: Pools, memory: MediaMemory, claimant: Claimant) -> None:
        self.pools = pools
        self._memory = memory
        self._tenant = claimant.tenant
        self._running: set[asyncio.Future[Any]] = set()
        self._work = progress.Progress()
        """The progress of the request's threads alone, which the requests behind it follow."""
        self._kept: list[tuple[Budget, Claim]] = []
        self._ended = False
        self.keeps = False
        claimant.holding.callback(self._end)

    async def keep(self, processed: int, decoded: int = 0) -> None:
        """Waits for room for the pixels that the request keeps until its prefill is done. Only one call counts."""
        if self.keeps or not (processed or decoded):
            return
        self.keeps = True
        for budget, pixels in ((self._memory.processed, processed), (self._memory.decoded, decoded)):
            if pixels:
                self._kept.append((budget, await budget.take(self._tenant, pixels)))
        if self._ended:  # vLLM may still be loading one item when another has failed the request.
            self._end()

    @contextlib.asynccontextmanager
    async def decoding(self, pixels: int) -> AsyncIterator[None]:
        """Holds room for decoded pixels, which must not outlive the block."""
        if not pixels:
            yield
            return
        claim = await self._memory.decoded.take(self._tenant, pixels, self._work)
        try:
            yield
        except BaseException:
            self._give_back_later(self._memory.decoded, claim)
            raise
        self._memory.decoded.give_back(claim)

    async def run(self, pool: Pool, work: Callable[..., Any], *arguments: Any) -> Any:
        claim = await pool.budget.take(self._tenant, 1, self._work)
        context = contextvars.copy_context()
        context.run(progress.CURRENT.set, self._work)
        running = context.run(progress.run_on, pool.executor, work, *arguments)
        self._running.add(running)
        running.add_done_callback(self._running.discard)
        running.add_done_callback(lambda _: pool.budget.give_back(claim))
        with progress.following(self._work.reading):
            return await asyncio.shield(running)

    def _end(self) -> None:
        self._ended = True
        while self._kept:
            self._give_back_later(*self._kept.pop())

    def _give_back_later(self, budget: Budget, claim: Claim) -> None:
        """A thread cannot be cancelled, and has its pixels until it ends. The request does not wait for that."""
        if self._running:
            asyncio.gather(*self._running, return_exceptions=True).add_done_callback(lambda _: budget.give_back(claim))
        else:
            budget.give_back(claim)
