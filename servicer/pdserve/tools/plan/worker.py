"""A simulated worker: an engine, its room, and the reports that it sends to each router."""

from collections.abc import Callable

from msgspec.structs import asdict

from pdserve.router.scheduling.view import Survey, WorkerView
from pdserve.tools.plan.clock import Clock
from pdserve.tools.plan.engine import Engine, Machine, Served
from pdserve.worker.capacity.account import NEWS_SECONDS, Activity, Watcher
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb

ROUND_TRIP_SECONDS = 0.002


class Worker:
    """One worker as it really is. Routers see only a `View` of it."""

    def __init__(self, name: str, role: pb.Role, clock: Clock, machine: Machine) -> None:
        self.clock = clock
        self.machine = machine
        self.engine = Engine(clock, machine)
        self.activity = Activity(machine.kv_tokens)
        self.views: list[View] = []
        self.lent: dict[Served, Callable[[], None]] = {}
        """The answers that it generates as a prefill worker, each with the way to take it back."""
        self.requests = self.blocks_held = 0
        self.info = wb.WorkerInfo(
            worker_id=name,
            role=role,
            kv_block_size=machine.block_size,
            kv_blocks=machine.blocks,
            kv_groups=map(asdict, machine.footprint.groups),
            in_flight_tokens=machine.footprint.in_flight_tokens,
            kv_tokens=machine.kv_tokens,
            max_sequences=machine.max_sequences,
            step_tokens=machine.step_tokens,
            lends=role == pb.ROLE_PREFILL,
        )

    def has_room(self, blocks: int) -> bool:
        fits = self.blocks_held + blocks <= self.info.kv_blocks
        return not self.requests or (self.requests < self.machine.max_sequences and fits)

    def hold(self, requests: int, blocks: int) -> None:
        """Negative numbers give room back. Reservations keep routers from overfilling it, so all see this at once."""
        self.requests += requests
        self.blocks_held += blocks
        for view in self.views:
            view.follow_room()


class View(WorkerView):
    """One router's view of a simulated worker. Other routers' work reaches it late, as through `WatchStatus`."""

    def __init__(self, worker: Worker, survey: Survey, on_room: Callable[[], None]) -> None:
        super().__init__(worker.info.worker_id, worker.info, survey, 0)
        self.worker = worker
        self._on_room = on_room
        self._watcher = Watcher(survey.router_id, self._report_soon)
        self._due = False
        self._speeds = worker.machine.speeds.to_proto()
        worker.activity.watchers.add(self._watcher)
        worker.views.append(self)
        self._report()

    def overdue(self, now: float) -> bool:
        return False

    def follow_room(self) -> None:
        self.other_routers = max(0, self.worker.requests - self.reserved)
        self.free_kv = 1 - self.worker.blocks_held / self.info.kv_blocks
        self._on_room()

    def _report_soon(self) -> None:
        if not self._due:
            self._due = True
            clock = self.worker.clock
            clock.after(max(ROUND_TRIP_SECONDS, self.heard_at + NEWS_SECONDS - clock.now), self._report)

    def _report(self) -> None:
        self._due = False
        status = wb.WorkerStatus(state=wb.WORKER_STATE_SERVING, speeds=self._speeds)
        self.worker.activity.report(self._watcher, status)
        self.update(status, self.worker.clock.now)
        self.speeds = self.worker.machine.speeds  # Here a zero is a figure, and in a report it is none.
        self.follow_room()
