"""Sends prepared requests and conversations, at a fixed concurrency, at a Poisson rate or at given times."""

import asyncio
import contextlib
import gc
import itertools
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from pdserve.tools.bench.targets.target import BenchRecord, RequestFailed, Target
from pdserve.transport import net


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Lifts the limit on open sockets, and keeps old objects out of collections, whose pauses would be timed."""
    net.raise_limit()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@dataclass(frozen=True)
class ConversationScript:
    """The user's side of a conversation, which the target encodes before the clock starts."""

    opening: bytes
    """The first turn's request."""
    questions: Sequence[bytes]
    """The user's message of each later turn."""


CallerScript = bytes | ConversationScript
"""What one caller sends: a single encoded request, or a conversation."""


@dataclass(frozen=True)
class Sender:
    """Puts load on one target, and notes the times of each request."""

    target: Target
    timeout_seconds: float
    on_end: Callable[[], None] = lambda: None

    async def one(self, payload: bytes, record: BenchRecord) -> None:
        record.sent = time.perf_counter()
        try:
            async with asyncio.timeout(self.timeout_seconds):
                await self.target.send(payload, record)
        except RequestFailed as failure:
            record.failure = failure
        except TimeoutError:
            record.failure = RequestFailed("timeout", f"not finished after {self.timeout_seconds:g} s")
        record.ended = time.perf_counter()
        self.on_end()

    async def converse(self, script: CallerScript, records: list[BenchRecord]) -> None:
        """Sends each turn with the history so far, and adds its record. A failed turn ends the conversation."""
        payload, questions = (script, ()) if isinstance(script, bytes) else (script.opening, script.questions)
        for turn, question in enumerate([*questions, None]):
            records.append(record := BenchRecord(turn=turn, answer=[] if question else None))
            await self.one(payload, record)
            if record.failure or not question:
                return
            answer = self.target.encode_message({"role": "assistant", "content": "".join(record.answer or ())})
            payload, record.answer = self.target.extended(payload, [answer, question]), None

    async def at_concurrency(self, scripts: Sequence[CallerScript], concurrency: int) -> list[BenchRecord]:
        """Each of `concurrency` callers starts its next request or conversation as soon as its last has ended."""
        records: list[BenchRecord] = []
        waiting = iter(scripts)

        async def caller() -> None:
            for script in waiting:
                await self.converse(script, records)

        async with asyncio.TaskGroup() as group:
            for _ in range(min(concurrency, len(scripts))):
                group.create_task(caller())
        return records

    async def at_rate(self, scripts: Sequence[CallerScript], rate: float, rng: random.Random) -> list[BenchRecord]:
        """Starts the scripts as Poisson arrivals, at a mean of `rate` a second."""
        gaps = (rng.expovariate(rate) for _ in scripts)
        return await self.at_times(scripts, itertools.accumulate(gaps, initial=0.0))

    async def at_times(self, scripts: Iterable[CallerScript], seconds: Iterable[float]) -> list[BenchRecord]:
        """Starts each script at its time, however many are open. The next is taken only once this one has started."""
        records: list[BenchRecord] = []
        began = time.perf_counter()
        async with asyncio.TaskGroup() as group:
            for due, script in zip(seconds, scripts, strict=False):
                await asyncio.sleep(max(0, began + due - time.perf_counter()))
                group.create_task(self.converse(script, records))
                await asyncio.sleep(0)  # Lets this request go out before the next is built, which may be slow.
        return records
