"""`PrefillService`: runs prefill calls, and remembers what each holds so that it can be abandoned."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Iterator
from typing import Any

from pdserve.contract import validation
from pdserve.telemetry import logs, tracing
from pdserve.transport import rpc
from pdserve.worker.prompts.prompts import Prompts
from pdserve.worker.services.prefill_call import PrefillCall
from pdserve.worker.state import WorkerService
from pdserve_engine.errors import invalid
from pdserve_engine.types import Transfer
from pdserve_proto.v1 import worker_pb2 as wb


class PrefillServicer:
    """Serves `PrefillService`."""

    def __init__(self, service: WorkerService, prompts: Prompts, lease_seconds: float) -> None:
        self._service = service
        self._prompts = prompts
        self._lease_seconds = lease_seconds
        self._running: dict[str, asyncio.Task[Any] | None] = {}
        self._answered: dict[str, tuple[float, list[Transfer]]] = {}

    async def Prefill(self, request: wb.PrefillRequest, context: rpc.Context) -> wb.PrefillResponse:
        async with rpc.boundary(context):
            return await self._prefill(request, context)

    async def PrefillInTurn(self, _: object, context: rpc.Context) -> None:
        async with rpc.boundary(context):
            while request := await rpc.next_request(context):
                await context.write(await self._prefill(request, context))
                del request  # It may be large, and the next may be long in coming.

    async def _prefill(self, request: wb.PrefillRequest, context: rpc.Context) -> wb.PrefillResponse:
        logs.REQUEST_ID.set(request.request.request_id)
        if not request.decode_worker_id:
            raise invalid("name the decode worker that will take the hand-off", "decode_worker_id")
        if ahead := self._service.activity.declines(request.hint):
            return wb.PrefillResponse(declined=ahead.to_proto())
        resumed = request.HasField("resume")
        choices = len(request.resume.choices) if resumed else validation.choice_count(request.request)
        with (
            tracing.span("prefill", rpc.metadata(context)),
            self._service.admit(max(1, choices), under_way=resumed),
            self._holding(request.prefill_id or secrets.token_hex(8)) as held,
            self._service.activity.call(request.hint, computes=not request.may_only_render, streams=0) as entry,
        ):
            return await PrefillCall(self._service, self._prompts, request, held, entry).run()

    async def Abandon(self, request: wb.AbandonRequest, context: rpc.Context) -> wb.AbandonResponse:
        if task := self._running.get(request.prefill_id):
            task.cancel()
        elif request.prefill_id in self._answered:
            self._free(self._answered.pop(request.prefill_id)[1])
        return wb.AbandonResponse()

    @contextlib.contextmanager
    def _holding(self, prefill_id: str) -> Iterator[list[Transfer]]:
        """Frees the call's KV if it fails, and otherwise remembers it for as long as the lease lasts."""
        now = time.monotonic()
        while self._answered and self._answered[oldest := next(iter(self._answered))][0] < now:
            del self._answered[oldest]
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
            self._answered[prefill_id] = (time.monotonic() + self._lease_seconds, held)
        finally:
            del self._running[prefill_id]

    def _free(self, held: list[Transfer]) -> None:
        for transfer in held:
            self._service.engine.free(transfer)
        self._service.metrics.handoffs.labels("abandoned").inc(len(held))
