"""The tiny request that shows whether a pair of workers can serve. It also spares callers NIXL's first handshake."""

import asyncio
import secrets

from pdserve.router.fleet.worker_client import WorkerClient
from pdserve.telemetry import tracing
from pdserve_engine import limits
from pdserve_engine.errors import Kind, ServeError
from pdserve_engine.protocol import WARM_UP_PROMPT
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb

_SECONDS = 30


async def probe(prefill: WorkerClient | None, decode: WorkerClient) -> ServeError | None:
    """Returns why it failed, if it did. With no `prefill`, decode does both legs."""
    # The salt keeps the prompt out of decode's cache, so that the KV really moves.
    request = pb.GenerateRequest(
        request_id="probe",
        text=WARM_UP_PROMPT,
        sampling=pb.SamplingOptions(max_tokens=2, ignore_eos=True, temperature=0),
        cache_salt=secrets.token_hex(8),
        priority=-limits.ENGINE_PRIORITY,
    )
    call = wb.DecodeRequest(request_id="probe", request=None if prefill else request)
    try:
        with tracing.span("warm_up"):
            async with asyncio.timeout(_SECONDS):
                if prefill:
                    with prefill.holding_kv() as prefill_id:
                        asked = wb.PrefillRequest(request=request, decode_worker_id=decode.id, prefill_id=prefill_id)
                        call.continuation.CopyFrom((await prefill.prefill(asked)).continuation)
                if call.continuation.choices or not prefill:
                    await decode.decode(
                        call, lambda event: isinstance(event, pb.ChoiceDelta) and bool(event.finish_reason)
                    )
    except ServeError as error:
        return error
    except TimeoutError:
        return ServeError(Kind.STALLED, f"a request of two tokens took more than {_SECONDS} s")
    return None
