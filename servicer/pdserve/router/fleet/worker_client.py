"""One worker process, for as long as the router is in touch with it."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from pdserve.contract import errors
from pdserve.router.fleet.decode_stream import DecodeLink, OnEvent
from pdserve.router.fleet.prefill_streams import PrefillLink
from pdserve.router.scheduling.reservations import Reservation, Reservations
from pdserve.router.scheduling.view import OVERDUE_SECONDS, Survey, WorkerView
from pdserve.telemetry import tracing
from pdserve_engine.errors import Kind, ServeError
from pdserve_engine.process.tasks import Background
from pdserve_proto.v1 import worker_pb2 as wb
from pdserve_proto.v1 import worker_pb2_grpc as stubs

_CLEAN_UP_SECONDS = 30
# A larger call would hold up the shared stream, and one over the message limit would end it for everyone.
_SHARED_STREAM_BYTES = 1 << 20


class Worker(WorkerView):
    """A worker's view, and the calls to it."""

    def __init__(
        self,
        address: str,
        channel: grpc.aio.Channel,
        info: wb.WorkerInfo,
        survey: Survey,
        clean_up: Background,
        on_room: Callable[[], None],
    ) -> None:
        super().__init__(address, info, survey, time.monotonic())
        self.lost = asyncio.Event()
        self.comes_back: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        """Once it is lost: whether the same process joins again, as one that only froze does."""
        self.gave_notice = False
        """Its own process said that the engine is lost, so it can still answer the calls that are open."""
        self.load_when_lost = 0
        self.leaving = False
        self.warming = False
        """Its first transfers are being made, so other workers are preferred."""
        self._engine_alive_at, self._confirmed_at = self.heard_at, -math.inf
        self._looked_at, self._stalled_at = self.heard_at, -math.inf
        self.told_since = math.inf
        """Since when it has known the holders of media ids."""
        self._on_room = on_room
        self._clean_up = clean_up
        self._calls: set[Any] = set()
        self._common = stubs.WorkerServiceStub(channel)
        self._prefill = stubs.PrefillServiceStub(channel)
        self._decode = stubs.DecodeServiceStub(channel)
        self._prefill_link = PrefillLink(self._prefill)
        self.link = DecodeLink(self._decode, self._on_message)
        self.reservations = Reservations(info, self.link.send)
        self.takes_reservations = self.role == "decode" and info.max_sequences > 0
        if self.takes_reservations:
            self.link.send(wb.DecodeManyRequest(watch_room=True))

    @property
    def serving(self) -> bool:
        return self.status.state == wb.WORKER_STATE_SERVING and not self.leaving and not self.lost.is_set()

    def look(self) -> float:
        """Call it often. Returns the time since the last call, which is long only if the router has stalled."""
        now = time.monotonic()
        seconds, self._looked_at = now - self._looked_at, now
        if seconds > OVERDUE_SECONDS:
            self._stalled_at = now
        return seconds

    def update(self, status: wb.WorkerStatus, now: float) -> None:
        super().update(status, now)
        self.told_since = now - status.holders_seconds
        self._engine_alive_at = max(self._confirmed_at, self.heard_at - status.engine_silent_seconds)
        if not self.takes_reservations:
            self.other_routers = max(0, status.requests - self.reserved)
        if self.info.prefills_in_turn and self.serving:
            self._prefill_link.keep_open(now)
        self._on_room()

    def _on_message(self, message: wb.DecodeManyResponse) -> None:
        self.heard_at = time.monotonic()
        if message.granted or message.HasField("room"):
            view = self.reservations
            view.update(message)
            taken = view.capacity.sequences - view.free.sequences + view.unreported.sequences
            self.other_routers = max(0, taken - self.reserved)
            self._on_room()

    def weights(self, model: str) -> str:
        """The digest of its adapter of that name. Empty if it has none."""
        return self.info.adapters.get(model, "")

    def let_go(self, choices: int) -> None:
        super().let_go(choices)
        self._on_room()

    def take_notice(self) -> None:
        """No more calls go to it."""
        self.gave_notice |= not self.lost.is_set()
        self._mark_lost()

    def _mark_lost(self) -> None:
        if not self.lost.is_set():
            self.load_when_lost = self.reserved + self.status.streams + self.status.backlog.prompts
            self.lost.set()

    def lose(self) -> None:
        """Fails its calls. A frozen worker would leave them open for ever."""
        self._mark_lost()
        self._prefill_link.close()
        for call in list(self._calls):
            call.cancel()

    def require_present(self) -> None:
        """One that takes reservations honours them while it drains."""
        if self.lost.is_set():
            raise self._gone(math.inf)
        if self.status.closing or not (self.serving or self.takes_reservations):
            raise ServeError(Kind.DRAINING, f"the {self.role} worker at {self.address} has left")

    @contextlib.contextmanager
    def _watching(self, call: Any = None) -> Iterator[None]:
        """Gives a failure its kind, and cancels `call` on the way out."""
        if call:
            self._calls.add(call)
        sent_at = time.monotonic()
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
            if call:
                self._calls.discard(call)
                call.cancel()

    def _heeded(self, failure: ServeError) -> ServeError:
        """A call can learn that the engine is lost before any status says so. No resume should come back meanwhile."""
        if failure.kind is Kind.WORKER_LOST:
            self.take_notice()
        return failure

    def _gone(self, sent_at: float) -> ServeError:
        """A call that was sent after the worker had fallen silent cannot be why. Nor can a router that has just stalled
        tell a death from a drain that it missed."""
        if self.status.state == wb.WORKER_STATE_DRAINING:
            return ServeError(Kind.DRAINING, f"the {self.role} worker at {self.address} has left")
        problem = f"the {self.role} worker at {self.address} died or froze"
        self.look()
        missed = self._looked_at - self._stalled_at < OVERDUE_SECONDS
        earlier = sent_at - self._engine_alive_at > OVERDUE_SECONDS
        return ServeError(Kind.WORKER_LOST, problem, failed_earlier=earlier or missed)

    async def confirm(self) -> None:
        """Returns once it has shown that it is alive. It has been sent no request, so none is to blame if it is not."""
        # A reply that lay unread while the router stood still is old, so it is asked once more.
        for _ in range(2):
            asked_at = time.monotonic()
            try:
                with self._watching(call := self._common.GetInfo(wb.GetInfoRequest(ask_engine=True))):
                    await call
            except ServeError as error:
                error.failed_earlier = True
                raise
            self.look()
            if self._stalled_at < asked_at:
                break
        self._engine_alive_at = self._confirmed_at = time.monotonic()

    async def prefill(self, request: wb.PrefillRequest) -> wb.PrefillResponse:
        trace = tuple(tracing.headers().items())  # Only a call of its own can have headers.
        if self._prefill_link.free and not trace:
            with self._watching():
                if answered := await self._prefill_link.ask(request):
                    return answered
        call = self._prefill.Prefill(request, metadata=trace)
        with self._watching(call):
            response: wb.PrefillResponse = await call
            return response

    async def render(self, request: wb.RenderRequest) -> wb.RenderResponse:
        call = self._common.Render(request, metadata=tuple(tracing.headers().items()))
        with self._watching(call):
            response: wb.RenderResponse = await call
            return response

    async def find_media(self, request: wb.FindMediaRequest, seconds: float | None) -> wb.FindMediaResponse | None:
        """None if it is lost, or has not answered in time."""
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

    async def forget_media(self, request: wb.ForgetMediaRequest) -> None:
        try:
            with self._watching(call := self._common.ForgetMedia(request)):
                await call
        except ServeError:
            if not self.lost.is_set():
                self.lose()  # It is told to forget all of its holders when it joins again.

    def abandon(self, prefill_id: str) -> None:
        self._send_later(self._prefill.Abandon, wb.AbandonRequest(prefill_id=prefill_id))

    async def decode(
        self,
        request: wb.DecodeRequest,
        on_event: OnEvent,
        reservation: Reservation | None = None,
        has_media: bool = False,
    ) -> None:
        """From here on the hand-offs are this worker's: nobody else may free what it might still read."""
        request.reservation_id = reservation.id if reservation else ""
        try:
            if has_media or request.ByteSize() > _SHARED_STREAM_BYTES:
                await self._decode_alone(request, on_event, reservation)
            else:
                with self._watching(done := self.link.start(request, on_event)):
                    await done
                if reservation:
                    self.reservations.close(reservation, taken_up=True)
        except BaseException:
            # The call may never have arrived. If it did, the worker ignores this.
            if handoffs := [choice.handoff for choice in request.continuation.choices if choice.handoff]:
                self._send_later(self._decode.Release, wb.ReleaseRequest(handoffs=handoffs))
            raise

    async def _decode_alone(
        self, request: wb.DecodeRequest, on_event: OnEvent, reservation: Reservation | None
    ) -> None:
        call = self._decode.Decode(request, metadata=tuple(tracing.headers().items()))
        with self._watching(call):
            while (event := await call.read()) is not grpc.aio.EOF:
                if reservation:  # This call may have overtaken it, and so not have taken it up.
                    self.reservations.close(reservation)
                if on_event(event):
                    return
            raise self._gone(time.monotonic())

    def _send_later(self, method: Any, request: Any) -> None:
        async def send() -> None:
            # A long freeze breaks the connection under the first try. After the second, the lease is the backstop.
            deadline = time.monotonic() + _CLEAN_UP_SECONDS
            for _ in range(2):
                with contextlib.suppress(grpc.RpcError, grpc.aio.UsageError):
                    await method(request, timeout=max(0, deadline - time.monotonic()), wait_for_ready=True)
                    return

        self._clean_up.spawn(send())
