"""The CPU time of a stack's processes."""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Mapping

import psutil

from pdserve.cli.up.children import Child

ENGINE = "/engine"
"""The suffix of the name under which a child's engine cores and their model workers are counted."""

_ENGINE_TITLES = ("VLLM::EngineCore", "VLLM::Worker")
_CPUCLOCK_SCHED = 2


def cpu_seconds(pid: int) -> float:
    """The CPU time of all a process's threads, by `clock_getcpuclockid`'s clock. /proc counts in ticks of 10 ms."""
    return time.clock_gettime(~pid << 3 | _CPUCLOCK_SCHED)


class Meter:
    """Counts CPU time from its creation. A child's helpers count with the child, and its engine cores apart."""

    def __init__(self, children: Iterable[Child]) -> None:
        self._names: dict[int, str] = {}
        for child in children:
            parent = psutil.Process(child.process.pid)
            for process in (parent, *parent.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    is_engine = " ".join(process.cmdline()).startswith(_ENGINE_TITLES)
                    self._names[process.pid] = child.name + ENGINE * is_engine
        self._before = self._read()
        self._started = time.perf_counter()

    def _read(self) -> dict[int, float]:
        readings = {}
        for pid in self._names:
            with contextlib.suppress(OSError):
                readings[pid] = cpu_seconds(pid)
        return readings

    def seconds(self) -> dict[str, float]:
        used: dict[str, float] = {}
        for pid, now in self._read().items():
            used[self._names[pid]] = used.get(self._names[pid], 0) + now - self._before[pid]
        return used

    def cores(self) -> float:
        return sum(self.seconds().values()) / (time.perf_counter() - self._started)


def outside_engines(seconds: Mapping[str, float]) -> float:
    return sum(used for name, used in seconds.items() if not name.endswith(ENGINE))


async def busy_cores(children: Iterable[Child], seconds: float) -> float:
    meter = Meter(children)
    await asyncio.sleep(seconds)
    return meter.cores()
