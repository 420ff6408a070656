"""Finds workers for the request whose turn it is: filter, score, reserve."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Generic

from pdserve.contract.affinity import affinity_key
from pdserve.router.scheduling import filters, placement
from pdserve.router.scheduling.assignment import Assignment
from pdserve.router.scheduling.filters import Candidates
from pdserve.router.scheduling.placement import Options, Placement, Wait
from pdserve.router.scheduling.request import SchedulingRequest
from pdserve.router.scheduling.score import PromptEstimate
from pdserve.router.scheduling.view import FleetView, W
from pdserve.runtime import clock
from pdserve_engine.errors import invalid
from pdserve_proto.v1 import worker_pb2 as wb


class Placer(Generic[W]):
    def __init__(self, fleet: FleetView[W]) -> None:
        self.asking: set[W] = set()
        """The workers at which a reservation waits."""
        self._fleet = fleet
        self._last_suspect: Assignment[W] | None = None
        """Requests that may kill workers take turns, so that the one that does takes no other down with it."""

    @property
    def _gap(self) -> float | None:
        config = self._fleet.config
        return config.token_gap_ms / 1000 if config.placement == "auto" else None

    def place(
        self, asked: SchedulingRequest, found: Candidates[W], kept: set[W], waited: float, priority: int
    ) -> Assignment[W] | Wait:
        """If there is no room, asks for it at `priority`, and adds the workers that it waits for to `kept`."""
        if asked.criteria.suspected and self._last_suspect and self._last_suspect.quarantine:
            return Wait.ROOM
        prefills, decodes = self._available(asked, found, kept)
        now, sized = clock.now(), dict[tuple[int, bool], wb.ReserveRequest]()

        def room_on(worker: W, loads: bool) -> wb.ReserveRequest:
            if (key := (worker.kind, loads)) not in sized:
                sized[key] = self._reserve_request(asked, worker, loads, priority)
            return sized[key]

        def has_room(worker: W, loads: bool) -> bool:
            return worker.room.has_room(room_on(worker, loads), not (asked.lost_a_worker or worker.overdue(now)))

        def pair(prefill: W, decode: W) -> bool:
            return self._fleet.pair(prefill, decode) and (prefill, decode) not in found.shunned

        tenant, has_media = asked.caller.name, asked.criteria.has_media
        able = prefills if found.prefills else decodes
        free = [each for each in able if each.window.takes(tenant, has_media, each.speeds, each.status.fetching)]
        chosen: Placement[W] | Wait = Wait.TURN
        if free or not found.prefills or self._gap is not None:
            prompt = self._estimate(asked, found.decodes[0], waited)
            options = Options(prefills, decodes, has_room, pair)
            chosen = self._choose(asked, options, prompt, bool(found.prefills), now)
        if isinstance(chosen, Placement) and (best := chosen.computes) in able and best not in free:
            # The best worker is busy. It is waited for until that has taken as long as its cache would save.
            options = replace(options, prefills=free) if found.prefills else replace(options, decodes=free)
            other = self._choose(asked, options, prompt, bool(found.prefills), now) if free else Wait.TURN
            is_as_good = isinstance(other, Placement) and prompt.saving(best, other.computes) <= waited
            chosen = other if is_as_good else Wait.TURN
        if isinstance(chosen, Placement):
            room = room_on(chosen.decode, chosen.prefill is not None)
            assignment = Assignment(chosen, prompt, room, self._gap, tenant, asked.criteria.suspected)
            assignment.weights = found.weights
            self._last_suspect = assignment if assignment.quarantine else self._last_suspect
            return assignment
        if chosen is Wait.TURN:
            kept.update(self.asking.intersection(decodes))
            return chosen
        kept.update(decodes)
        self.asking.update(decodes)
        for worker in decodes:
            worker.room.ask(room_on(worker, bool(found.prefills)))
        return chosen

    def ask_only(self, workers: set[W]) -> None:
        """Gives up the reservations that wait at any others."""
        for worker in self.asking - workers:
            worker.room.stop_asking()
        self.asking &= workers

    def _available(self, asked: SchedulingRequest, found: Candidates[W], kept: set[W]) -> tuple[list[W], list[W]]:
        """The prefill workers and the decode workers that no earlier request waits for, and that may take this one."""
        decodes = [worker for worker in _large_enough(found.decodes, asked) if worker not in kept]
        prefills = [worker for worker in _large_enough(found.prefills, asked) if worker not in kept]
        roomy = [worker for worker in prefills if worker.load.choices + asked.choices <= worker.info.max_requests]
        if asked.criteria.suspected:  # It waits for one worker to be empty.
            prefills = sorted(roomy, key=lambda worker: worker.own.backlog.tokens)[:1]
            roomy = [worker for worker in prefills if not worker.own.backlog.prompts]
        if not roomy:
            kept.update(prefills)
        return roomy, filters.partnered(self._fleet, decodes, roomy) if len(roomy) < len(found.prefills) else decodes

    def _choose(
        self, asked: SchedulingRequest, options: Options[W], prompt: PromptEstimate, splits: bool, now: float
    ) -> Placement[W] | Wait:
        route = asked.criteria.route
        if not splits:
            return placement.on_decode(options, prompt, asked.local_reason or "fallback", now)
        if asked.resume:
            return placement.split(options, prompt, "resume", now)
        if route.named_prefill or route.only_prefill:
            return placement.split(options, prompt, "probe" if route.only_prefill else "named", now)
        if route.prepares:
            return placement.split(options, prompt, "prepare", now)
        if self._gap is None:
            return placement.split(options, prompt, "configured", now)
        return placement.auto(options, prompt, self._gap, now)

    def _estimate(self, asked: SchedulingRequest, worker: W, waited: float) -> PromptEstimate:
        summary, estimator = asked.summary, self._fleet.estimators[worker.group]
        return PromptEstimate(
            asked.choices,
            estimator.text_tokens(summary),
            summary.media_items,
            estimator.item_tokens(summary, worker.info.max_model_len),
            summary.hashes,
            self._fleet.prefixes.find(summary.hashes),
            asked.answered,
            affinity_key(asked.request) if summary.keyed else b"",
            asked.holders,
            waited >= self._fleet.config.queue_timeout_seconds * placement.OVERDUE_SHARE,
            waited,
            self._fleet.tiers.find(summary.hashes),
        )

    def _reserve_request(self, asked: SchedulingRequest, worker: W, loads: bool, priority: int) -> wb.ReserveRequest:
        context = worker.info.max_model_len
        tokens = min(asked.length, context) or self._fleet.estimators[worker.group].tokens(asked.summary, context)
        return wb.ReserveRequest(
            choices=asked.choices, tokens=tokens, priority=priority, resume=asked.resume, local=not loads
        )


def _large_enough(workers: Sequence[W], asked: SchedulingRequest) -> list[W]:
    able = [worker for worker in workers if asked.choices <= worker.info.max_requests]
    if workers and not able:
        role, limit = workers[0].role, max(worker.info.max_requests for worker in workers)
        raise invalid(f"n is {asked.choices}; the {role} workers' limit is {limit} (--max-requests)", "n")
    return able
