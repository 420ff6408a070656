"""Kills, freezes, drains, sickens and cuts off workers, and freezes routers. Faults of each role and of the routers
overlap freely."""

import asyncio
import itertools
import random
import signal
from collections import Counter
from collections.abc import Sequence

import aiohttp

from scripts.chaos.sick_worker import AILMENTS, KILLS
from scripts.chaos.stack import Stack
from scripts.processes import Process, wait_until
from scripts.relay import DIRECTIONS

_SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "drain": signal.SIGTERM}
_FAULTS = ("kill worker", "drain worker", "freeze all")
# These faults need an engine that has a process of its own.
_ENGINE_FAULTS = ("kill engine", "freeze engine", "freeze worker")
# The second of two freezes comes before a router can have noticed the first.
_FREEZES_APART_SECONDS = 1.5


class Faults:
    def __init__(self, stack: Stack, rng: random.Random, stop: asyncio.Event) -> None:
        self.counts: Counter[str] = Counter()
        self._stack = stack
        self._rng = rng
        self._stop = stop

    async def _next(self) -> bool:
        await asyncio.sleep(self._rng.uniform(2, 8))
        return not self._stop.is_set()

    async def on_workers(self, role: str, workers: Sequence[Process]) -> None:
        """Disturbs a role's workers, always sparing one. The last is never restarted, so that a leak shows in it."""
        rng, faults = self._rng, [*_FAULTS, *_ENGINE_FAULTS * self._stack.real]
        rounds = [(fault, count) for fault in (*faults, *AILMENTS[role]) for count in range(1, len(workers))]
        rounds += [(direction, 1) for direction in DIRECTIONS]
        for fault, count in itertools.cycle(rng.sample(rounds, len(rounds))):
            if not await self._next():
                return
            freezes = fault.startswith("freeze")
            apart = _FREEZES_APART_SECONDS if fault in ("freeze all", "freeze worker") else 0
            victims = rng.sample(workers if freezes or fault in AILMENTS[role] else workers[:-1], count)
            self.counts[f"{role}: {'cut ' * (fault in DIRECTIONS)}{fault}" + " (two)" * (count > 1)] += 1
            if fault in DIRECTIONS:
                self._stack.relays[role].cut(fault)
                await self._last_a_while()
                self._stack.relays[role].mend()
            elif fault in AILMENTS[role]:
                await asyncio.gather(*(self._sicken(fault, each) for each in victims))
            else:
                await asyncio.gather(*(self._suffer(fault, each, apart * n) for n, each in enumerate(victims)))
            await asyncio.to_thread(self._rejoined, role, workers)

    async def _last_a_while(self) -> None:
        await asyncio.sleep(self._rng.uniform(8, 12) + self._rng.choice([0, self._stack.lease_seconds]))

    async def _sicken(self, ailment: str, worker: Process) -> None:
        self._stack.ailments[worker].write_text(ailment)
        await self._last_a_while()
        self._stack.ailments[worker].write_text("")

    async def _suffer(self, fault: str, worker: Process, delay: float) -> None:
        action, target = fault.split()
        if delay:
            await asyncio.sleep(delay)
        worker.signal(_SIGNALS[action], target)
        if action == "freeze":
            await self._last_a_while()
            worker.signal(signal.SIGCONT)
        else:
            await asyncio.to_thread(worker.child.process.wait, 120)
            worker.restart()

    async def on_routers(self) -> None:
        """Freezes routers for longer than their worker timeout. None is killed, which loses requests by design."""
        while await self._next() and await self._next() and await self._next():
            router = self._rng.choice(self._stack.routers)
            self.counts["router: freeze"] += 1
            router.signal(signal.SIGSTOP)
            await asyncio.sleep(self._stack.worker_timeout_seconds + 0.5)
            router.signal(signal.SIGCONT)

    async def send_killer(self, session: aiohttp.ClientSession, role: str) -> bool:
        """Sends a request that kills each worker that does the role's leg. Returns whether it was stopped."""

        async def ask() -> str:
            body = {"prompt": "Hello", "max_tokens": 8, "ignore_eos": True, "stop": [KILLS[role]]}
            async with session.post(self._rng.choice(self._stack.routers).url + "/v1/completions", json=body) as reply:
                return await reply.text()

        asking, answered = asyncio.create_task(ask()), False
        while not answered:
            answered = bool((await asyncio.wait([asking], timeout=0.5))[0])
            for worker in (each for each in self._stack.workers if not each.child.alive):
                self.counts[f"{role}: killed by a request"] += 1
                worker.restart()
        for each in self._stack.roles.items():
            await asyncio.to_thread(self._rejoined, *each)
        if not (stopped := "workers died while serving this request" in asking.result()):
            print(f"a request that kills {role} workers got {asking.result()}, which fails the run")
        return stopped

    def _rejoined(self, role: str, workers: Sequence[Process]) -> None:
        def everywhere() -> bool:
            try:
                return all(each.metric("pdserve_workers", role=role) == len(workers) for each in self._stack.routers)
            except TimeoutError:  # That router is frozen.
                return False

        for worker in workers:
            worker.wait_ready()
        wait_until(everywhere, 200, "a worker to rejoin")
