"""Tells every worker which worker holds a media id's new file, and warns other routers of those that miss the news.

A worker that this router cannot reach may still answer other routers, and does not know what it has missed. So this
router reports it to the other workers, whose statuses carry the report to every router. None then believes it.
"""

import asyncio
import math
from collections.abc import Sequence

from pdserve.router.fleet.connection import Connection
from pdserve.router.fleet.partition import Partition
from pdserve.router.fleet.worker_client import WorkerClient
from pdserve.router.scheduling.view import OVERDUE_SECONDS, FleetView
from pdserve.runtime import clock
from pdserve_engine.errors import Kind, ServeError
from pdserve_engine.process.tasks import Background
from pdserve_proto.v1 import worker_pb2 as wb

_RETRY_SECONDS = 0.1


class Holders:
    def __init__(self, fleet: FleetView[WorkerClient], connections: Sequence[Connection]) -> None:
        self.ever_told = False
        self.partition = Partition(fleet, connections)
        self._router_id = fleet.router_id
        self._connections = connections
        self._unreached: set[Connection] = set()
        """The connections whose workers have missed news."""
        self._reported_at = -math.inf
        self._ever_reported = False
        self._reporting = asyncio.Lock()
        self._tasks, self._watching = Background(), Background()

    def start(self) -> None:
        self._watching.spawn(self.partition.watch())

    def tell(self, request: wb.ForgetMediaRequest) -> asyncio.Task[bool]:
        """The task ends when no router would believe a worker that has not been told.

        It returns False if this router is cut off, and cannot bring that about. See `until_heard`.
        """
        self.ever_told = True
        telling = [task for connection in self._connections if (task := connection.tell_holders(request))]
        return self._tasks.spawn(self._until_known(telling))

    async def until_heard(self, seconds: float) -> None:
        """Waits until a router that was cut off has made its news known."""
        deadline = clock.now() + seconds
        while not await self._until_known(()):
            if clock.now() > deadline:
                problem = f"for {seconds:g} s, the router has reached too few workers to give a media id a new file"
                raise ServeError(Kind.UNAVAILABLE, f"{problem} (--queue-timeout)")
            await asyncio.sleep(_RETRY_SECONDS)

    async def _until_known(self, telling: Sequence[asyncio.Task[None]]) -> bool:
        if telling:
            await asyncio.wait(telling)
        self._unreached |= self._missing_news()
        if not self._unreached:
            return True
        await self._report()
        cut_off = self.partition.is_cut_off
        # By then, each router that is in touch with one of those workers has had a status with the report.
        await asyncio.sleep(max(0, self._reported_at + OVERDUE_SECONDS - clock.now()))
        return not cut_off

    def _missing_news(self) -> set[Connection]:
        return {each for each in self._connections if each.misses_news}

    async def _report(self) -> None:
        """Gives the report to each worker that does not have it yet."""
        self._ever_reported = True
        async with self._reporting:
            names = sorted({name for connection in self._unreached for name in connection.worker_names})
            report = wb.Unreached(router_id=self._router_id, workers=names)
            workers = (each.worker for each in self._connections if each.hears_news)
            if behind := [worker for worker in workers if worker and worker.last_report != report]:
                await asyncio.gather(*(worker.report_unreached(report) for worker in behind))
                self._reported_at = clock.now()

    def follow(self) -> None:
        """Call it when workers have joined or left. One that joins has forgotten its holders, and needs the report."""
        self._unreached &= self._missing_news()
        if self._ever_reported:
            self._tasks.spawn(self._report())

    async def close(self) -> None:
        await self._watching.close()
        await self._tasks.close(grace=1)
