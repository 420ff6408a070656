"""Tells every worker which worker holds a media id's new file, and warns other routers of those that miss the news.

A worker that this router cannot reach may still answer other routers, and does not know what it has missed. So this
router reports it to the other workers, whose statuses carry the report to every router. None then believes it.
"""

import asyncio
import math
from collections.abc import Sequence

from pdserve.router.fleet.connection import Connection
from pdserve.router.scheduling.view import OVERDUE_SECONDS
from pdserve.runtime import clock
from pdserve_engine.process.tasks import Background
from pdserve_proto.v1 import worker_pb2 as wb


class Holders:
    def __init__(self, router_id: str, connections: Sequence[Connection]) -> None:
        self.ever_told = False
        self._router_id = router_id
        self._connections = connections
        self._unreached: set[Connection] = set()
        """The connections whose workers have missed news."""
        self._reported_at = -math.inf
        self._ever_reported = False
        self._reporting = asyncio.Lock()
        self._tasks = Background()

    def tell(self, request: wb.ForgetMediaRequest) -> asyncio.Task[None]:
        """The task ends when no router would believe a worker that has not been told."""
        self.ever_told = True
        telling = [task for connection in self._connections if (task := connection.tell_holders(request))]
        return self._tasks.spawn(self._until_known(telling))

    async def _until_known(self, telling: Sequence[asyncio.Task[None]]) -> None:
        if telling:
            await asyncio.wait(telling)
        self._unreached |= self._missing_news()
        if self._unreached:
            await self._report()
            # By then, each router that is in touch with one of those workers has had a status with the report.
            await asyncio.sleep(max(0, self._reported_at + OVERDUE_SECONDS - clock.now()))

    def _missing_news(self) -> set[Connection]:
        return {each for each in self._connections if each.misses_news}

    async def _report(self) -> None:
        """Gives the report to each worker that does not have it yet."""
        self._ever_reported = True
        async with self._reporting:
            names = sorted({name for connection in self._unreached for name in connection.worker_names})
            report = wb.Unreached(router_id=self._router_id, workers=names)
            workers = (each.worker for each in self._connections if each.role != "encode" and not each.misses_news)
            if behind := [worker for worker in workers if worker and worker.last_report != report]:
                await asyncio.gather(*(worker.report_unreached(report) for worker in behind))
                self._reported_at = clock.now()

    def follow(self) -> None:
        """Call it when workers have joined or left. One that joins has forgotten its holders, and needs the report."""
        self._unreached &= self._missing_news()
        if self._ever_reported:
            self._tasks.spawn(self._report())

    async def close(self) -> None:
        await self._tasks.close(grace=1)
