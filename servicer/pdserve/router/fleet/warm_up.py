"""Sends a tiny request through each new pair of workers, so that no caller waits for NIXL's handshake."""

import asyncio
import logging
import secrets

from pdserve.router.fleet.pool import Pool
from pdserve.router.fleet.worker_client import WorkerClient
from pdserve.telemetry import tracing
from pdserve_engine import limits
from pdserve_engine.errors import Kind, ServeError
from pdserve_engine.process.tasks import Background
from pdserve_engine.protocol import WARM_UP_PROMPT
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb

logger = logging.getLogger(__name__)

_SECONDS = 30
_AT_ONCE = 64
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 15

Pair = tuple[WorkerClient, WorkerClient]
"""A prefill worker and a decode worker."""


class WarmUp:
    """Follows the pool, and tries each new pair until KV has moved between its workers."""

    def __init__(self, pool: Pool) -> None:
        self._done_once = False
        self._pool = pool
        self._tasks: dict[Pair, asyncio.Task[None]] = {}
        self._failures: dict[Pair, str] = {}
        """Why each pair's last try failed, or "" if it did not. A pair is missing until its first try has ended."""
        self._tried = asyncio.Event()
        self._turns = asyncio.Semaphore(_AT_ONCE)

    def unready(self, needs_a_pair: bool) -> str:
        if not self._done_once:
            return "warming up"
        failures = self._failures.values()
        if needs_a_pair and failures and all(failures):
            return f"no pair of workers can move KV: {next(iter(failures))}"
        return ""

    async def run(self) -> None:
        pool = self._pool
        async with Background() as tasks:
            while True:
                changed = pool.next_change()
                self._tried.clear()
                self._follow_pairs(tasks)
                untried = {worker for pair in self._tasks if pair not in self._failures for worker in pair}
                failed = {worker for pair, failure in self._failures.items() if failure for worker in pair}
                working = {worker for pair, failure in self._failures.items() if not failure for worker in pair}
                for worker in pool.workers():
                    # A worker that is warm stays so when it gets a new partner.
                    if worker not in untried and (worker in working or worker not in failed):
                        worker.warming = False
                self._done_once |= not (untried or pool.missing())
                pool.version += 1
                pool.on_room()
                async with Background() as waits:
                    events = [waits.spawn(event.wait()) for event in (changed, self._tried)]
                    await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED)

    def _follow_pairs(self, tasks: Background) -> None:
        earlier = self._tasks
        self._tasks = {
            pair: earlier.pop(pair) if pair in earlier else tasks.spawn(self._keep_trying(pair))
            for pair in self._pool.pairs()
        }
        for pair in earlier:
            self._failures.pop(pair, None)

    async def _keep_trying(self, pair: Pair) -> None:
        """A try that is under way is never cancelled, since its hand-off would then wait for its lease to end."""
        pause, task = _FIRST_PAUSE_SECONDS, asyncio.current_task()
        while self._tasks.get(pair) is task:
            async with self._turns:
                error = await _warm(*pair) if all(worker.serving for worker in pair) else None
            if self._tasks.get(pair) is not task:
                return
            # A worker that is full says nothing about the link.
            failure = error.message if error and error.kind is not Kind.OVERLOADED else ""
            if failure != self._failures.get(pair, ""):
                _log(pair, failure)
            self._failures[pair] = failure
            self._tried.set()
            if not error:
                return
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _log(pair: Pair, failure: str) -> None:
    fields = {"prefill": pair[0].address, "decode": pair[1].address}
    if failure:
        logger.warning(
            "a pair of workers failed to warm up, and will be tried again", extra=fields | {"cause": failure}
        )
    else:
        logger.info("a pair of workers has warmed up after all", extra=fields)


async def _warm(prefill: WorkerClient, decode: WorkerClient) -> ServeError | None:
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
                    await decode.decode(
                        call, lambda event: isinstance(event, pb.ChoiceDelta) and bool(event.finish_reason)
                    )
    except ServeError as error:
        return error
    except TimeoutError:
        return ServeError(Kind.KV_LOAD_FAILED, f"a request of two tokens took more than {_SECONDS} s")
    return None
