"""What routers have told a worker of media ids: each one's newest file, and the worker that holds it.

A router tells every worker before it ends a request that gave an id a file, and gives up only on a worker that it has
lost. So a worker forgets everything when it has been silent for too long, and when such a router joins it again.
Meanwhile the other workers pass on that router's report that it is unreached.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence

from cachetools import TTLCache

from pdserve.worker.media.files import FileRef, Files, Scope
from pdserve_proto.v1 import worker_pb2 as wb

# A status takes some time to reach its router, so the worker expects to be given up on this much sooner.
_MARGIN_SECONDS = 0.25
# After a freeze, calls that a router gave up on long ago are still to be read. The worker ignores them for this long.
_THAW_SECONDS = 0.5
# A router's report of unreached workers outlasts it by this long, so that routers that are slow to join hear of them.
_REPORT_SECONDS = 60


class Directory:
    """Maps media ids to their holders. Each entry's key includes `_since`, so changing that forgets them all."""

    def __init__(self, files: Files) -> None:
        self.told = 0
        """Numbers the entries, so that a router can tell which ones came before it."""
        self._names = files.names
        self._since = time.monotonic()
        self._deadlines: dict[object, float] = {}
        """The time at which each router gives up on this worker, unless it gets another status."""
        self._reports: TTLCache[str, Sequence[str]] = TTLCache(math.inf, _REPORT_SECONDS)

    @property
    def unreached(self) -> list[str]:
        return sorted({worker for workers in self._reports.values() for worker in workers})

    def report(self, unreached: wb.Unreached) -> None:
        self._reports[unreached.router_id] = list(unreached.workers)

    @property
    def seconds(self) -> float:
        """For how long the directory has kept everything that routers told it."""
        return max(0, time.monotonic() - self._since) if self._names.maxsize else 0

    def get(self, scope: Scope, uuid: str) -> FileRef | None:
        return self._names.get(self._key(scope, uuid))

    def put(self, scope: Scope, media: wb.NamedMedia) -> None:
        key = self._key(scope, media.uuid)
        if media.holder and self.seconds:
            self.told += 1
            entry = FileRef(media.digest, holder=media.holder, file_bytes=media.size, told_number=self.told)
            self._names.keep(key, entry)
        else:
            self._names.pop(key, None)

    def _key(self, scope: Scope, uuid: str) -> bytes:
        self._forget_if_late()
        return scope.key("holder", repr(self._since), uuid)

    def _forget_if_late(self) -> None:
        if (now := time.monotonic()) > min(self._deadlines.values(), default=math.inf):
            self._since = now + _THAW_SECONDS

    def forget(self) -> None:
        self._since = max(self._since, time.monotonic())

    @contextlib.contextmanager
    def watched(self, request: wb.WatchStatusRequest) -> Iterator[Callable[[], None]]:
        """Spans one router's stream of statuses. Call the function that it gives before sending each status."""

        def beat() -> None:
            self._forget_if_late()
            if workers := self._reports.get(request.router_id):
                self._reports[request.router_id] = workers  # It expires only once this router has gone.
            self._deadlines[beat] = time.monotonic() + (request.timeout_seconds or math.inf) - _MARGIN_SECONDS

        if request.forget_holders:
            self.forget()
        try:
            yield beat
        finally:
            self._forget_if_late()
            self._deadlines.pop(beat, None)
