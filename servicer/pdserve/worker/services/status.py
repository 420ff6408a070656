"""The calls of `WorkerService` that say what a worker is and how it is doing."""

import asyncio
import contextlib

from pdserve.transport import rpc
from pdserve.worker.capacity.account import Watcher
from pdserve.worker.media.directory import Directory
from pdserve.worker.state import Worker
from pdserve_proto.v1 import worker_pb2 as wb

_HEARTBEAT_SECONDS = 0.5
# Changes that come this close together are reported as one.
_NEWS_SECONDS = 0.02


class StatusServicer:
    """Serves `GetInfo` and `WatchStatus`."""

    def __init__(self, worker: Worker, directory: Directory) -> None:
        self._worker = worker
        self._directory = directory

    async def GetInfo(self, request: wb.GetInfoRequest, context: rpc.Context) -> wb.WorkerInfo:
        if request.ask_engine:
            async with rpc.boundary(context):
                await self._worker.engine.ping()
        return self._worker.info

    async def WatchStatus(self, request: wb.WatchStatusRequest, context: rpc.Context) -> None:
        worker, changed = self._worker, asyncio.Event()
        watcher = Watcher(request.router_id, changed.set)
        async with rpc.boundary(context):
            with worker.account.watched(watcher), self._directory.watched(request) as beat:
                while True:
                    changed.clear()
                    beat()
                    if worker.unhealthy():  # The router leaves it out when it reads this status.
                        self._directory.forget()
                    status = worker.status(watcher)
                    status.holders_seconds = self._directory.seconds
                    await context.write(status)
                    await asyncio.sleep(_NEWS_SECONDS)
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_HEARTBEAT_SECONDS - _NEWS_SECONDS):
                            await changed.wait()
