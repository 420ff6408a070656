"""Kills, freezes and drains workers, one per role at a time, so that each role always has one left."""

import asyncio
import itertools
import random
import signal
from collections import Counter
from collections.abc import Sequence

from scripts.processes import Process, wait_until

_RESTARTING = ("kill worker", "kill engine", "drain")
_FREEZING = ("freeze worker", "freeze engine", "freeze all")


class Faults:
    def __init__(self, router: Process, lease_seconds: float, rng: random.Random) -> None:
        self.counts: Counter[str] = Counter()
        self._router = router
        self._lease_seconds = lease_seconds
        self._rng = rng
        # One request on two workers that fail back to back is taken for the cause, so faults start apart.
        self._apart = asyncio.Lock()

    async def run(self, role: str, workers: Sequence[Process], stop: asyncio.Event) -> None:
        """Only the first worker is ever restarted, so that a leak in the other has the whole run to show."""
        rng = self._rng
        for fault in itertools.cycle(rng.sample([*_RESTARTING, *_FREEZING], 6)):
            await asyncio.sleep(rng.uniform(2, 8))
            if stop.is_set():
                return
            worker = workers[0] if fault in _RESTARTING else rng.choice(workers)
            self.counts[f"{role}: {fault}"] += 1
            async with self._apart:
                self._start(fault, worker)
                await asyncio.sleep(rng.uniform(8, 12))
            if fault in _FREEZING:
                await asyncio.sleep(rng.choice([0, self._lease_seconds]))
                worker.signal(signal.SIGCONT)
            else:
                await asyncio.to_thread(worker.child.process.wait, 120)
                worker.restart()
            await asyncio.to_thread(self._rejoined, role, workers)

    def _start(self, fault: str, worker: Process) -> None:
        action, _, target = fault.partition(" ")
        worker.signal(
            {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "drain": signal.SIGTERM}[action], target or "worker"
        )

    def _rejoined(self, role: str, workers: Sequence[Process]) -> None:
        for worker in workers:
            worker.wait_ready()
        wait_until(lambda: self._router.metric("pdserve_workers", role=role) == len(workers), 60, "a worker to rejoin")
