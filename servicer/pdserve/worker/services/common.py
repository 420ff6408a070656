"""All of `WorkerService`: the worker's reports, rendering, and its media ids."""

from pdserve.telemetry import logs, tracing
from pdserve.transport import rpc
from pdserve.worker.media import media_ids
from pdserve.worker.prompts.prompts import Prompts
from pdserve.worker.state import WorkerService
from pdserve_proto.v1 import worker_pb2 as wb


class CommonServicer:
    """Serves `WorkerService`."""

    def __init__(self, service: WorkerService, prompts: Prompts) -> None:
        self._service = service
        self._prompts = prompts
        self.GetInfo, self.WatchStatus = service.GetInfo, service.WatchStatus

    async def Render(self, request: wb.RenderRequest, context: rpc.Context) -> wb.RenderResponse:
        logs.REQUEST_ID.set(request.request.request_id)
        async with rpc.boundary(context):
            with tracing.span("inspect", rpc.metadata(context)), self._service.admit(1, under_way=False):
                return await self._prompts.inspect(request)

    async def FindMedia(self, request: wb.FindMediaRequest, context: rpc.Context) -> wb.FindMediaResponse:
        async with rpc.boundary(context):
            return media_ids.find(self._service.files, self._service.directory, request)

    async def ForgetMedia(self, request: wb.ForgetMediaRequest, context: rpc.Context) -> wb.ForgetMediaResponse:
        async with rpc.boundary(context):
            media_ids.forget(self._service.files, self._service.directory, request)
        return wb.ForgetMediaResponse()

    async def ResetCache(self, request: wb.ResetCacheRequest, context: rpc.Context) -> wb.ResetCacheResponse:
        async with rpc.boundary(context):
            return wb.ResetCacheResponse(emptied=await self._service.reset_cache())
