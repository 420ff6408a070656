"""Keeps in touch with whatever worker is at one address."""

import asyncio
import logging
from collections.abc import Callable, Set
from typing import Any, NamedTuple

import grpc

from pdserve.contract.revision import REVISION
from pdserve.router.fleet.worker_client import WorkerClient
from pdserve.router.scheduling.view import OVERDUE_SECONDS, FleetView, role_of
from pdserve.runtime import clock, text
from pdserve.transport import net
from pdserve_engine.process.tasks import Background
from pdserve_proto.v1 import worker_pb2 as wb
from pdserve_proto.v1 import worker_pb2_grpc as stubs

logger = logging.getLogger(__name__)

ROLES = frozenset({"prefill", "decode", "encode"})

_RETRY_SECONDS = 0.1
_LOOK_SECONDS = 0.1
# A worker counts as dead after this many refused connections in a row. A single one can follow a freeze.
_REFUSALS_OF_THE_DEAD = 2
_REFUSAL_SECONDS = 0.4
_ALIVE = (wb.WORKER_STATE_SERVING, wb.WORKER_STATE_DRAINING)


class _Problem(NamedTuple):
    summary: str
    detail: str = ""
    retry_seconds: float = 5 * _RETRY_SECONDS

    def __str__(self) -> str:
        return f"{self.summary}: {self.detail}" if self.detail else self.summary


_UNREACHABLE = "unreachable"
_ENGINE_LOST = _Problem("its engine has stalled or died")


def _unreachable(detail: str | None) -> _Problem:
    return _Problem(_UNREACHABLE, detail or "", _RETRY_SECONDS)


class Connection:
    def __init__(
        self,
        address: str,
        name: str | None,
        channel: grpc.aio.Channel,
        fleet: FleetView[WorkerClient],
        on_change: Callable[[], None],
    ) -> None:
        """`name` is the DNS name that the address came from."""
        self.role = ""
        """The last worker's role, or else the role that the address was given for. Empty if neither is known."""
        self.address = address
        self.name = name
        self.aliases = {address, net.join(name, net.split(address)[1]) if name else address}
        self.worker: WorkerClient | None = None
        self._missing: WorkerClient | None = None
        self.watched: WorkerClient | None = None
        """The last worker that was asked for its statuses, even if none has come yet."""
        self._problem: _Problem | None = _Problem("not reached yet")
        self.info: wb.WorkerInfo | None = None
        """What answers at the address, even if it is left out."""
        self._roles: Set[str] = frozenset()
        self.answered_at = self.refused_at = clock.now() - OVERDUE_SECONDS
        """When the address last said which worker is there, and when it last refused a connection."""
        self._listed_at = clock.now()
        self.missed_holders = False
        """The router has told its workers of a media id, which a worker that joins later has missed."""
        self._timeout = fleet.config.worker_timeout_seconds
        self._borrows = fleet.config.placement == "auto"
        self._fleet = fleet
        self._on_change = on_change
        self._channel = channel
        self._stub = stubs.WorkerServiceStub(self._channel)
        self._clean_up = Background()

    @property
    def problem(self) -> str:
        return str(self._problem or "")

    def allow(self, roles: Set[str]) -> None:
        """Says which roles a worker here may have. One of another role gets no new requests, and keeps its own."""
        self._roles = roles
        if not self.info and len(roles) == 1:
            (self.role,) = roles
        if (worker := self.worker) and worker.leaving != (worker.role not in roles):
            worker.leaving = worker.role not in roles
            self._on_change()

    @property
    def why_leaving(self) -> str:
        if self._roles:
            kind = "an encoder" if self.role == "encode" else f"a {self.role} worker"
            return f"it is {kind}, but was given as --{min(self._roles)}"
        return "its name no longer leads to it" if len(self.aliases) > 1 else "the router's file no longer names it"

    @property
    def misses_news(self) -> bool:
        """Whether a worker here would not hear of a media id's new file."""
        return self.role != "encode" and (self.worker is None or self.worker.lost.is_set())

    @property
    def hears_news(self) -> bool:
        """Whether a prefill or decode worker is in touch here."""
        return self.role != "encode" and not self.misses_news

    @property
    def is_joining(self) -> bool:
        """Whether a worker has answered, and its first status is still to come."""
        return self.worker is None and self.watched is not None and not self.watched.lost.is_set()

    @property
    def has_run_throughout(self) -> bool:
        """Whether the worker here was already running when the router learnt of the address."""
        return self.worker is not None and self.worker.started_at <= self._listed_at

    @property
    def worker_names(self) -> list[str]:
        """What other routers may know the worker here by."""
        return [self.address, self.watched.id] if self.watched else [self.address]

    def tell_holders(self, request: wb.ForgetMediaRequest) -> asyncio.Task[None] | None:
        """The task ends when the worker has been told, or is lost."""
        worker, self.missed_holders = self.watched, True
        if worker and worker.role != "encode" and not worker.lost.is_set():
            return self._clean_up.spawn(worker.forget_media(request))
        return None

    async def run(self) -> None:
        refusals = 0
        try:
            while True:
                try:
                    problem, refusals = await self._connect(), 0
                except grpc.RpcError as error:
                    problem = _unreachable(error.details())
                    refusals = refusals + 1 if error.code() is grpc.StatusCode.UNAVAILABLE else 0
                if problem.summary == _UNREACHABLE:
                    self.info = None
                if refusals >= _REFUSALS_OF_THE_DEAD:
                    self._settle(came_back=False)
                self._record(problem)
                # gRPC repeats its last error for as long as its next connection hangs, so it cannot be asked.
                if problem.summary == _UNREACHABLE and await net.refuses(self.address, _REFUSAL_SECONDS):
                    self.refused_at = clock.now()
                await asyncio.sleep(problem.retry_seconds)
        finally:
            self._settle(came_back=False)
            await self._clean_up.close(grace=1)
            await self._channel.close()

    def _settle(self, came_back: bool) -> None:
        """Tells the requests that were on the worker that was last lost what became of it."""
        if self._missing:
            self._missing.comes_back.set_result(came_back)
            self._missing = None

    def _record(self, problem: _Problem) -> None:
        if not self._problem or problem.summary != self._problem.summary:
            logger.warning("worker left out", extra={"address": self.address, "reason": str(problem)})
        self._problem = problem

    async def _connect(self) -> _Problem:
        """Follows the worker at this address until it is lost, and returns the reason."""
        self.info = info = await self._stub.GetInfo(wb.GetInfoRequest(), timeout=self._timeout)
        self.role, self.answered_at = role_of(info), clock.now()
        if info.contract_revision < REVISION:
            self._settle(came_back=False)
            release = text.line(info.version[:40])
            return _Problem(f"its release, {release}, is too old for this router: upgrade workers before routers")
        worker = WorkerClient(self.address, self._channel, info, self._fleet, self._clean_up)
        if self._missing and self._missing.id != worker.id:
            self._settle(came_back=False)
        if worker.role not in self._roles:
            return _Problem(self.why_leaving)
        async with Background() as tasks:
            statuses, silence = tasks.spawn(self._watch(worker)), tasks.spawn(self._until_silent(worker))
            ends: list[asyncio.Task[Any]] = [statuses, silence, tasks.spawn(worker.lost.wait())]
            if self.role == "decode" or (self._borrows and info.lends):
                ends.append(tasks.spawn(worker.decode_stream.run()))
            try:
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
                if worker.gave_notice:
                    statuses.cancel()
                    self._remove(worker)
                    self._record(_ENGINE_LOST)
                    # The worker is still refusing calls that came after the loss. That shows they did not cause it.
                    await asyncio.sleep(OVERDUE_SECONDS)
                    return _ENGINE_LOST
            finally:
                worker.lose()
                self._remove(worker)
            ended = (each.result() for each in (statuses, silence) if each.done())
            return next(ended, _unreachable("the connection broke"))

    def _remove(self, worker: WorkerClient) -> None:
        self._fleet.prefixes.remove(worker)
        self._fleet.tiers.leave(worker)
        self._missing, self.worker = self.worker or self._missing, None
        self._on_change()

    async def _until_silent(self, worker: WorkerClient) -> _Problem:
        """Counts its own looks and not the clock, so that a stall of the router does not pass for the worker's."""
        silent, heard_at = 0.0, worker.heard_at
        # Replies wait for notices of media ids, and a link that is cut in one direction still brings statuses.
        deaf, answered = 0.0, 0
        while max(silent, deaf) < self._timeout:
            await asyncio.sleep(_LOOK_SECONDS)
            seconds = min(worker.look(), 2 * _LOOK_SECONDS)
            silent = silent + seconds if worker.heard_at == heard_at else 0
            deaf = deaf + seconds if worker.notices_sent > worker.notices_answered == answered else 0
            heard_at, answered = worker.heard_at, worker.notices_answered
        how = "silent" if silent >= deaf else "no answer to a call"
        return _unreachable(f"{how} for {self._timeout:g} s")

    async def _watch(self, worker: WorkerClient) -> _Problem:
        """gRPC answers pings for a frozen process, so only these heartbeats show that a worker is alive."""
        # A worker that joins again may have missed news of media ids, from any router.
        again, self.watched = self.watched is not None and self.watched.id == worker.id, worker
        request = wb.WatchStatusRequest(router_id=self._fleet.router_id, timeout_seconds=self._timeout)
        request.forget_holders = again or self.missed_holders
        call = self._stub.WatchStatus(request)
        try:
            while True:
                if (status := await call.read()) is grpc.aio.EOF:
                    return _unreachable("it hung up")
                if status.state not in _ALIVE:
                    worker.update(status)
                    worker.take_notice()
                    if status.state == wb.WORKER_STATE_DEAD:
                        self._settle(came_back=False)
                    return _ENGINE_LOST
                self._update(worker, status)
        except grpc.RpcError as error:
            return _unreachable(error.details())
        finally:
            call.cancel()

    def _update(self, worker: WorkerClient, status: wb.WorkerStatus) -> None:
        changed = (status.state, status.closing) != (worker.status.state, worker.status.closing)
        worker.update(status)
        changed |= worker.update_adapters(status.adapters)
        if self.worker is None:
            self.worker, self._problem, worker.leaving = worker, None, worker.role not in self._roles
            self._settle(came_back=True)
            logger.info("worker joined", extra={"address": self.address, "worker": worker.id})
        if changed:
            self._on_change()
