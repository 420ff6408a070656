"""Keeps media ids right when the network may have split the fleet into parts that hear nothing of each other.

Silence does not show whether workers are dead or serve another router. So two rules meet. An id gets a new file only
where a router reaches enough workers to serve, and no router believes an id while that many are silent.
"""

import asyncio
import logging
from collections.abc import Iterable, Sequence

from pdserve.router.fleet.connection import Connection
from pdserve.router.fleet.worker_client import WorkerClient
from pdserve.router.scheduling.view import OVERDUE_SECONDS, FleetView
from pdserve.runtime import clock

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 0.05


class Partition:
    def __init__(self, fleet: FleetView[WorkerClient], connections: Sequence[Connection]) -> None:
        self.is_split = False
        """Whether the router has given up on enough silent workers to serve another router."""
        self._fleet = fleet
        self._connections = connections

    def _could_serve(self, connections: Iterable[Connection]) -> bool:
        """A sidecar does not know the other sidecars' decode workers, so for it a prefill worker is enough."""
        config, roles = self._fleet.config, [each.role for each in connections]
        needed = {"prefill"} if config.sidecar else {"decode"} if config.decode_fallback else {"prefill", "decode"}
        return len(needed.difference(roles)) <= roles.count("")

    def _silent(self, seconds: float) -> list[Connection]:
        now = clock.now()
        return [each for each in self._connections if each.role != "encode" and each.silent_seconds(now) >= seconds]

    @property
    def is_cut_off(self) -> bool:
        """Whether workers are silent, and this router has so few left that the other routers would not miss them."""
        if self._could_serve(each for each in self._connections if not each.misses_news):
            return False
        now = clock.now()
        return any(each.misses_news and not each.has_answered(now) for each in self._connections)

    def _look(self) -> None:
        lost = [each for each in self._silent(self._fleet.config.worker_timeout_seconds) if each.misses_news]
        was_split, self.is_split = self.is_split, self._could_serve(lost)
        if self.is_split and not was_split:
            names = {"silent": sorted(each.address for each in lost)}
            logger.warning("media ids are misses until enough silent workers return or are removed", extra=names)
        elif was_split and not self.is_split:
            # The other part's news may have ended with its workers. A report makes every worker forget its ids.
            self._fleet.unreached.update({each.address: clock.now() for each in self._connections})

    async def watch(self) -> None:
        """Notices a split during which no id is asked for."""
        while True:
            self._look()
            await asyncio.sleep(OVERDUE_SECONDS)

    async def rules_out_a_split(self) -> bool:
        """Waits while enough workers to serve have missed a heartbeat, and are neither back nor given up on."""
        while True:
            self._look()
            if self.is_split or not self._could_serve(self._silent(OVERDUE_SECONDS)):
                return not self.is_split
            await asyncio.sleep(_LOOK_SECONDS)
