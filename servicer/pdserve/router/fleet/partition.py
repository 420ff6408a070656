"""Keeps media ids right when the network may have split the fleet into parts that hear nothing of each other.

Silence does not show whether workers are dead or serve another router, and a refused connection may be a firewall's.
So two rules meet. An id gets a new file only where a router reaches enough workers to serve, and no router believes an
id while that many are silent.
"""

import asyncio
import logging
from collections.abc import Iterable, Sequence

from pdserve.router.fleet.connection import Connection
from pdserve.router.fleet.worker_client import WorkerClient
from pdserve.router.scheduling.view import OVERDUE_SECONDS, FleetView
from pdserve.runtime import clock

logger = logging.getLogger(__name__)

_WATCH_SECONDS, _LOOK_SECONDS = 0.25, 0.05


class Partition:
    def __init__(self, fleet: FleetView[WorkerClient], connections: Sequence[Connection]) -> None:
        self.is_split = False
        """Whether the router has given up on enough silent workers to serve another router."""
        self._fleet = fleet
        self._connections = connections
        self._suspects: dict[Connection, WorkerClient | None] = {}
        """The workers that have been silent since enough of them were. None stands for one that was never reached."""

    def _could_serve(self, connections: Iterable[Connection]) -> bool:
        """A sidecar does not know the other sidecars' decode workers, so for it a prefill worker is enough."""
        config, roles = self._fleet.config, [each.role for each in connections]
        needed = {"prefill"} if config.sidecar else {"decode"} if config.decode_fallback else {"prefill", "decode"}
        return len(needed.difference(roles)) <= roles.count("")

    @property
    def is_cut_off(self) -> bool:
        """Whether workers are silent, and this router has so few left that the other routers would not miss them.

        Here a refusal counts as an answer, so that a sidecar whose prefill workers have ended fails no request.
        """
        if self._could_serve(each for each in self._connections if not each.misses_news):
            return False
        lately = clock.now() - OVERDUE_SECONDS
        return any(each.misses_news and max(each.answered_at, each.refused_at) < lately for each in self._connections)

    def _silences(self) -> dict[Connection, float]:
        """The workers that have missed a heartbeat, and for how many seconds."""
        now, silences = clock.now(), {}
        for each in self._connections:
            seconds = now - max(each.answered_at, each.watched.heard_at if each.watched else each.answered_at)
            if seconds >= OVERDUE_SECONDS and each.role != "encode":
                silences[each] = seconds
        return silences

    def _look(self) -> bool:
        """Returns whether the silent workers could be serving another router."""
        if not any(each.hears_news for each in self._connections):
            return False  # There is no worker to believe, and one that returns forgets its ids.
        silences, timeout = self._silences(), self._fleet.config.worker_timeout_seconds
        if not self._could_serve(silences):
            if any(each.is_joining for each, worker in self._suspects.items() if worker is None):
                return True  # Its first status says whether it has restarted.
            self._end_doubt()
            return False
        self._suspects = {each: each.watched for each in silences} | self._suspects
        lost = [each for each, seconds in silences.items() if seconds >= timeout and each.misses_news]
        if not self.is_split and self._could_serve(lost):
            self.is_split, names = True, {"silent": sorted(each.address for each in lost)}
            logger.warning("media ids are misses until enough silent workers return or are removed", extra=names)
        return True

    def _end_doubt(self) -> None:
        """The other part's news may have ended with its workers. If so, every worker has to forget its ids."""
        now = clock.now()
        unheard = [
            each
            for each, worker in self._suspects.items()
            if (worker.lost.is_set() or worker.overdue(now) if worker else not each.has_run_throughout)
        ]
        if self.is_split or self._could_serve(unheard):
            for each in self._connections:
                self._fleet.distrust(each.address, now)
        self.is_split, self._suspects = False, {}

    async def watch(self) -> None:
        """Notices a split during which no id is asked for."""
        while True:
            self._look()
            await asyncio.sleep(_WATCH_SECONDS)

    async def rules_out_a_split(self) -> bool:
        """Waits while enough workers to serve have missed a heartbeat, and are neither back nor given up on."""
        while self._look() and not self.is_split:
            await asyncio.sleep(_LOOK_SECONDS)
        return not self.is_split
