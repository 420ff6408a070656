"""What it costs a decode worker to take a 12-megapixel request: by its identity, and by processing it again."""

from collections.abc import AsyncIterator

import grpc

from pdserve.contract import errors
from pdserve.tools.bench.targets.typed import to_request
from pdserve.tools.bench.workloads.synthetic import Synthetic
from pdserve.transport import rpc
from pdserve_proto.v1 import worker_pb2 as wb
from pdserve_proto.v1 import worker_pb2_grpc
from scripts.compare import processes
from scripts.compare.commands import HOST
from scripts.compare.new_media import PHOTO_SIZE
from scripts.compare.serving import Figures
from scripts.compare.stack import REQUEST_SECONDS, Failed, Stack

_PICTURE = Synthetic(input_tokens=16, images=1, image_size=PHOTO_SIZE)
_WARM_UP = Synthetic(input_tokens=16, images=1)
# Each round has prefill encode two such pictures, which is slow on a CPU.
_MOST_ROUNDS = 3


async def rounds(stack: Stack, count: int) -> AsyncIterator[Figures]:
    prefill, decode = (rpc.channel(f"{HOST}:{engine.port}", None) for engine in stack.recipe.engines)
    async with prefill, decode:
        try:
            # The first pair warms both paths up.
            for picture in (_WARM_UP, *[_PICTURE] * min(count, _MOST_ROUNDS)):
                by_identity = await _admit(stack, prefill, decode, picture, reprocess=False)
                reprocessed = await _admit(stack, prefill, decode, picture, reprocess=True)
                if picture is _PICTURE:
                    yield {
                        "admission_identity_ms": 1000 * processes.outside_engines(by_identity),
                        "admission_reprocess_ms": 1000 * processes.outside_engines(reprocessed),
                        **{f"admission_identity_ms:{name}": 1000 * used for name, used in by_identity.items()},
                        **{f"admission_reprocess_ms:{name}": 1000 * used for name, used in reprocessed.items()},
                    }
        except grpc.RpcError as error:
            raise Failed(f"a 12-megapixel request failed: {errors.from_rpc(error).message}") from None


async def _admit(
    stack: Stack, prefill: grpc.aio.Channel, decode: grpc.aio.Channel, picture: Synthetic, reprocess: bool
) -> dict[str, float]:
    """The decode worker's CPU seconds over one `Decode` call that yields the answer's last token."""
    # A new picture each time, since a worker remembers the media that it has seen, and keeps its KV.
    request = to_request(stack.bodies(picture, 2, 1)[0])
    info = await worker_pb2_grpc.WorkerServiceStub(decode).GetInfo(wb.GetInfoRequest(), timeout=REQUEST_SECONDS)
    prefilled = await worker_pb2_grpc.PrefillServiceStub(prefill).Prefill(
        wb.PrefillRequest(request=request, decode_worker_id=info.worker_id), timeout=REQUEST_SECONDS
    )
    if reprocess:
        prefilled.continuation.ClearField("media_identity")
    call = wb.DecodeRequest(continuation=prefilled.continuation, request=request if reprocess else None)
    meter = processes.Meter([stack.children["decode"]])
    events = [event async for event in worker_pb2_grpc.DecodeServiceStub(decode).Decode(call, timeout=REQUEST_SECONDS)]
    used = meter.seconds()
    if (processed := events[0].accepted.media_processed) != reprocess:
        raise Failed(f"decode processed {processed} pictures where it should have processed {reprocess:d}")
    return used
