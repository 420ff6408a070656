"""`EncodeService`: an encoder's one call."""

import asyncio
import contextlib
from typing import cast, get_args

from pdserve.contract import json_text
from pdserve.contract.load import Load
from pdserve.telemetry import logs, tracing
from pdserve.transport import rpc
from pdserve.worker.base import BaseWorker
from pdserve.worker.prompts.reading import MEDIA_OPTIONS
from pdserve_engine.budget import CLAIMANT, Claimant
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_engine.process.tasks import Background
from pdserve_engine.protocol import Encoder
from pdserve_engine.types import Encoded, LoadedMedia, Modality
from pdserve_proto.v1 import worker_pb2 as wb

_HEARTBEAT_SECONDS = 0.5
# A part this small stays in the CPU's cache while gRPC copies it.
_PART_BYTES = 1 << 20


class EncodeServicer:
    def __init__(self, worker: BaseWorker, encoder: Encoder) -> None:
        self._worker = worker
        self._encoder = encoder

    async def Encode(self, request: wb.EncodeRequest, context: rpc.Context) -> None:
        logs.REQUEST_ID.set(request.request_id)
        async with rpc.boundary(context), Background() as tasks:
            with tracing.span("encode", rpc.metadata(context)), self._worker.call(wb.Hint(), Load(1), False):
                encoding = tasks.spawn(self._outcome(request))
                while not (await asyncio.wait([encoding], timeout=_HEARTBEAT_SECONDS))[0]:
                    await context.write(wb.EncodeResponse())
                if isinstance(encoded := encoding.result(), Exception):
                    raise encoded
                sizes = [wb.Embeddings(name=name, size=len(data)) for name, data in encoded.embeddings.items()]
                await context.write(wb.EncodeResponse(identity=encoded.identity, embeddings=sizes))
                for data in (memoryview(each) for each in encoded.embeddings.values()):
                    for start in range(0, len(data), _PART_BYTES):
                        await context.write(wb.EncodeResponse(data=bytes(data[start : start + _PART_BYTES])))

    async def _outcome(self, request: wb.EncodeRequest) -> Encoded | Exception:
        try:
            return await self._encode(request)
        except Exception as error:  # noqa: BLE001  Raised again in the call.
            return error

    async def _encode(self, request: wb.EncodeRequest) -> Encoded:
        worker, file = self._worker, request.media
        if differing := [name for name, own in worker.info.pairing.items() if request.pairing.get(name) != own]:
            raise ServeError(Kind.UNAVAILABLE, f"this encoder does not agree with its caller on {min(differing)}")
        options = json_text.parse(request.options_json or b"{}", "options_json")
        if file.modality not in get_args(Modality) or not (file.digest and (data := file.data)):
            raise invalid("give the item's modality, digest and data", "media")
        if unknown := options.keys() - MEDIA_OPTIONS:
            raise invalid(f"{min(unknown)[:100]!r} is no option for media", "options_json")
        item = LoadedMedia(cast(Modality, file.modality), data, file.digest, file.frame_list)
        async with worker.watchdog.watching(), contextlib.AsyncExitStack() as holding:
            CLAIMANT.set(Claimant(request.caller, holding))
            with worker.metrics.render.time():
                return await self._encoder.encode(item, options, worker.metrics.media.inc)
