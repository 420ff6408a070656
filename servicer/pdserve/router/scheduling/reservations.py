"""A router's reservations on one decode worker, and that worker's last report of its room."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pdserve.contract.capacity import Amount, footprint_of
from pdserve_proto.v1 import worker_pb2 as wb


@dataclass(eq=False)
class Reservation:
    """Room on a decode worker, asked for or taken."""

    request: wb.ReserveRequest
    amount: Amount
    granted: bool = False

    @property
    def id(self) -> str:
        return self.request.reservation_id


class Reservations:
    """Sends reservations to one decode worker, and follows its answers."""

    def __init__(self, info: wb.WorkerInfo, send: Callable[[wb.DecodeManyRequest], None]) -> None:
        self.capacity = self.free = Amount()
        self.waiting = self.watchers = 0
        self.unreported = Amount()
        """Taken without asking, and not yet in `free`."""
        self.asked: Reservation | None = None
        """The one that waits at the worker, for whichever request is first in the router's queue when it is granted."""
        self._footprint = footprint_of(info)
        self._ranks: Sequence[wb.Amount] = ()
        self._send = send
        self._open: dict[str, Reservation] = {}
        self._unreported: dict[str, Amount] = {}

    def amount(self, request: wb.ReserveRequest) -> Amount:
        return Amount.needed(self._footprint, request.choices, request.tokens, not request.local)

    def free_for(self, amount: Amount) -> Amount:
        """The part of `free` that choices of this size can use, since each has to fit on one rank."""
        if not self._ranks:
            return self.free
        each = max(1, amount.blocks // amount.sequences)
        count = sum(max(0, min(rank.sequences, rank.pool_blocks // each)) for rank in self._ranks)
        return self.free.capped(Amount(count, count * each, self.free.load_bytes))

    def _reserve(self, wanted: wb.ReserveRequest, earlier: Reservation | None, begun: bool) -> Reservation:
        message = wb.DecodeManyRequest(reserve=wanted)
        message.reserve.reservation_id = earlier.id if earlier else secrets.token_hex(8)
        message.reserve.begun = begun
        reservation = Reservation(message.reserve, self.amount(wanted))
        self._open[reservation.id] = reservation
        self._send(message)
        return reservation

    def ask(self, wanted: wb.ReserveRequest) -> None:
        """Asks for this much. An earlier question stands, since its answer may be on its way, but takes this rank."""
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

    def take(self, wanted: wb.ReserveRequest) -> Reservation:
        """Takes what has been granted, if anything, and otherwise room that is plainly there."""
        granted, amount = None, self.amount(wanted)
        if self.asked and self.asked.granted:
            granted, self.asked = self.asked, None
            if amount.fits(granted.amount):
                return granted
        reservation = self._reserve(wanted, granted, begun=True)
        self._unreported[reservation.id] = more = amount - granted.amount if granted else amount
        self.unreported += more
        return reservation

    def close(self, reservation: Reservation, taken_up: bool = False) -> None:
        """`taken_up`: the worker has ended it by itself."""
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
            self.capacity, self.free = Amount.from_proto(room.capacity), Amount.from_proto(room.free)
            self.waiting, self.watchers = room.waiting, room.watchers
            self._ranks = list(room.ranks)
