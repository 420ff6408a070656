"""Sends prepared requests, at a fixed concurrency or at a Poisson rate."""

import asyncio
import contextlib
import gc
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from pdserve import net
from pdserve.bench.target import RequestFailed, Target, Trace


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Lifts the limit on open sockets, and keeps old objects out of collections, whose pauses would be timed."""
    net.allow_many_sockets()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@dataclass(frozen=True)
class Sender:
    target: Target
    timeout_seconds: float
    on_end: Callable[[], None] = lambda: None

    async def one(self, payload: bytes, trace: Trace) -> None:
        trace.sent = time.perf_counter()
        try:
            async with asyncio.timeout(self.timeout_seconds):
                await self.target.send(payload, trace)
        except RequestFailed as failure:
            trace.failure = failure
        except TimeoutError:
            trace.failure = RequestFailed("timeout", f"not finished after {self.timeout_seconds:g} s")
        trace.ended = time.perf_counter()
        self.on_end()

    async def at_concurrency(self, payloads: Sequence[bytes], concurrency: int) -> list[Trace]:
        """Each of `concurrency` callers sends its next request as soon as its last has ended."""
        traces = [Trace() for _ in payloads]
        waiting = zip(payloads, traces, strict=True)

        async def caller() -> None:
            for payload, trace in waiting:
                await self.one(payload, trace)

        async with asyncio.TaskGroup() as group:
            for _ in range(min(concurrency, len(payloads))):
                group.create_task(caller())
        return traces

    async def at_rate(self, payloads: Sequence[bytes], rate: float, rng: random.Random) -> list[Trace]:
        """Requests go out on their schedule, however many are still open."""
        traces, due = [Trace() for _ in payloads], time.perf_counter()
        async with asyncio.TaskGroup() as group:
            for payload, trace in zip(payloads, traces, strict=True):
                await asyncio.sleep(max(0, due - time.perf_counter()))
                group.create_task(self.one(payload, trace))
                due += rng.expovariate(rate)
        return traces
