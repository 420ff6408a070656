"""Tells every worker which worker holds a media id's new file, and warns other routers of those that miss the news.

A worker that this router cannot reach may still answer other routers, and does not know what it has missed. So this
router reports it to the other workers, whose statuses carry the report to every router. None then believes it.
"""

import asyncio
from collections.abc import Sequence

from pdserve.router.fleet.connection import Connection
from pdserve.router.scheduling.view import OVERDUE_SECONDS
from pdserve_engine.process.tasks import Background
from pdserve_proto.v1 import worker_pb2 as wb


class Holders:
    def __init__(self, router_id: str, connections: Sequence[Connection]) -> None:
        self.ever_told = False
        self._router_id = router_id
        self._connections = connections
        self._unreached: dict[Connection, asyncio.Task[None]] = {}
        """Those that have missed news. Each task ends when the other routers have been warned."""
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
        if missing := [each for each in self._connections if each.misses_news and each not in self._unreached]:
            self._unreached |= dict.fromkeys(missing, self._tasks.spawn(self._warn()))
            self._ever_reported = True
        if self._unreached:
            await asyncio.wait(self._unreached.values())

    async def _warn(self) -> None:
        await self._report()
        await asyncio.sleep(OVERDUE_SECONDS)  # Each router then has a newer status, or knows that one is overdue.

    async def _report(self) -> None:
        async with self._reporting:
            names = sorted({name for connection in self._unreached for name in connection.worker_names})
            report = wb.Unreached(router_id=self._router_id, workers=names)
            workers = [each.worker for each in self._connections if each.worker and each.role != "encode"]
            await asyncio.gather(*(worker.report_unreached(report) for worker in workers))

    def follow(self) -> None:
        """Call it when workers have joined or left. One that joins has forgotten its holders, and needs the report."""
        still = {each for each in self._connections if each.misses_news}
        self._unreached = {each: warning for each, warning in self._unreached.items() if each in still}
        if self._ever_reported:
            self._tasks.spawn(self._report())

    async def close(self) -> None:
        await self._tasks.close(grace=1)
