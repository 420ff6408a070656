"""The calls to one worker process, for as long as the router is in touch with it."""

import asyncio
import contextlib
import math
import secrets
from collections.abc import Iterator
from typing import Any

import grpc

from pdserve.contract import errors
from pdserve.contract.adapters import is_later
from pdserve.router.fleet.decode_stream import DecodeStream, OnEvent
from pdserve.router.fleet.prefill_streams import OnAhead, PrefillStreams
from pdserve.router.scheduling.reservations import ReservationHandle
from pdserve.router.scheduling.view import OVERDUE_SECONDS, FleetView, WorkerView
from pdserve.runtime import clock
from pdserve.telemetry import tracing
from pdserve_engine.errors import Kind, ServeError
from pdserve_engine.process.tasks import Background
from pdserve_proto.v1 import worker_pb2 as wb
from pdserve_proto.v1 import worker_pb2_grpc as stubs

_CLEAN_UP_SECONDS = 30
# An adapter may have to be downloaded.
_ADAPTER_SECONDS = 600


class WorkerClient(WorkerView):
    """A worker's view, and the calls to it. They fail as `ServeError`."""

    def __init__(
        self, address: str, channel: grpc.aio.Channel, info: wb.WorkerInfo, fleet: FleetView[Any], clean_up: Background
    ) -> None:
        self._common = stubs.WorkerServiceStub(channel)
        self._prefill = stubs.PrefillServiceStub(channel)
        self._decode = stubs.DecodeServiceStub(channel)
        self._prefill_streams = PrefillStreams(self._prefill)
        self.decode_stream = DecodeStream(self._decode, self.update_room)
        super().__init__(address, info, fleet, self.decode_stream.send)
        self.lost = asyncio.Event()
        self.comes_back: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        """Says of a lost worker whether the same process joins again, as one that only froze does."""
        self.gave_notice = False
        """Its own process said that the engine is lost, so it can still answer the calls that are open."""
        self.choices_when_lost = 0
        self.leaving = False
        """The router's settings no longer lead to it, so it gets no new requests."""
        self.told_since = math.inf
        """The time since which the worker has kept all that it was told of media ids."""
        self._told_before = math.inf
        """How many holders the worker had been told of by its first status."""
        self.last_report: wb.Unreached | None = None
        """What this router has last told the worker of the workers that it cannot reach."""
        self.notices_sent = self.notices_answered = 0
        """The counts of `ForgetMedia` calls."""
        self._forgot_at = -math.inf
        self.adapter_state = wb.AdapterState()
        self.failing_adapters: dict[str, str] = {}
        """For each adapter's name, why the worker has not taken its latest record."""
        self._engine_alive_at, self._confirmed_at = self.heard_at, -math.inf
        self._looked_at, self._stalled_at = self.heard_at, -math.inf
        self._clean_up = clean_up
        self._calls: set[Any] = set()
        if self.role == "decode":
            self.decode_stream.send(wb.DecodeManyRequest(watch_room=True))

    @property
    def serving(self) -> bool:
        return self.status.state == wb.WORKER_STATE_SERVING and not self.leaving and not self.lost.is_set()

    @property
    def is_reported(self) -> bool:
        """Whether the worker may name an id's old file, since some router has reported it or the fleet was split.

        A report can be lost with the workers that carry it. So it holds until this router has made the worker forget,
        after the statuses have stopped repeating it.
        """
        return any(self._forgot_at < self.fleet.unreached.get(name, -math.inf) for name in (self.id, self.address))

    def was_watched_for(self, told: wb.NamedMedia) -> bool:
        """Whether this router has watched the worker since it was told of this holder.

        If not, a split may have hidden a newer file from the worker, and all who knew of that may have ended.
        """
        return told.told_number > self._told_before

    def look(self) -> float:
        """Call it often. Returns the time since the last call, which is long only if the router has stalled."""
        now = clock.now()
        seconds, self._looked_at = now - self._looked_at, now
        if seconds > OVERDUE_SECONDS:
            self._stalled_at = now
        return seconds

    def update(self, status: wb.WorkerStatus) -> None:
        super().update(status)
        self.told_since = self.heard_at - status.holders_seconds
        self._told_before = min(self._told_before, status.holders_told)
        for name in status.unreached:
            self.fleet.distrust(name, self.heard_at + 2 * OVERDUE_SECONDS)
        if self.role != "encode" and self.is_reported:
            self._clean_up.spawn(self._forget_holders())
        self._engine_alive_at = max(self._confirmed_at, self.heard_at - status.engine_silent_seconds)
        if self.role == "prefill" and self.serving:
            self._prefill_streams.keep_one_open()

    def update_adapters(self, state: wb.AdapterState) -> bool:
        """Returns whether the state was new. The router learns of other routers' changes this way."""
        if state.changes <= self.adapter_state.changes:
            return False
        self.adapter_state = state
        self.held_adapters = {(each.name, each.weights) for each in state.held}
        self.info.adapters.clear()
        self.info.adapters.update(state.adapters)
        records = self.fleet.adapter_records
        records.update((each.name, each) for each in state.records if is_later(each, records.get(each.name)))
        return True

    def take_notice(self) -> None:
        """The worker has said that its engine is lost. No more calls go to it."""
        self.gave_notice |= not self.lost.is_set()
        self._mark_lost()

    def _mark_lost(self) -> None:
        if not self.lost.is_set():
            # `others.choices` would count this router's requests that have just ended, until the next report.
            self.choices_when_lost = self.own.choices + self.others.streams + self.others.backlog.prompts
            self.lost.set()

    def lose(self) -> None:
        """Fails its calls. A frozen worker would leave them open for ever."""
        self._mark_lost()
        self._prefill_streams.close()
        for call in list(self._calls):
            call.cancel()

    def require_present(self) -> None:
        """Raises unless the worker will honour a reservation. A draining one does, until its drain is over."""
        if self.lost.is_set():
            raise self._gone(math.inf)
        if self.status.closing:
            raise ServeError(Kind.DRAINING, f"the {self.role} worker at {self.address} has left")

    @contextlib.contextmanager
    def _watching(self, call: Any) -> Iterator[None]:
        """Gives a failure its kind, and cancels `call` on the way out."""
        self._calls.add(call)
        sent_at = clock.now()
        try:
            if self.lost.is_set():
                raise self._gone(math.inf)
            yield
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            raise self._gone(sent_at) from None
        except grpc.RpcError as error:
            failure = errors.from_rpc(error)
            if failure.kind is Kind.UNAVAILABLE:
                self.lose()
                raise self._gone(sent_at) from None
            raise self._heeded(failure) from None
        except ServeError as error:
            raise self._heeded(error) from None
        finally:
            self._calls.discard(call)
            call.cancel()

    def _heeded(self, failure: ServeError) -> ServeError:
        """A call can learn that the engine is lost before any status says so. No resume must be sent here meanwhile."""
        if failure.kind is Kind.WORKER_LOST:
            self.take_notice()
        return failure

    def _gone(self, sent_at: float) -> ServeError:
        """The error for a call whose worker has gone.

        The request is not to blame if it was sent after the worker had fallen silent. Nor is it if the router has just
        stalled, since the router then cannot tell a death from a drain that it missed.
        """
        if self.status.state == wb.WORKER_STATE_DRAINING:
            return ServeError(Kind.DRAINING, f"the {self.role} worker at {self.address} has left")
        problem = f"the {self.role} worker at {self.address} died or froze"
        self.look()
        missed = self._looked_at - self._stalled_at < OVERDUE_SECONDS
        earlier = sent_at - self._engine_alive_at > OVERDUE_SECONDS
        return ServeError(Kind.WORKER_LOST, problem, failed_earlier=earlier or missed)

    async def confirm(self) -> None:
        """Returns once the worker's engine has shown that it is alive. If it is not, no request is to blame."""
        # A reply that lay unread while the router stood still is old, so it is asked once more.
        for _ in range(2):
            asked_at = clock.now()
            with self._blameless(self._common.GetInfo(wb.GetInfoRequest(ask_engine=True))) as call:
                await call
            self.look()
            if self._stalled_at < asked_at:
                break
        self._engine_alive_at = self._confirmed_at = clock.now()

    async def quarantine(self, holding: contextlib.ExitStack) -> None:
        """Waits until no other router's suspect runs here, and keeps them out until `holding` is closed."""
        holding.callback((call := self._common.Quarantine(wb.QuarantineRequest())).cancel)
        with self._blameless(asyncio.create_task(call.read())) as granted:
            await granted

    @contextlib.contextmanager
    def _blameless(self, call: Any) -> Iterator[Any]:
        """As `_watching`, for a call that brings the worker nothing of a request."""
        try:
            with self._watching(call):
                yield call
        except ServeError as error:
            error.failed_earlier = True
            raise

    @contextlib.contextmanager
    def holding_kv(self) -> Iterator[str]:
        """Gives the id for a prefill call. If the block fails, the worker frees the KV that it holds for that call."""
        prefill_id = secrets.token_hex(12)
        try:
            yield prefill_id
        except BaseException:
            self._send_later(self._prefill.Abandon, wb.AbandonRequest(prefill_id=prefill_id))
            raise

    async def prefill(self, request: wb.PrefillRequest, on_ahead: OnAhead | None = None) -> wb.PrefillResponse:
        request.prompt_ahead = on_ahead is not None
        request.trace_context.update(tracing.headers())
        # In a task, so that it can be cancelled: gRPC never ends a write to a stream that is cancelled as it opens.
        with self._watching(
            call := asyncio.create_task(self._prefill_streams.call(request, on_ahead or (lambda _: None)))
        ):
            response = await call
        if response is None:
            await self.confirm()
            problem = f"the prefill worker at {self.address} is alive, but its stream ended before it had the request"
            raise ServeError(Kind.UNAVAILABLE, problem)
        return response

    def precompute(self, answered: wb.Continuation) -> None:
        """Asks the worker to cache a finished answer, and does not wait. If it fails, the next turn computes it."""
        self._send_later(self._prefill.Precompute, wb.PrecomputeRequest(answered=answered))

    async def render(self, request: wb.RenderRequest) -> wb.RenderResponse:
        call = self._common.Render(request, metadata=tuple(tracing.headers().items()))
        with self._watching(call):
            response: wb.RenderResponse = await call
            return response

    async def find_media(self, request: wb.FindMediaRequest, seconds: float | None) -> wb.FindMediaResponse | None:
        """Returns None if the worker is lost, or has not answered in time."""
        try:
            with self._watching(call := self._common.FindMedia(request, timeout=seconds)):
                response: wb.FindMediaResponse = await call
                return response
        except ServeError as error:
            if self.lost.is_set() or error.kind is Kind.DEADLINE_EXCEEDED:
                return None
            raise

    async def reset_cache(self, seconds: float) -> bool:
        """Returns whether its prefix cache was emptied."""
        with self._watching(call := self._common.ResetCache(wb.ResetCacheRequest(), timeout=seconds)):
            response: wb.ResetCacheResponse = await call
            return response.emptied

    async def give_adapter(self, record: wb.AdapterRecord, named: bool) -> wb.AdapterResponse:
        """Makes the worker hold the weights. With `named`, the worker also uses them for new requests."""
        method = self._common.SetAdapter if named else self._common.HoldAdapter
        with self._watching(call := method(record, timeout=_ADAPTER_SECONDS)):
            response: wb.AdapterResponse = await call
            return response

    async def forget_media(self, request: wb.ForgetMediaRequest) -> None:
        """Returns when the worker has answered, or is lost."""
        self.notices_sent += 1
        try:
            with self._watching(call := self._common.ForgetMedia(request)):
                await call
            self.notices_answered += 1
        except ServeError:
            if not self.lost.is_set():
                self.lose()  # It is told to forget all of its holders when it joins again.

    async def _forget_holders(self) -> None:
        asked_at = clock.now()
        await self.forget_media(wb.ForgetMediaRequest(all_holders=True))
        self._forgot_at = max(self._forgot_at, asked_at)

    async def report_unreached(self, report: wb.Unreached) -> None:
        await self.forget_media(wb.ForgetMediaRequest(unreached=report))
        self.last_report = report

    async def decode(
        self,
        request: wb.DecodeRequest,
        on_event: OnEvent,
        reservation: ReservationHandle | None = None,
        call_id: int = 0,
    ) -> None:
        """From here on the hand-offs are this worker's: nobody else may free what it might still read."""
        request.reservation_id = reservation.id if reservation else ""
        handoffs = [choice.handoff for choice in request.continuation.choices if choice.handoff]
        try:
            with self._watching(done := self.decode_stream.start(request, on_event, call_id)):
                del request  # It may be large, and the answer long.
                await done
        except BaseException:
            # The call may never have arrived. If it did, the worker ignores this.
            if handoffs:
                self._send_later(self._decode.Release, wb.ReleaseRequest(handoffs=handoffs))
            raise
        if reservation:
            self.room.close(reservation, taken_up=True)

    def _send_later(self, method: Any, request: Any) -> None:
        async def send() -> None:
            # A long freeze breaks the connection under the first try. After the second, the lease is the backstop.
            deadline = clock.now() + _CLEAN_UP_SECONDS
            for _ in range(2):
                with contextlib.suppress(grpc.RpcError, grpc.aio.UsageError):
                    await method(request, timeout=max(0, deadline - clock.now()), wait_for_ready=True)
                    return

        self._clean_up.spawn(send())
