"""One worker process, for as long as the router is in touch with it."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from typing import Any

import grpc

from pdserve import errors, tracing, validation
from pdserve.router.decode_link import DecodeLink, OnEvent
from pdserve_engine.errors import Kind, ServeError
from pdserve_engine.tasks import Background
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb
from pdserve_proto.v1 import worker_pb2_grpc as stubs

_CLEAN_UP_SECONDS = 30
# A larger call would hold up the shared stream, and one over the message limit would end it for everyone.
_SHARED_STREAM_BYTES = 1 << 20
_RECENT_HALF_LIFE_SECONDS = 10


class Worker:
    def __init__(self, address: str, channel: grpc.aio.Channel, info: wb.WorkerInfo, clean_up: Background) -> None:
        self.address = address
        self.info = info
        self.id = info.worker_id
        self.role = "prefill" if info.role == pb.ROLE_PREFILL else "decode"
        self.group = tuple(sorted(info.pairing.items()))
        self.status = wb.WorkerStatus()
        self.lost = asyncio.Event()
        self.leaving = False
        self.reserved = 0
        self._other_routers = 0
        self._recent, self._recent_at = 0.0, 0.0
        self._clean_up = clean_up
        self._calls: set[Any] = set()
        self._prefill = stubs.PrefillServiceStub(channel)
        self._decode = stubs.DecodeServiceStub(channel)
        self.link = DecodeLink(self._decode)

    @property
    def serving(self) -> bool:
        return self.status.state == wb.WORKER_STATE_SERVING and not self.leaving and not self.lost.is_set()

    @property
    def load(self) -> int:
        return self.reserved + self._other_routers

    def recent(self, now: float) -> float:
        """How often it was chosen lately."""
        return float(self._recent * 0.5 ** ((now - self._recent_at) / _RECENT_HALF_LIFE_SECONDS))

    def update(self, status: wb.WorkerStatus) -> None:
        self.status = status
        self._other_routers = max(0, status.requests - self.reserved)

    @contextlib.contextmanager
    def reserve(self, choices: int) -> Iterator[None]:
        now = time.monotonic()
        self._recent, self._recent_at = self.recent(now) + 1, now
        self.reserved += choices
        try:
            yield
        finally:
            self.reserved -= choices

    def lose(self) -> None:
        """Fails its calls. A frozen worker would leave them open for ever."""
        self.lost.set()
        for call in list(self._calls):
            call.cancel()

    def require_serving(self) -> None:
        if not self.serving:
            raise ServeError(Kind.DRAINING, f"the {self.role} worker at {self.address} has left")

    @contextlib.contextmanager
    def _watching(self, call: Any) -> Iterator[None]:
        """Gives a call's failure its kind, and cancels the call on the way out."""
        self._calls.add(call)
        try:
            if self.lost.is_set():
                raise self._gone()
            yield
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            raise self._gone() from None
        except grpc.RpcError as error:
            failure = errors.from_rpc(error)
            if failure.kind is Kind.UNAVAILABLE:
                self.lose()
                raise self._gone() from None
            raise failure from None
        finally:
            self._calls.discard(call)
            call.cancel()

    def _gone(self) -> ServeError:
        if self.status.state == wb.WORKER_STATE_DRAINING:
            return ServeError(Kind.DRAINING, f"the {self.role} worker at {self.address} has left")
        return ServeError(Kind.WORKER_LOST, f"the {self.role} worker at {self.address} died or froze")

    async def prefill(self, request: wb.PrefillRequest) -> wb.PrefillResponse:
        call = self._prefill.Prefill(request, metadata=tuple(tracing.headers().items()))
        with self._watching(call):
            response: wb.PrefillResponse = await call
            return response

    def abandon(self, prefill_id: str) -> None:
        self._send_later(self._prefill.Abandon, wb.AbandonRequest(prefill_id=prefill_id))

    async def decode(self, request: wb.DecodeRequest, on_event: OnEvent) -> None:
        """From here on the hand-offs are this worker's: nobody else may free what it might still read."""
        try:
            if validation.has_media(request.request) or request.ByteSize() > _SHARED_STREAM_BYTES:
                await self._decode_alone(request, on_event)
            else:
                with self._watching(done := self.link.start(request, on_event)):
                    await done
        except BaseException:
            # The call may never have arrived. If it did, the worker ignores this.
            if handoffs := [choice.handoff for choice in request.continuation.choices if choice.handoff]:
                self._send_later(self._decode.Release, wb.ReleaseRequest(handoffs=handoffs))
            raise

    async def _decode_alone(self, request: wb.DecodeRequest, on_event: OnEvent) -> None:
        call = self._decode.Decode(request, metadata=tuple(tracing.headers().items()))
        with self._watching(call):
            while (event := await call.read()) is not grpc.aio.EOF:
                if on_event(event):
                    return
        raise self._gone()

    def _send_later(self, method: Any, request: Any) -> None:
        async def send() -> None:
            with contextlib.suppress(grpc.RpcError, grpc.aio.UsageError):  # The lease is the backstop.
                await method(request, timeout=_CLEAN_UP_SECONDS, wait_for_ready=True)

        self._clean_up.spawn(send())
