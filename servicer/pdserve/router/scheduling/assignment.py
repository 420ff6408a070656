"""One attempt's place on its workers, and its part in the router's accounts of their load and their caches."""

import contextlib
from typing import Generic

from pdserve.contract.capacity import Capacity
from pdserve.contract.load import Load, Work
from pdserve.router.scheduling.placement import Placement, starts_late
from pdserve.router.scheduling.score import PromptEstimate
from pdserve.router.scheduling.view import W
from pdserve.runtime import clock
from pdserve_proto.v1 import worker_pb2 as wb


class Assignment(Generic[W]):
    """A granted placement. It counts as load at once, so the next request sees it before any worker reports it."""

    def __init__(
        self,
        placement: Placement[W],
        prompt: PromptEstimate,
        room: wb.ReserveRequest,
        gap: float | None,
        tenant: str,
        suspected: bool,
    ) -> None:
        """`gap` is the token gap under `--placement auto`, and otherwise None."""
        self.placement = placement
        self.weights = ""
        """The digest of the adapter that its workers are to use, if the model is one."""
        self.prefill, self.decode = prefill, decode = placement.prefill, placement.decode
        self._computes = worker = placement.computes
        self.first_token_seconds = prompt.first_token(worker, clock.now())
        """The predicted time to the first token."""
        self._waited_for_room = bool(decode.room.asked and decode.room.asked.granted)
        self.reservation = decode.room.take(room) if decode.role == "decode" else None
        self.quarantine = contextlib.ExitStack() if suspected else None
        """Holds its turns on the workers while its request is suspected of killing them."""
        self._prompt = prompt
        self._gap = gap
        self.work = prompt.work(worker)
        self.own_wait_seconds = worker.speeds.computing(worker.window.by_tenant.get(tenant, Work())) / worker.ranks
        """The predicted wait for the prompts that its own tenant has on that worker. Other tenants' may pass it."""
        self._tenant = tenant
        worker.window.change(tenant, self.work)
        worker.window.isolated |= suspected
        self._loads: dict[W, Load] = {}
        for each in filter(None, (prefill, decode)):
            computes = each is worker
            self._count(each, streams=computes and each is decode, backlog=self.work if computes else None)
        self._prefixes = worker.fleet.prefixes
        self._hashes = prompt.hashes.values(with_media=True)
        self._new_hashes = self._prefixes.lacking(worker, self._hashes)
        self._prefixes.note(worker, self._hashes, 0)
        if worker.role == "prefill" and (prefix := prompt.hits.longest.get(worker)):
            self._prefixes.used(prefix)

    def _count(self, worker: W, streams: bool = False, backlog: Work | None = None) -> None:
        choices = self._prompt.choices
        load = Load(choices, choices * streams, backlog or Work())
        worker.change_own(self._loads.get(worker, Load()), load)
        self._loads[worker] = load

    def _leave(self, worker: W) -> None:
        worker.change_own(self._loads.pop(worker), Load())

    def _leave_window(self) -> None:
        self._computes.window.change(self._tenant, Work() - self.work)
        self._computes.window.isolated &= not self.quarantine

    @property
    def _computing(self) -> bool:
        return bool(self._loads.get(self._computes, Load()).backlog.prompts)

    def hint(self, worker: W, tier: str = "") -> wb.Hint:
        """What the call tells that worker, for it to pass on to the other routers."""
        hint = wb.Hint(router_id=worker.fleet.router_id, weights=self.weights)
        if worker is self._computes:
            hint.MergeFrom(wb.Hint(work=self.work.to_proto(), marks=self._hashes, token_gap_seconds=self._gap))
            hint.chunk_tokens, hint.tier = self.placement.chunk_tokens, tier
        elif worker is self.decode and self._gap is not None:
            hint.marks.extend(self._prompt.hashes.values(with_media=False))
            hint.work.tokens = self._prompt.work(worker).tokens
            hint.token_gap_seconds = self._gap
        return hint

    def computed(self, tokens: int = 0, cached: int = 0) -> None:
        """The prompt has left the backlog. The counts are the worker's, if it has given any."""
        if not self._computing:
            return
        worker = self._computes
        self._leave_window()
        # The hashes are noted again: another request with this prefix may have failed meanwhile, and removed them.
        self._prefixes.note(worker, self._hashes, tokens - cached + min(cached, int(self._prompt.loaded(worker))))
        if tokens:
            worker.fleet.tiers.note(worker, self._hashes, tokens - cached)
            worker.correct_trust(self._prompt.cached(worker) * tokens / max(1, self._prompt.tokens), cached)
        self._count(worker, streams=worker is self.decode)

    def handed_over(self) -> None:
        """Prefill has answered, so the rest is decode's."""
        assert self.prefill
        self._leave(self.prefill)
        self._count(self.decode, streams=True)

    def loaded(self) -> None:
        """Decode has the prompt's KV, and so has it cached for the next turn."""
        if self._gap is not None and self.decode is not self._computes:
            hashes = self._prompt.hashes.values(with_media=False)
            self._prefixes.note(self.decode, hashes, self._prompt.work(self.decode).tokens)

    def held_up(self) -> bool:
        """Whether decode is so busy that a first token sent now may be followed by too long a gap."""
        return self._gap is not None and starts_late(self.decode, self._prompt.choices, self._gap)

    def starts_at_once(self, tokens: int) -> bool:
        """Whether decode is sure to have room, now that the prompt's length is known, and is not held up."""
        assert self.reservation
        room, needed = self.decode.room, Capacity.needed(self.decode.footprint, self._prompt.choices, tokens, True)
        fits = room.free.sequences >= 0 and (needed - self.reservation.size).fits(room.free_for(needed))
        return fits and not (self._waited_for_room or self.held_up())

    def leave_quarantine(self) -> None:
        if self.quarantine:
            self.quarantine.close()
            self.quarantine = None
            self.decode.fleet.on_room()

    def close(self) -> None:
        if self.reservation:
            self.decode.room.close(self.reservation)
        if self._computing:
            self._prefixes.forget(self._computes, self._new_hashes)
            self._leave_window()
        self.leave_quarantine()
        for worker in list(self._loads):
            self._leave(worker)
