"""All of `WorkerService`: the worker's reports, rendering, and its media ids."""

from pdserve.contract.load import Load
from pdserve.telemetry import logs, tracing
from pdserve.transport import rpc
from pdserve.worker.media import media_ids
from pdserve.worker.media.directory import Directory
from pdserve.worker.prompts.prompts import Prompts
from pdserve.worker.services.status import StatusServicer
from pdserve.worker.state import Worker
from pdserve_proto.v1 import worker_pb2 as wb


class WorkerServicer(StatusServicer):
    """Serves `WorkerService`."""

    def __init__(self, worker: Worker, prompts: Prompts) -> None:
        super().__init__(worker, Directory(prompts.files))
        self._prompts = prompts

    async def Render(self, request: wb.RenderRequest, context: rpc.Context) -> wb.RenderResponse:
        logs.REQUEST_ID.set(request.request.request_id)
        async with rpc.boundary(context):
            with tracing.span("inspect", rpc.metadata(context)), self._worker.call(wb.Hint(), Load(1), False):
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
            self._prompts.memory.clear()
            return wb.ResetCacheResponse(emptied=await self._worker.reset_cache())
