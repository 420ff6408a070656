"""Score: what a prompt would cost on each worker, in seconds."""

import hashlib
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field

from pdserve.contract.load import Work
from pdserve.router.scheduling.prefix_hashes import PrefixHash, PrefixHashes
from pdserve.router.scheduling.prefix_index import PrefixHits
from pdserve.router.scheduling.tier_index import Stored
from pdserve.router.scheduling.view import W, WorkerView

# Each is a factor and a slack. A worker is too busy if it is above both mean * factor and mean + slack, so that in
# light traffic a conversation stays on its worker.
LOAD_BOUND = (1.25, 4)
_RECENT_BOUND = (1.15, 8)
# The time to compute a prompt also delays every later prompt, so it counts this many times as much as its wait.
_OWN_WEIGHT = 3
# Predictions are rough. Costs this close to the least count as equal.
_TIE = 1.1
# A popular prefix is computed on one more worker once that time, divided by the prefix's uses so far, is below this.
_SPREAD_SECONDS, _LEAST_USES = 0.025, 4
# KV use is reported late, so it counts against a worker only when less than this share is free.
_AMPLE_KV = 0.5


@dataclass(frozen=True)
class PromptEstimate:
    choices: int
    text_tokens: int
    media_items: int
    item_tokens: float
    hashes: PrefixHashes
    hits: PrefixHits[WorkerView]
    answered: int = 0
    """On a resume, the tokens so far."""
    key: bytes = b""
    """Set if the caller gave a `prompt_cache_key`."""
    holders: Set[str] = frozenset()
    """The worker that has most of the media that it names by id."""
    overdue: bool = False
    """The request has waited long in the router's queue."""
    waited: float = 0
    """Its seconds in that queue."""
    stored: Mapping[WorkerView, Sequence[Stored]] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        return self.text_tokens + int(self.media_items * self.item_tokens) + self.answered

    def _tokens_of(self, prefix: PrefixHash | None, worker: WorkerView) -> float:
        if not prefix:
            return 0
        text_share = prefix.text_bytes / max(1, self.hashes.text_bytes)
        tokens = self.text_tokens * text_share + min(prefix.media_items, self.media_items) * self.item_tokens
        return tokens - tokens % worker.info.kv_block_size

    def _longest(self, worker: WorkerView) -> PrefixHash | None:
        """In its own cache or in any of its tiers."""
        prefix = self.hits.longest.get(worker)
        for stored in self.stored.get(worker, ()):
            prefix = max(prefix or stored.prefix, stored.prefix, key=lambda each: each[1:])
        return prefix

    def cached(self, worker: WorkerView) -> float:
        """The tokens that the worker need not compute, as the indexes have it, in whole blocks."""
        return self._tokens_of(self._longest(worker), worker)

    def loaded(self, worker: WorkerView) -> float:
        """The cached tokens that the worker would load from a tier."""
        return self.cached(worker) - self._tokens_of(self.hits.longest.get(worker), worker)

    def work(self, worker: WorkerView) -> Work:
        """What that worker would have to compute. A load counts as the tokens that take as long."""
        if not (prefix := self._longest(worker)):
            return Work(1, self.tokens, self.media_items)
        saved = reach = self._tokens_of(self.hits.longest.get(worker), worker)
        for stored in self.stored.get(worker, ()):
            more = max(0, self._tokens_of(stored.prefix, worker) - reach)
            saved, reach = saved + more * (1 - stored.share), reach + more
        return Work(1, max(1, self.tokens - int(saved * worker.trust)), max(0, self.media_items - prefix.media_items))

    def unrendered(self, worker: WorkerView) -> int:
        """How many of the media items the worker would have to decode and process."""
        stored = (each.prefix.media_items for each in self.stored.get(worker, ()))
        return max(0, self.media_items - max([self.hits.media.get(worker, 0), *stored]))

    def seconds(self, worker: WorkerView, work: Work) -> float:
        """The time from the worker's starting on the prompt to its first token."""
        speeds = worker.speeds
        rendering = self.unrendered(worker) * speeds.render_seconds if self.media_items else 0
        return speeds.computing(work) + rendering

    def saving(self, worker: WorkerView, other: WorkerView) -> float:
        """The time that the worker's caches save, against the other's."""
        rendering = (self.unrendered(other) - self.unrendered(worker)) * worker.speeds.render_seconds
        return worker.speeds.computing(self.work(other) - self.work(worker)) + rendering

    def first_token(self, worker: WorkerView, now: float) -> float:
        return worker.wait(now) + self.seconds(worker, self.work(worker))


def _within(values: Sequence[float], bound: tuple[float, int]) -> list[bool]:
    mean = sum(values) / len(values)
    limit = max(mean * bound[0], mean + bound[1])
    return [value <= limit for value in values]


def by_affinity(workers: Sequence[W], key: bytes, now: float) -> W:
    """Rendezvous hashing with a bound on load. It hashes addresses, so replicas agree without talking."""
    if len(workers) == 1:
        return workers[0]
    light = _within([worker.load.choices for worker in workers], LOAD_BOUND)
    fair = _within([worker.recent(now) for worker in workers], _RECENT_BOUND)
    scores = [hashlib.blake2b(worker.address.encode(), key=key, digest_size=8).digest() for worker in workers]
    return workers[max(range(len(workers)), key=lambda i: (light[i], fair[i], scores[i]))]


def holding(workers: Sequence[W], holders: Set[str]) -> Sequence[W]:
    """The workers that hold a request's media. If those are far too busy, all workers, which then get a copy."""
    if not holders:
        return workers
    light = _within([worker.load.choices for worker in workers], LOAD_BOUND)
    return [worker for worker, able in zip(workers, light, strict=True) if able and worker.id in holders] or workers


def least_loaded_first(workers: Sequence[W]) -> list[W]:
    def crowding(worker: W) -> tuple[float, float]:
        load = worker.load.choices + 1
        if worker.free_kv >= _AMPLE_KV:
            return load, worker.chosen_at
        return load * _AMPLE_KV / max(0.01, worker.free_kv), worker.chosen_at

    return sorted(workers, key=crowding)


def _worth_spreading(prompt: PromptEstimate, workers: Sequence[WorkerView]) -> bool:
    """Many prompts begin like this one, as with a system prompt. Keeping them together would fill just one cache."""
    longest = prompt.hits.longest
    holders = [worker for worker in workers if worker in longest]
    if not 0 < len(holders) < len(workers):
        return False
    best = max(holders, key=lambda worker: longest[worker][1:])
    prefix, speeds = longest[best], best.speeds
    seconds = speeds.computing(Work(0, int(prompt.cached(best)), prefix.media_items))
    seconds += prefix.media_items * speeds.render_seconds
    copies = sum(longest[worker] == prefix for worker in holders)
    return best.fleet.prefixes.uses(prefix) >= copies * max(_LEAST_USES, seconds / _SPREAD_SECONDS)


def cheapest(workers: Sequence[W], prompt: PromptEstimate, now: float) -> W:
    """The worker with the least sum of its backlog and the weighted time to compute this prompt."""
    workers = holding([worker for worker in workers if not worker.overdue(now)] or workers, prompt.holders)
    if len(workers) == 1 or prompt.key:
        return by_affinity(workers, prompt.key, now)
    longest, remembered = prompt.hits.longest, prompt.hits.media
    if _worth_spreading(prompt, workers):
        workers = [worker for worker in workers if worker not in longest]
    # One worker's speeds price the prompt for all. Otherwise one that was slow once would get no prompt to be timed on
    # again. A worker that really is slow still gets less, since its backlog takes longer.
    speeds = workers[0].speeds
    priced: dict[object, tuple[float, int]] = {}

    def price(worker: W) -> tuple[float, int]:
        prefix, stored = longest.get(worker), prompt.stored.get(worker)
        if (key := ((prefix or stored) and worker.trust, prefix, stored, remembered.get(worker))) not in priced:
            work = prompt.work(worker)
            seconds = speeds.computing(work) + prompt.unrendered(worker) * speeds.render_seconds
            priced[key] = _OWN_WEIGHT * seconds, work.tokens
        return priced[key]

    prices = [price(worker) for worker in workers]
    costs = [worker.wait(now) + own for worker, (own, _) in zip(workers, prices, strict=True)]
    limit = min(costs) * _TIE
    near = (place for place, cost in enumerate(costs) if cost <= limit)
    # In a tie, an idle worker goes before a busy one, then more cached before less, and then they take turns.
    return workers[min(near, key=lambda i: (workers[i].load.backlog.prompts, prices[i][1], workers[i].chosen_at))]
