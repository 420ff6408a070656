"""Keeps in touch with whatever worker is at one address."""

import asyncio
import logging
from collections.abc import Callable

import grpc

from pdserve import net, rpc
from pdserve.router.config import RouterConfig
from pdserve.router.worker import Worker
from pdserve_engine.tasks import Background
from pdserve_proto.v1 import worker_pb2 as wb
from pdserve_proto.v1 import worker_pb2_grpc as stubs

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.1
_ALIVE = (wb.WORKER_STATE_SERVING, wb.WORKER_STATE_DRAINING)


class Member:
    def __init__(
        self, role: str, address: str, name: str | None, config: RouterConfig, on_change: Callable[[], None]
    ) -> None:
        """`name` is the DNS name that the address came from."""
        self.role = role
        self.address = address
        self.aliases = {address, net.join(name, net.split(address)[1]) if name else address}
        self.worker: Worker | None = None
        self.problem = "not reached yet"
        self.leaving = False
        self._timeout = config.worker_timeout_seconds
        self._on_change = on_change
        self._channel = rpc.channel(address, config.worker_tls, name)
        self._stub = stubs.WorkerServiceStub(self._channel)
        self._clean_up = Background()

    def set_leaving(self, leaving: bool) -> None:
        """A member that is leaving gets no new requests, and keeps the ones that it has."""
        self.leaving = leaving
        if self.worker and self.worker.leaving != leaving:
            self.worker.leaving = leaving
            self._on_change()

    async def run(self) -> None:
        try:
            while True:
                try:
                    problem = await self._connect()
                except grpc.RpcError as error:
                    problem = f"unreachable: {error.details()}"
                if problem.partition(":")[0] != self.problem.partition(":")[0]:
                    logger.warning("worker left out", extra={"address": self.address, "reason": problem})
                self.problem = problem
                await asyncio.sleep(_RETRY_SECONDS if problem.startswith("unreachable") else 5 * _RETRY_SECONDS)
        finally:
            await self._clean_up.close(grace=1)
            await self._channel.close()

    async def _connect(self) -> str:
        """Returns, once the worker is lost, why."""
        info = await self._stub.GetInfo(wb.GetInfoRequest(), timeout=self._timeout)
        worker = Worker(self.address, self._channel, info, self._clean_up)
        if worker.role != self.role:
            return f"it is a {worker.role} worker, but was given as --{self.role}"
        async with Background() as tasks:
            watching = tasks.spawn(self._watch(worker))
            ends = [watching, tasks.spawn(worker.lost.wait())]
            if self.role == "decode":
                ends.append(tasks.spawn(worker.link.run()))
            try:
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            finally:
                worker.lose()
                self.worker = None
                self._on_change()
            return watching.result() if watching.done() else "unreachable: the connection broke"

    async def _watch(self, worker: Worker) -> str:
        """gRPC answers pings for a frozen process, so only these heartbeats show that a worker is alive."""
        call = self._stub.WatchStatus(wb.WatchStatusRequest())
        try:
            while True:
                async with asyncio.timeout(self._timeout):
                    status = await call.read()
                if status is grpc.aio.EOF:
                    return "unreachable: it hung up"
                if status.state not in _ALIVE:
                    return "its engine has stalled or died"
                self._update(worker, status)
        except TimeoutError:
            return f"unreachable: silent for {self._timeout:g} s"
        except grpc.RpcError as error:
            return f"unreachable: {error.details()}"
        finally:
            call.cancel()

    def _update(self, worker: Worker, status: wb.WorkerStatus) -> None:
        changed = status.state != worker.status.state
        worker.update(status)
        if self.worker is None:
            self.worker, self.problem, worker.leaving = worker, "", self.leaving
            logger.info("worker joined", extra={"address": self.address, "worker": worker.id})
        if changed:
            self._on_change()
