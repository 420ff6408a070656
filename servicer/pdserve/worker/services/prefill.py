"""`PrefillService`: runs prefill calls, and remembers what each holds so that it can be abandoned."""

import asyncio
import contextlib
import math
import secrets
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from cachetools import TTLCache

from pdserve.runtime import clock
from pdserve.telemetry import logs, tracing
from pdserve.transport import rpc
from pdserve.worker.capacity.account import AccountEntry
from pdserve.worker.state import Worker
from pdserve_engine.errors import invalid
from pdserve_engine.types import Transfer
from pdserve_proto.v1 import worker_pb2 as wb

SendAhead = Callable[[wb.Continuation], None]
RunPrefill = Callable[
    [wb.PrefillRequest, list[Transfer], AccountEntry, SendAhead | None], Awaitable[wb.PrefillResponse]
]
"""Runs one call. It adds the KV that it holds to the list, which is freed if the call fails."""
Precompute = Callable[[wb.Continuation], Awaitable[int]]


class PrefillServicer:
    def __init__(self, worker: Worker, run: RunPrefill, precompute: Precompute, lease_seconds: float) -> None:
        self._worker = worker
        self._run = run
        self._precompute = precompute
        self._running: dict[str, asyncio.Task[Any] | None] = {}
        self._answered: TTLCache[str, list[Transfer]] = TTLCache(math.inf, lease_seconds, clock.now)

    async def Prefill(self, request: wb.PrefillRequest, context: rpc.Context) -> wb.PrefillResponse:
        async with rpc.boundary(context):
            return await self._prefill(request, context)

    async def PrefillInTurn(self, _: object, context: rpc.Context) -> None:
        async with rpc.boundary(context):
            while request := await rpc.next_request(context):
                await context.write(await self._prefill_in_turn(request, context))
                del request  # It may be large, and the next may be long in coming.

    async def _prefill_in_turn(self, request: wb.PrefillRequest, context: rpc.Context) -> wb.PrefillResponse:
        writes: list[asyncio.Task[None]] = []

        def send_ahead(prompt: wb.Continuation) -> None:
            writes.append(asyncio.create_task(context.write(wb.PrefillResponse(ahead=prompt))))

        try:
            return await self._prefill(request, context, send_ahead if request.prompt_ahead else None)
        finally:  # gRPC can send neither a response nor a status while a stream's first write is under way.
            for write in writes:
                await write

    async def _prefill(
        self, request: wb.PrefillRequest, context: rpc.Context, send_ahead: SendAhead | None = None
    ) -> wb.PrefillResponse:
        logs.REQUEST_ID.set(request.request.request_id)
        if not request.decode_worker_id:
            raise invalid("name the decode worker that will take the hand-off", "decode_worker_id")
        hint = request.hint
        ahead = self._worker.account.others(hint.router_id).backlog
        if hint.HasField("most_tokens_ahead") and ahead.tokens > hint.most_tokens_ahead:
            return wb.PrefillResponse(declined=ahead.to_proto())
        with (
            tracing.span("prefill", request.trace_context or rpc.metadata(context)),
            self._worker.prefill_call(request) as entry,
            self._holding(request.prefill_id or secrets.token_hex(8)) as held,
        ):
            async with self._worker.watchdog.watching():
                return await self._run(request, held, entry, send_ahead)

    async def Abandon(self, request: wb.AbandonRequest, context: rpc.Context) -> wb.AbandonResponse:
        if task := self._running.get(request.prefill_id):
            task.cancel()
        else:
            self._free(self._answered.pop(request.prefill_id, []))
        return wb.AbandonResponse()

    async def Precompute(self, request: wb.PrecomputeRequest, context: rpc.Context) -> wb.PrecomputeResponse:
        async with rpc.boundary(context):
            return wb.PrecomputeResponse(tokens=await self._precompute(request.answered))

    @contextlib.contextmanager
    def _holding(self, prefill_id: str) -> Iterator[list[Transfer]]:
        """Frees the call's KV if it fails, and otherwise remembers it for as long as the lease lasts."""
        if prefill_id in self._running or prefill_id in self._answered:
            raise invalid("another call has this prefill_id", "prefill_id")
        self._running[prefill_id] = asyncio.current_task()
        held: list[Transfer] = []
        try:
            yield held
        except BaseException:
            self._free(held)
            raise
        else:
            self._answered[prefill_id] = held
        finally:
            del self._running[prefill_id]

    def _free(self, held: list[Transfer]) -> None:
        for transfer in held:
            self._worker.engine.free(transfer)
        self._worker.metrics.handoffs.labels("abandoned").inc(len(held))
