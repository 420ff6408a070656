"""Which workers may serve a request (filter), and whether they have room (admit). Both go by workers' reports alone.

`score.py` and `placement.py` choose among the workers that are left.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from pdserve.contract.capacity import Amount
from pdserve.router.fleet.pool import Pool
from pdserve.router.fleet.worker_client import Worker
from pdserve.router.scheduling.reservations import Reservation
from pdserve.router.scheduling.view import GroupKey
from pdserve_engine.errors import Kind, ServeError

_WANTS_KEPT = 256


@dataclass(frozen=True)
class Route:
    """What a caller has said about where its request runs."""

    named_prefill: frozenset[str] = frozenset()
    """Addresses of prefill workers to prefer."""
    only_prefill: str = ""
    only_decode: str = ""
    """A probe's worker ids. With no `only_prefill`, that decode worker does both legs."""
    resume_after_tokens: int = 0


@dataclass(frozen=True)
class Want:
    """All that decides who may serve a request. Requests with equal wants wait for the same workers."""

    model: str = ""
    dialect: str = ""
    """What the workers have to be able to read. Empty for a typed request."""
    group: GroupKey | None = None
    """Set once the request is under way: it must stay in its group."""
    weights: str = ""
    """With `group`: the digest of the adapter that it must stay with, if its model is one."""
    movable: bool = False
    """It may start over in another group, if its own cannot serve it."""
    local: bool = False
    """Decode should do both legs."""
    route: Route = Route()
    avoid: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Candidates:
    """The workers that pass the filter."""

    decodes: Sequence[Worker]
    prefills: Sequence[Worker] = ()
    """None: decode does both legs."""


def _prefer(workers: Sequence[Worker], good: Callable[[Worker], bool]) -> Sequence[Worker]:
    return [worker for worker in workers if good(worker)] or workers


def _proven(workers: Sequence[Worker], want: Want) -> Sequence[Worker]:
    return _prefer(_prefer(workers, lambda worker: worker.id not in want.avoid), lambda worker: not worker.warming)


def _require_model(pool: Pool, want: Want) -> None:
    if want.model and not pool.models.may_exist(want.model):
        raise ServeError(Kind.MODEL_NOT_FOUND, f"the model {want.model[:200]!r} does not exist", "model")


class Filter:
    """`candidates`, remembered for as long as the pool stays the same."""

    def __init__(self, pool: Pool, decode_fallback: bool) -> None:
        self._pool = pool
        self._decode_fallback = decode_fallback
        self._found: dict[Want, Candidates | str] = {}
        self._state: tuple[int, str] | None = None

    def __call__(self, want: Want) -> Candidates | str:
        pool = self._pool
        _require_model(pool, want)
        if (state := (pool.version, pool.models.default())) != self._state or len(self._found) > _WANTS_KEPT:
            self._state, self._found = state, {}
        if (found := self._found.get(want)) is None:
            found = self._found[want] = candidates(pool, want, self._decode_fallback)
        return found


def candidates(pool: Pool, want: Want, decode_fallback: bool) -> Candidates | str:
    """Filter: the workers that may serve it, or the role that is missing."""
    _require_model(pool, want)
    found = _serving(pool, want, want.group, decode_fallback)
    if want.group is None or isinstance(found, Candidates):
        return found
    if want.movable:
        return _serving(pool, want, None, decode_fallback)
    return _draining(pool, want) or found


def _with_model(pool: Pool, want: Want, only: GroupKey | None) -> list[Worker]:
    """The one place where a router resolves a model's name: to the decode workers that serve it."""
    model = want.model or ("" if only or want.route.only_decode else pool.models.default())
    groups = [group for key, group in pool.groups.items() if only in (None, key)]
    decodes = (worker for group in groups for worker in group.decode)
    return [worker for worker in decodes if not model or model in worker.info.model_names or worker.weights(model)]


def _reading(workers: Sequence[Worker], dialect: str) -> Sequence[Worker]:
    """A worker's partners read what it reads, since the dialects are among the facts that they agree on."""
    if able := [worker for worker in workers if not dialect or dialect in worker.info.dialects]:
        return able
    problem = f"this model's workers are of an earlier release, and cannot read {dialect} requests from this router"
    raise ServeError(Kind.UNAVAILABLE, f"{problem}: upgrade workers before routers")


def _serving(pool: Pool, want: Want, only: GroupKey | None, decode_fallback: bool) -> Candidates | str:
    route = want.route
    decodes: Sequence[Worker] = [
        worker for worker in _with_model(pool, want, only) if route.only_decode in ("", worker.id)
    ]
    if not decodes:
        return "decode"
    decodes = _reading(decodes, want.dialect)
    # While an adapter is being replaced, the weights that most decode workers have serve it, if they can.
    versions = Counter(worker.weights(want.model) for worker in decodes)
    found: Candidates | str = "decode"
    for weights in sorted(versions, key=lambda each: (-versions[each], each)):
        if isinstance(found, str) and (only is None or weights == want.weights):
            found = _paired(pool, want, _having(decodes, want.model, weights), weights, decode_fallback)
    return found


def _having(workers: Iterable[Worker], model: str, weights: str) -> list[Worker]:
    return [worker for worker in workers if worker.weights(model) == weights]


def _paired(pool: Pool, want: Want, decodes: Sequence[Worker], weights: str, decode_fallback: bool) -> Candidates | str:
    route = want.route
    kinds = {worker.kind: worker for worker in decodes}
    partners = {kind: _having(pool.partners(worker), want.model, weights) for kind, worker in kinds.items()}
    paired = [worker for worker in decodes if partners[worker.kind]]
    if want.local or (not paired and decode_fallback and not route.only_prefill):
        return Candidates(_proven(decodes, want))
    decodes = _proven(paired, want)
    chosen = {worker.kind: None for worker in decodes}
    prefills = [*{w: None for kind in chosen for w in partners[kind] if route.only_prefill in ("", w.id)}]
    if not prefills:
        return "prefill"
    named = [worker for worker in prefills if worker.address in route.named_prefill and worker.id not in want.avoid]
    return Candidates(decodes, named or _proven(prefills, want))


def _draining(pool: Pool, want: Want) -> Candidates | None:
    """A stream whose whole group is being replaced finishes within the grace of a decode worker of that group."""
    decodes = [
        worker
        for worker in _having(pool.draining, want.model, want.weights)
        if worker.group == want.group and worker.id not in want.avoid and want.route.only_decode in ("", worker.id)
    ]
    return Candidates(decodes) if decodes and not want.route.only_prefill else None


def takes(worker: Worker, choices: int) -> bool:
    """Admit, by `--max-requests` alone. That is all for prefill, and for a decode worker that takes no reservations."""
    return worker.load + choices <= worker.max_requests


def plainly_fits(worker: Worker, amount: Amount, now: float) -> bool:
    """Admit without asking: there is room even if every router takes as much as this one before the next report."""
    view = worker.reservations
    if not view.watchers or view.waiting or worker.overdue(now):
        return False
    return ((view.unreported + amount.capped(view.capacity)) * view.watchers).fits(view.free_for(amount))


def covered(worker: Worker, granted: Reservation, amount: Amount) -> bool:
    """Admit on a reservation that may have been made for another request."""
    return (amount - granted.amount).fits(worker.reservations.free_for(amount) - worker.reservations.unreported)


def partnered(pool: Pool, workers: Sequence[Worker], others: Sequence[Worker]) -> list[Worker]:
    """Those of `workers` that pair with one of `others`."""
    kinds = {other.kind: other for other in others}.values()
    partners = {partner.kind for other in kinds for partner in pool.partners(other)}
    return [worker for worker in workers if worker.kind in partners]
