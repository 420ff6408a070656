"""What each router has a worker doing, and what it has had cached, for the other routers to see."""

import contextlib
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pdserve.contract.speeds import Work
from pdserve_proto.v1 import worker_pb2 as wb

# Changes that come this close together are reported as one.
NEWS_SECONDS = 0.02

_MOST_MARKS = 1024
# The most that the seen prompts may take, and what Python spends on each besides its bytes.
_SEEN_BYTES, _ENTRY_BYTES = 4 << 20, 192
# A new router gets the past in parts of this many prompts.
_SEEN_AT_ONCE = 128


@dataclass(eq=False)
class Watcher:
    """One router's place in the reports."""

    router_id: str
    on_news: Callable[[], None]
    next_seen: int = 0
    joined_at: int = 0
    """It is sent its own prompts from before this number too, since it forgets them when it loses the worker."""


class Entry:
    """One call's part in the worker's activity."""

    def __init__(self, activity: "Activity", hint: wb.Hint) -> None:
        self.hint = hint
        self.router_id = hint.router_id
        self.work, self.streams = Work(), 0
        self._activity = activity
        self._seen = False

    def set(self, work: Work, streams: int) -> None:
        self._activity.change(self.router_id, work - self.work, streams - self.streams)
        self.work, self.streams = work, streams

    def has_kv(self, new_tokens: int) -> None:
        """The prompt is computed or loaded. Only its first choice counts."""
        if not self._seen:
            self._seen = True
            self._activity.saw(self.router_id, wb.SeenPrompt(marks=self.hint.marks[-_MOST_MARKS:], tokens=new_tokens))
            self.set(Work(), self.streams)


class Activity:
    """A router counts its own calls itself, so each is told only of the others'. A lone router gets no news."""

    def __init__(self, cache_tokens: int) -> None:
        self.backlog, self.streams = Work(), 0
        self.cache_resets = 0
        self.watchers: set[Watcher] = set()
        self._cache_tokens = cache_tokens
        self._backlogs: dict[str, Work] = {}
        self._streams: Counter[str] = Counter()
        # Each has its router, its tokens and its `SeenPrompt` as bytes. A parsed message takes over a kilobyte.
        self._seen: deque[tuple[str, int, bytes]] = deque()
        self._dropped = self._seen_tokens = self._seen_bytes = 0

    @contextlib.contextmanager
    def call(self, hint: wb.Hint, computes: bool, streams: int) -> Iterator[Entry]:
        entry = Entry(self, hint)
        entry.set(Work(1, hint.work.tokens, hint.work.media) if computes else Work(), streams)
        try:
            yield entry
        finally:
            entry.set(Work(), 0)

    def declines(self, hint: wb.Hint) -> Work | None:
        """The others' backlog, if it is more than the router has allowed for."""
        others = self.backlog - self._backlogs.get(hint.router_id, Work())
        return others if hint.HasField("most_tokens_ahead") and others.tokens > hint.most_tokens_ahead else None

    def change(self, router_id: str, work: Work, streams: int) -> None:
        if work == Work() and not streams:
            return
        self.backlog, self.streams = self.backlog + work, self.streams + streams
        self._backlogs[router_id] = self._backlogs.get(router_id, Work()) + work
        self._streams[router_id] += streams
        if not (self._backlogs[router_id].prompts or self._streams[router_id]):
            del self._backlogs[router_id], self._streams[router_id]
        self._tell_others(router_id)

    def _tell_others(self, router_id: str) -> None:
        for watcher in self.watchers:
            if watcher.router_id not in ("", router_id):
                watcher.on_news()

    def saw(self, router_id: str, prompt: wb.SeenPrompt) -> None:
        if not (data := prompt.SerializeToString()):
            return
        self._seen.append((router_id, prompt.tokens, data))
        self._seen_tokens += prompt.tokens
        self._seen_bytes += _ENTRY_BYTES + len(router_id) + len(data)
        while len(self._seen) > 1 and (self._seen_tokens > self._cache_tokens or self._seen_bytes > _SEEN_BYTES):
            self._drop()
        self._tell_others(router_id)

    def _drop(self) -> None:
        router_id, tokens, data = self._seen.popleft()
        self._dropped += 1
        self._seen_tokens -= tokens
        self._seen_bytes -= _ENTRY_BYTES + len(router_id) + len(data)

    def reset(self) -> None:
        self.cache_resets += 1
        while self._seen:
            self._drop()

    @contextlib.contextmanager
    def watched(self, watcher: Watcher) -> Iterator[None]:
        watcher.joined_at = self._dropped + len(self._seen)
        self.watchers.add(watcher)
        try:
            yield
        finally:
            self.watchers.remove(watcher)

    def report(self, watcher: Watcher, status: wb.WorkerStatus) -> None:
        """Adds what this watcher does not know itself."""
        own = watcher.router_id
        backlog, streams = (self._backlogs.get(own, Work()), self._streams[own]) if own else (Work(), 0)
        status.backlog.CopyFrom((self.backlog - backlog).to_proto())
        status.streams, status.cache_resets = self.streams - streams, self.cache_resets
        if not own:
            return
        start, end = max(watcher.next_seen, self._dropped), self._dropped + len(self._seen)
        watcher.next_seen = min(end, start + _SEEN_AT_ONCE)
        for number in range(start, watcher.next_seen):
            router_id, _, data = self._seen[number - self._dropped]
            if router_id != own or number < watcher.joined_at:
                status.seen.add().MergeFromString(data)
        if watcher.next_seen < end:
            watcher.on_news()
