"""A router's reservations on one decode worker, and that worker's last report of its room."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pdserve.contract.capacity import Capacity
from pdserve_engine.footprint import Footprint
from pdserve_proto.v1 import worker_pb2 as wb


@dataclass(eq=False)
class ReservationHandle:
    """The router's side of one reservation, which it has asked for or taken."""

    request: wb.ReserveRequest
    size: Capacity
    granted: bool = False

    @property
    def id(self) -> str:
        return self.request.reservation_id


class RoomView:
    """Sends reservations to one decode worker, and follows its answers."""

    def __init__(self, footprint: Footprint, send: Callable[[wb.DecodeManyRequest], None]) -> None:
        self.capacity = self.free = Capacity()
        self.waiting = self.watchers = 0
        self.unreported = Capacity()
        """The room that this router has taken without asking, which `free` does not show yet."""
        self.asked: ReservationHandle | None = None
        """The reservation that waits at the worker. It goes to whichever request is first in the router's queue."""
        self._footprint = footprint
        self._ranks: Sequence[wb.Amount] = ()
        self._send = send
        self._open: dict[str, ReservationHandle] = {}
        self._unreported: dict[str, Capacity] = {}

    @property
    def choices(self) -> int:
        """The choices that run on the worker or are reserved there, from all callers."""
        return self.capacity.sequences - self.free.sequences + self.unreported.sequences

    def size_of(self, request: wb.ReserveRequest) -> Capacity:
        return Capacity.needed(self._footprint, request.choices, request.tokens, not request.local)

    def free_for(self, size: Capacity) -> Capacity:
        """The part of `free` that choices of this size can use, since each has to fit on one rank."""
        if not self._ranks:
            return self.free
        each = max(1, size.blocks // size.sequences)
        count = sum(max(0, min(rank.sequences, rank.pool_blocks // each)) for rank in self._ranks)
        return self.free.capped(Capacity(count, count * each, self.free.load_bytes))

    def has_room(self, wanted: wb.ReserveRequest, may_assume: bool) -> bool:
        """Whether `take` may be called. With `may_assume`, the last report stands in for the worker's answer."""
        size = self.size_of(wanted)
        if self.asked:  # It may have been granted for a smaller request.
            return self.asked.granted and (size - self.asked.size).fits(self.free_for(size) - self.unreported)
        if not (may_assume and self.watchers) or self.waiting:
            return False
        # There has to be room even if every router takes as much as this one before the next report.
        return ((self.unreported + size.capped(self.capacity)) * self.watchers).fits(self.free_for(size))

    def _reserve(self, wanted: wb.ReserveRequest, earlier: ReservationHandle | None, begun: bool) -> ReservationHandle:
        message = wb.DecodeManyRequest(reserve=wanted)
        message.reserve.reservation_id = earlier.id if earlier else secrets.token_hex(8)
        message.reserve.begun = begun
        reservation = ReservationHandle(message.reserve, self.size_of(wanted))
        self._open[reservation.id] = reservation
        self._send(message)
        return reservation

    def ask(self, wanted: wb.ReserveRequest) -> None:
        """Asks for room. A reservation that waits keeps its size, since its grant may be on its way."""
        asked = self.asked
        if asked is None or asked.granted:
            self.asked = self._reserve(wanted, asked, begun=False)
        elif (asked.request.resume, asked.request.priority) != (wanted.resume, wanted.priority):
            again = wb.ReserveRequest()
            again.CopyFrom(asked.request)
            again.resume, again.priority = wanted.resume, wanted.priority
            self.asked = self._reserve(again, asked, begun=False)

    def stop_asking(self) -> None:
        if self.asked:
            self.close(self.asked)
            self.asked = None

    def take(self, wanted: wb.ReserveRequest) -> ReservationHandle:
        """Takes what has been granted, if anything, and otherwise room that the last report has shown."""
        granted, size = None, self.size_of(wanted)
        if self.asked and self.asked.granted:
            granted, self.asked = self.asked, None
            if size.fits(granted.size):
                return granted
        reservation = self._reserve(wanted, granted, begun=True)
        self._unreported[reservation.id] = more = size - granted.size if granted else size
        self.unreported += more
        return reservation

    def close(self, reservation: ReservationHandle, taken_up: bool = False) -> None:
        """Ends a reservation. If a decode call has `taken_up` its room, the worker need not be told."""
        if self._open.pop(reservation.id, None) and not taken_up:
            self._send(wb.DecodeManyRequest(unreserve=reservation.id))

    def update(self, message: wb.DecodeManyResponse) -> None:
        for name in message.granted:
            if name in self._open:
                self._open[name].granted = True
            if name in self._unreported:
                self.unreported -= self._unreported.pop(name)
        if message.HasField("room"):
            room = message.room
            self.capacity, self.free = Capacity.from_proto(room.capacity), Capacity.from_proto(room.free)
            self.waiting, self.watchers = room.waiting, room.watchers
            self._ranks = list(room.ranks)
