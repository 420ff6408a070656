"""A worker that spans hosts. Its leader serves the requests, and all of its hosts exit when one is lost."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Awaitable, Callable
from multiprocessing.process import BaseProcess

import psutil
from prometheus_client import CollectorRegistry

from pdserve.telemetry import probes
from pdserve.transport import net
from pdserve.worker.config import WorkerConfig
from pdserve_engine.config import is_loopback
from pdserve_engine.process import followers
from pdserve_engine.protocol import Engine

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25


def _kill_descendants() -> None:
    """Kills every child process, since ranks that wait for a lost host do not end when asked."""
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def follower_host(config: WorkerConfig) -> str:
    """Where the leader listens. A worker behind a sidecar serves on loopback, and other hosts reach its KV host."""
    return config.engine.kv_host if is_loopback(config.host) else config.host


async def lead(config: WorkerConfig, worker: str, starting: Awaitable[Engine]) -> Engine:
    """Takes followers while the engine starts. From then on, the engine is dead once one of them is lost."""
    engine: Engine | None = None

    def lose(loss: str) -> None:
        logger.error("a host of this worker is lost", extra={"cause": loss})
        if engine:
            engine.fail()
        _kill_descendants()
        if not engine:  # The main thread is inside vLLM, waiting for that host.
            os._exit(1)

    address = (follower_host(config), config.follower_port)
    logger.info("waiting for the worker's other hosts", extra={"address": net.join(*address)})
    with contextlib.closing(followers.Leader(net.listen(*address), worker, lose)):
        engine = await starting
    return engine


class Follower:
    """A host that computes for a worker and serves no requests itself."""

    def __init__(self, config: WorkerConfig, leader: str, worker: str, start_ranks: Callable[[], BaseProcess]) -> None:
        self._config = config
        self._leader = leader
        self._worker = worker
        self._start_ranks = start_ranks
        self._ranks: BaseProcess | None = None
        self._loss = ""

    def _lose(self, loss: str) -> None:
        self._loss = loss

    def _unhealthy(self) -> str:
        return self._loss or ("this host's ranks have exited" if self._ranks and not self._ranks.is_alive() else "")

    def _unready(self) -> str:
        return self._unhealthy() or ("" if self._ranks else "waiting for the leader")

    async def run(self, stop: asyncio.Event) -> bool:
        """Runs this host's ranks until the worker ends. Returns whether it was asked to stop."""
        config = self._config
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(_kill_descendants)
            if config.metrics_port:
                routes = probes.routes(CollectorRegistry(), self._unhealthy, self._unready)
                stack.push_async_callback((await probes.listen_alone(routes, config.host, config.metrics_port)).cleanup)
            if await self._join(stop):
                self._ranks = self._start_ranks()
                await self._wait(stop.is_set)
                # The leader needs these ranks for as long as it drains.
                deadline = time.monotonic() + config.grace_seconds + config.engine.lease_seconds
                await self._wait(lambda: time.monotonic() > deadline)
            if not stop.is_set():
                logger.error("exiting", extra={"cause": self._unhealthy()})
            return stop.is_set()

    async def _join(self, stop: asyncio.Event) -> bool:
        port = self._config.follower_port
        logger.info("waiting for the leader", extra={"address": net.join(self._leader, port)})
        while not stop.is_set():
            if await asyncio.to_thread(followers.try_to_join, self._leader, port, self._worker, self._lose):
                logger.info("joined the leader")
                return True
            await asyncio.sleep(_POLL_SECONDS)
        return False

    async def _wait(self, done: Callable[[], bool]) -> None:
        while not (done() or self._unhealthy()):
            await asyncio.sleep(_POLL_SECONDS)
