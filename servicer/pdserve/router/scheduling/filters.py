"""Filter: which workers may serve a request. `score.py` and `placement.py` choose among them."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from typing import Generic

from pdserve.router.scheduling.view import FleetView, GroupKey, Standing, W
from pdserve_engine.errors import Kind, ServeError

_RESULTS_KEPT = 256


@dataclass(frozen=True)
class Route:
    """What a caller has said about where its request runs."""

    named_prefill: frozenset[str] = frozenset()
    """Addresses of prefill workers to prefer."""
    only_prefill: str = ""
    only_decode: str = ""
    """A probe's worker ids. With no `only_prefill`, that decode worker does both legs."""
    only_encoder: str = ""
    """A probe uses this encoder, or none."""
    tier: str = ""
    resume_after_tokens: int = 0
    prepares: bool = False
    """The request only makes a prompt ready for a later one, which will look for it on prefill."""


@dataclass(frozen=True)
class Criteria:
    """All that decides who may serve a request. Requests with equal criteria wait for the same workers."""

    model: str = ""
    group: GroupKey | None = None
    """Set once the request is under way: it must stay in its group."""
    weights: str = ""
    """The digest of the adapter that a request under way must stay with, if its model is one."""
    movable: bool = False
    """The request may start over in another group, if its own cannot serve it."""
    local: bool = False
    """Decode should do both legs."""
    route: Route = Route()
    avoid: frozenset[str] = frozenset()
    """The ids of workers that have failed the request."""
    has_media: bool = False
    """Text passes the prompts that wait for their media's turn on prefill."""
    suspected: bool = False
    """The request may be what kills workers, so it waits until it can run apart from others."""


@dataclass(frozen=True)
class Candidates(Generic[W]):
    decodes: Sequence[W]
    prefills: Sequence[W] = ()
    """Empty if decode does both legs."""
    shunned: Set[tuple[W | None, W]] = frozenset()
    """The pairs of these workers that are not to be used, since other pairs are trusted more."""
    weights: str = ""
    """The digest of the adapter that all of them hold, if the model is one."""


def _untried(workers: Sequence[W], criteria: Criteria) -> Sequence[W]:
    """Leaves out workers that have failed this request, unless there are no others."""
    return [worker for worker in workers if worker.id not in criteria.avoid] or workers


def _shunned(fleet: FleetView[W], pairs: Iterable[tuple[W | None, W]], criteria: Criteria) -> Set[tuple[W | None, W]]:
    """All but the most trusted of the pairs. So the last pair is used, even if it fails."""

    def distrust(pair: tuple[W | None, W]) -> tuple[bool, int, Standing]:
        standing = fleet.standings.get(pair, Standing.SOUND)
        return standing is Standing.FAILING, sum(each.id in criteria.avoid for each in pair if each), standing

    ranks = {pair: distrust(pair) for pair in pairs} if fleet.standings else {}
    least = min(ranks.values(), default=None)
    return {pair for pair, rank in ranks.items() if rank != least}


def _require_model(fleet: FleetView[W], criteria: Criteria) -> None:
    if not criteria.model or criteria.weights or criteria.model in fleet.models.served:
        return
    record = fleet.adapter_records.get(criteria.model)
    if not (record.weights if record else fleet.models.may_exist(criteria.model)):
        raise ServeError(Kind.MODEL_NOT_FOUND, f"the model {criteria.model[:200]!r} does not exist", "model")


def patience(fleet: FleetView[W], criteria: Criteria, role: str, since: float) -> tuple[float, ServeError]:
    """How long a request waits for a role that has no worker for it, and its error after that."""
    # A probe names workers by ids, which a restart ends.
    seconds, flag = fleet.models.patience(criteria.model, math.inf if criteria.route.only_decode else since)
    problem = f"no {role} worker for this request came within {seconds:g} s ({flag})"
    if not (criteria.model or criteria.group) and (served := fleet.models.served):
        default = fleet.models.default()
        problem += f"; it names no model, so it is for {default!r} (--default-model)" * (default not in served)
    return seconds, ServeError(Kind.UNAVAILABLE, problem)


class Filter(Generic[W]):
    """`candidates`, remembered for as long as the fleet stays the same."""

    def __init__(self, fleet: FleetView[W], decode_fallback: bool) -> None:
        self._fleet = fleet
        self._decode_fallback = decode_fallback
        self._found: dict[Criteria, Candidates[W] | str] = {}
        self._state: tuple[int, str] | None = None

    def __call__(self, criteria: Criteria) -> Candidates[W] | str:
        fleet = self._fleet
        _require_model(fleet, criteria)
        if (state := (fleet.version, fleet.models.default())) != self._state or len(self._found) > _RESULTS_KEPT:
            self._state, self._found = state, {}
        if (found := self._found.get(criteria)) is None:
            found = self._found[criteria] = candidates(fleet, criteria, self._decode_fallback)
        return found


def candidates(fleet: FleetView[W], criteria: Criteria, decode_fallback: bool) -> Candidates[W] | str:
    """The workers that may serve the request, or the name of the role that is missing."""
    _require_model(fleet, criteria)
    found = _serving(fleet, criteria, criteria.group, decode_fallback)
    if criteria.group is None or isinstance(found, Candidates):
        return found
    if criteria.movable:
        return _serving(fleet, criteria, None, decode_fallback)
    return _draining(fleet, criteria) or found


def _with_model(fleet: FleetView[W], criteria: Criteria, only: GroupKey | None) -> list[W]:
    """The one place where a router resolves a model's name: to the decode workers that serve it."""
    if only and criteria.weights:
        return _having(fleet.decodes(only), criteria.model, criteria.weights)
    model = criteria.model or ("" if only or criteria.route.only_decode else fleet.models.default())
    return [each for each in fleet.decodes(only) if not model or model in each.info.model_names or each.weights(model)]


def _serving(
    fleet: FleetView[W], criteria: Criteria, only: GroupKey | None, decode_fallback: bool
) -> Candidates[W] | str:
    route = criteria.route
    decodes: Sequence[W] = [
        worker for worker in _with_model(fleet, criteria, only) if route.only_decode in ("", worker.id)
    ]
    if not decodes:
        return "decode"
    # Workers' flags may give an adapter different weights. The commonest are tried first.
    versions = Counter(criteria.weights if only else worker.weights(criteria.model) for worker in decodes)
    found: Candidates[W] | str = "decode"
    for weights in sorted(versions, key=lambda each: (-versions[each], each)):
        if isinstance(found, str):
            found = _paired(fleet, criteria, _having(decodes, criteria.model, weights), weights, decode_fallback)
    return found


def _having(workers: Iterable[W], model: str, weights: str) -> list[W]:
    return [worker for worker in workers if worker.holds(model, weights)]


def _paired(
    fleet: FleetView[W], criteria: Criteria, decodes: Sequence[W], weights: str, decode_fallback: bool
) -> Candidates[W] | str:
    route = criteria.route
    kinds = {worker.kind: worker for worker in decodes}
    partners = {kind: _having(fleet.partners(worker), criteria.model, weights) for kind, worker in kinds.items()}
    paired = [worker for worker in decodes if partners[worker.kind]]
    if criteria.local or (not paired and decode_fallback and not route.only_prefill):
        own: dict[int, Sequence[W | None]] = {kind: fleet.partners(each) or [None] for kind, each in kinds.items()}
        shunned = _shunned(fleet, ((p, d) for d in decodes for p in own[d.kind]), criteria)
        trusted = [d for d in decodes if any((p, d) not in shunned for p in own[d.kind])]
        return Candidates(_untried(trusted, criteria), weights=weights)
    able = {kind: [each for each in found if route.only_prefill in ("", each.id)] for kind, found in partners.items()}
    shunned = _shunned(fleet, ((p, d) for d in paired for p in able[d.kind]), criteria)
    decodes = _untried([d for d in paired if any((p, d) not in shunned for p in able[d.kind])], criteria)
    distinct = decodes if shunned else {worker.kind: worker for worker in decodes}.values()
    prefills = [*{p: None for d in distinct for p in able[d.kind] if (p, d) not in shunned}]
    if not prefills:
        return "prefill"
    named = [worker for worker in prefills if worker.address in route.named_prefill and worker.id not in criteria.avoid]
    return Candidates(decodes, named or _untried(prefills, criteria), shunned, weights)


def _draining(fleet: FleetView[W], criteria: Criteria) -> Candidates[W] | None:
    """A stream whose whole group is being replaced finishes within the grace of a decode worker of that group."""
    decodes = [
        worker
        for worker in _having(fleet.draining, criteria.model, criteria.weights)
        if worker.group == criteria.group
        and worker.id not in criteria.avoid
        and criteria.route.only_decode in ("", worker.id)
    ]
    return Candidates(decodes, weights=criteria.weights) if decodes and not criteria.route.only_prefill else None


def partnered(fleet: FleetView[W], workers: Sequence[W], others: Sequence[W]) -> list[W]:
    """Those of `workers` that pair with one of `others`."""
    kinds = {other.kind: other for other in others}.values()
    partners = {partner.kind for other in kinds for partner in fleet.partners(other)}
    return [worker for worker in workers if worker.kind in partners]
