"""`WorkerService`, which every role serves: the worker's facts and status, rendering, media ids and adapters."""

import asyncio
import contextlib

from pdserve.contract.load import Load
from pdserve.telemetry import logs, tracing
from pdserve.transport import rpc
from pdserve.worker.base import BaseWorker
from pdserve.worker.capacity.account import Watcher
from pdserve.worker.media import media_ids
from pdserve.worker.media.directory import Directory
from pdserve.worker.media.files import Files
from pdserve.worker.prompts.prompts import Prompts
from pdserve.worker.state import Worker
from pdserve_engine.errors import invalid
from pdserve_proto.v1 import worker_pb2 as wb

_HEARTBEAT_SECONDS = 0.5
# Changes that come this close together are reported as one.
_NEWS_SECONDS = 0.02
# A `Quarantine` call ends after this long, so that a router that freezes does not keep its turn for good.
_QUARANTINE_SECONDS = 60


class StatusServicer:
    """The calls that need no renderer."""

    def __init__(self, worker: BaseWorker, directory: Directory) -> None:
        self._worker = worker
        self._directory = directory
        self._quarantine = asyncio.Lock()

    async def GetInfo(self, request: wb.GetInfoRequest, context: rpc.Context) -> wb.WorkerInfo:
        if request.ask_engine:
            async with rpc.boundary(context):
                await self._worker.engine.ping()
        return self._worker.describe()

    async def Quarantine(self, request: wb.QuarantineRequest, context: rpc.Context) -> None:
        async with rpc.boundary(context), self._quarantine:
            await self._worker.engine.ping()
            await context.write(wb.QuarantineResponse())
            await asyncio.sleep(_QUARANTINE_SECONDS)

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
                    status.holders_seconds, status.holders_told = self._directory.seconds, self._directory.told
                    status.unreached.extend(self._directory.unreached)
                    await context.write(status)
                    await asyncio.sleep(_NEWS_SECONDS)
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_HEARTBEAT_SECONDS - _NEWS_SECONDS):
                            await changed.wait()


class EncoderServicer(StatusServicer):
    """`WorkerService` on an encoder, which keeps no media and has no adapters."""

    def __init__(self, worker: BaseWorker) -> None:
        super().__init__(worker, Directory(Files(0)))

    async def ResetCache(self, request: wb.ResetCacheRequest, context: rpc.Context) -> wb.ResetCacheResponse:
        async with rpc.boundary(context):
            return wb.ResetCacheResponse(emptied=await self._worker.reset_cache())

    async def _refuse(self, request: object, context: rpc.Context) -> None:
        await rpc.abort(context, invalid("this worker is an encoder, and has no such call"))

    Render = FindMedia = ForgetMedia = HoldAdapter = SetAdapter = _refuse


class WorkerServicer(StatusServicer):
    _worker: Worker

    def __init__(self, worker: Worker, prompts: Prompts) -> None:
        super().__init__(worker, Directory(prompts.files))
        self._prompts = prompts

    async def Render(self, request: wb.RenderRequest, context: rpc.Context) -> wb.RenderResponse:
        logs.REQUEST_ID.set(request.request.request_id)
        async with rpc.boundary(context):
            with tracing.span("inspect", rpc.metadata(context)), self._worker.call(wb.Hint(), Load(1), False):
                async with self._worker.watchdog.watching():
                    return await self._prompts.inspect(request)

    async def FindMedia(self, request: wb.FindMediaRequest, context: rpc.Context) -> wb.FindMediaResponse:
        async with rpc.boundary(context):
            return media_ids.find(self._prompts.files, self._directory, request)

    async def ForgetMedia(self, request: wb.ForgetMediaRequest, context: rpc.Context) -> wb.ForgetMediaResponse:
        async with rpc.boundary(context):
            media_ids.forget(self._prompts.files, self._directory, request)
        return wb.ForgetMediaResponse()

    async def ResetCache(self, request: wb.ResetCacheRequest, context: rpc.Context) -> wb.ResetCacheResponse:
        async with rpc.boundary(context):
            self._prompts.forget()
            return wb.ResetCacheResponse(emptied=await self._worker.reset_cache())

    async def HoldAdapter(self, request: wb.AdapterRecord, context: rpc.Context) -> wb.AdapterResponse:
        async with rpc.boundary(context):
            weights = await self._worker.adapters.hold(request)
            return wb.AdapterResponse(weights=weights, state=self._worker.adapters.state())

    async def SetAdapter(self, request: wb.AdapterRecord, context: rpc.Context) -> wb.AdapterResponse:
        async with rpc.boundary(context):
            await self._worker.adapters.set(request)
            return wb.AdapterResponse(weights=request.weights, state=self._worker.adapters.state())
