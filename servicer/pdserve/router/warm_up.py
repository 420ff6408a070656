"""Sends a tiny request through each new pair of workers, so that no caller waits for NIXL's handshake."""

import asyncio
import logging
import secrets

from pdserve import tracing
from pdserve.router.pool import Pool
from pdserve.router.worker import Worker
from pdserve_engine import limits
from pdserve_engine.errors import ServeError
from pdserve_engine.protocol import WARM_UP_PROMPT
from pdserve_engine.tasks import Background
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb

logger = logging.getLogger(__name__)

_SECONDS = 30
_AT_ONCE = 64


class WarmUp:
    """Follows the pool, and warms each new pair once."""

    def __init__(self, pool: Pool) -> None:
        self.done_once = False
        self._pool = pool
        self._pairs: dict[tuple[Worker, Worker], asyncio.Task[None]] = {}
        self._finished = asyncio.Event()
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def run(self) -> None:
        pool = self._pool
        async with Background() as tasks:
            while True:
                changed = pool.next_change()
                self._finished.clear()
                self._pairs = {pair: self._pairs.get(pair) or self._start(tasks, *pair) for pair in pool.pairs()}
                busy = {worker for pair, task in self._pairs.items() if not task.done() for worker in pair}
                # A worker that is warm stays so when it gets a new partner.
                for member in pool.members:
                    if member.worker and member.worker not in busy:
                        member.worker.warming = False
                self.done_once |= not (busy or pool.missing())
                pool.version += 1
                pool.on_room()
                async with Background() as waits:
                    events = [waits.spawn(event.wait()) for event in (changed, self._finished)]
                    await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED)

    def _start(self, tasks: Background, prefill: Worker, decode: Worker) -> asyncio.Task[None]:
        async def in_turn() -> None:
            async with self._turns:
                if prefill.serving and decode.serving:
                    await _warm(prefill, decode)

        task = tasks.spawn(in_turn())
        task.add_done_callback(lambda _: self._finished.set())
        return task


async def _warm(prefill: Worker, decode: Worker) -> None:
    # The salt keeps the prompt out of decode's cache, so that the KV really moves.
    request = pb.GenerateRequest(
        request_id="warm-up",
        text=WARM_UP_PROMPT,
        sampling=pb.SamplingOptions(max_tokens=2, ignore_eos=True, temperature=0),
        cache_salt=secrets.token_hex(8),
        priority=-limits.ENGINE_PRIORITY,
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
