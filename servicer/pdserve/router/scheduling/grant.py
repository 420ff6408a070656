"""A request's placement, with the room that it has there."""

import time

from pdserve.contract.capacity import Amount
from pdserve.router.fleet.worker_client import Worker
from pdserve.router.scheduling.assignment import Charge
from pdserve.router.scheduling.reservations import Reservation
from pdserve_proto.v1 import worker_pb2 as wb


class Grant:
    """Room on one worker or on a pair, until `close`."""

    def __init__(self, charge: Charge[Worker], wanted: wb.ReserveRequest) -> None:
        self.charge = charge
        self.placement = charge.placement
        self.prefill = charge.placement.prefill
        self.decode = decode = charge.placement.decode
        self.reservation: Reservation | None = None
        self._choices = wanted.choices
        self._asked = bool(decode.reservations.asked and decode.reservations.asked.granted)
        if decode.takes_reservations:
            self.reservation = decode.reservations.take(wanted)

    def starts_at_once(self, tokens: int) -> bool:
        """Whether decode is sure to have room, now that the prompt's length is known, and is in no long prompt."""
        view, reservation = self.decode.reservations, self.reservation
        if self.charge.held_up():
            return False
        if reservation is None:
            return True
        needed = Amount.needed(self.decode.footprint, self._choices, tokens, loads=True)
        fits = (needed - reservation.amount).fits(view.free_for(needed))
        return self.decode.serving and not self._asked and view.free.sequences >= 0 and fits

    def close(self) -> None:
        if self.reservation:
            self.decode.reservations.close(self.reservation)
        self.charge.close(time.monotonic())
