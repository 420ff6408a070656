"""Sends a tiny request through each new pair of workers, so that no caller waits for NIXL's handshake."""

import asyncio
import logging
import secrets

from pdserve import tracing
from pdserve.router.pool import Pool
from pdserve.router.worker import Worker
from pdserve_engine.errors import ServeError
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb

logger = logging.getLogger(__name__)

_SECONDS = 30


class WarmUp:
    def __init__(self, pool: Pool) -> None:
        self.done_once = False
        self._pool = pool

    async def run(self) -> None:
        tried: set[tuple[str, str]] = set()
        while True:
            changed, groups = self._pool.next_change(), self._pool.groups.values()
            pairs = {(p.id, d.id): (p, d) for group in groups for p in group.prefill for d in group.decode}
            could_serve = not self._pool.missing()
            for key in pairs.keys() - tried:
                if all(worker.serving for worker in pairs[key]):
                    await _warm(*pairs[key])
            tried = set(pairs)
            self.done_once |= could_serve
            await changed.wait()


async def _warm(prefill: Worker, decode: Worker) -> None:
    # The salt keeps the prompt out of decode's cache, so that the KV really moves.
    request = pb.GenerateRequest(
        request_id="warm-up",
        text="Warm up",
        sampling=pb.SamplingOptions(max_tokens=2, ignore_eos=True, temperature=0),
        cache_salt=secrets.token_hex(8),
    )
    try:
        with tracing.span("warm_up"):
            async with asyncio.timeout(_SECONDS):
                response = await prefill.prefill(wb.PrefillRequest(request=request, decode_worker_id=decode.id))
                if response.continuation.choices:
                    call = wb.DecodeRequest(request_id="warm-up", continuation=response.continuation)
                    await decode.decode(call, lambda event: bool(event.delta.finish_reason))
    except (ServeError, TimeoutError) as error:
        fields = {"prefill": prefill.address, "decode": decode.address, "cause": str(error) or "timed out"}
        logger.warning("a pair of workers failed to warm up", extra=fields)
