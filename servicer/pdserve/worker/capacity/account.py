"""The worker's account of its load, by the router that each call came from."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pdserve.contract.load import Load, Work
from pdserve.worker.capacity.prefix_log import PrefixLog
from pdserve_proto.v1 import worker_pb2 as wb


@dataclass(eq=False)
class Watcher:
    """A router that follows the worker's status."""

    router_id: str
    on_news: Callable[[], None]
    next_prompt: int = 0
    """The number of the first prompt in the prefix log that it has not been sent."""
    joined_at: int = 0
    """The log's end when the router joined. It is sent its own earlier prompts too, having forgotten them."""
    adapter_changes: int = 0
    """The `changes` of the last `AdapterState` that the router was sent."""


class Account:
    """A router counts its own calls itself, so each is told only of the others'. A lone router gets no news."""

    def __init__(self, cache_tokens: int) -> None:
        self.load = Load()
        self.prefixes = PrefixLog(cache_tokens)
        self.watchers: list[Watcher] = []
        self._by_router: dict[str, Load] = {}

    def others(self, router_id: str) -> Load:
        """The load without that of this router. A caller that gives no id has no load of its own."""
        return self.load - self._by_router.get(router_id, Load()) if router_id else self.load

    def add(self, router_id: str, change: Load) -> None:
        self.load += change
        if (own := self._by_router.pop(router_id, Load()) + change) != Load():
            self._by_router[router_id] = own
        if change.streams or change.backlog != Work():
            self.tell_others(router_id)

    def tell_others(self, router_id: str) -> None:
        for watcher in self.watchers:
            if watcher.router_id not in ("", router_id):
                watcher.on_news()

    @contextlib.contextmanager
    def watched(self, watcher: Watcher) -> Iterator[None]:
        watcher.joined_at = self.prefixes.end
        self.watchers.append(watcher)
        try:
            yield
        finally:
            self.watchers.remove(watcher)

    def report(self, watcher: Watcher, status: wb.WorkerStatus) -> None:
        """Adds to a status what this watcher does not know itself."""
        others = self.others(watcher.router_id)
        status.backlog.CopyFrom(others.backlog.to_proto())
        status.requests, status.streams, status.cache_resets = self.load.choices, others.streams, self.prefixes.resets
        if not watcher.router_id:
            return
        for number, router_id, prompt in self.prefixes.since(watcher.next_prompt):
            watcher.next_prompt = number + 1
            if router_id != watcher.router_id or number < watcher.joined_at:
                status.seen.add().MergeFromString(prompt)
        if self.prefixes.since(watcher.next_prompt):
            watcher.on_news()


class AccountEntry:
    """One call's part in the account."""

    def __init__(self, account: Account, hint: wb.Hint) -> None:
        self.hint = hint
        self.load = Load()
        self._account = account
        self._logged = False

    def set(self, load: Load) -> None:
        self._account.add(self.hint.router_id, load - self.load)
        self.load = load

    def set_backlog(self, backlog: Work) -> None:
        self.set(Load(self.load.choices, self.load.streams, backlog))

    def has_kv(self, new_tokens: int) -> None:
        """Notes that the prompt's KV is computed or loaded. Only the first choice to get there counts."""
        if not self._logged:
            self._logged = True
            if self._account.prefixes.add(self.hint, new_tokens):
                self._account.tell_others(self.hint.router_id)
            self.set_backlog(Work())
