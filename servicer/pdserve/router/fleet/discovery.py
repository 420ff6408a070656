"""The addresses at which a router looks for workers, from its settings and from DNS."""

import asyncio
import logging
import socket
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from pdserve.router.config import RouterConfig
from pdserve.router.fleet.connection import ROLES, Connection
from pdserve.transport import net
from pdserve_engine.process.tasks import Background

logger = logging.getLogger(__name__)

# A prefill worker's last hand-off may still be on its way to decode when its last call has ended.
_IDLE_SECONDS = 1


class _Place(NamedTuple):
    address: str
    name: str | None
    """The DNS name that led to it."""


async def resolve(host: str, port: int) -> set[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return {net.join(str(address[0]), port) for *_, address in found}


class Discovery:
    """Keeps a connection to each address. One that is no longer named stays until its requests have ended."""

    def __init__(self, connect: Callable[[str, str | None], Connection], config: Callable[[], RouterConfig]) -> None:
        self.connections: list[Connection] = []
        self._connect = connect
        self._config = config
        self._by_place: dict[_Place, tuple[Connection, asyncio.Task[None]]] = {}
        self._roles: dict[tuple[str, int], set[str]] = {}
        """The roles that the settings allow at each host and port."""
        self._resolving: dict[tuple[str, int], asyncio.Task[None]] = {}
        self._resolved: dict[tuple[str, int], set[str]] = {}
        self._retiring: dict[_Place, asyncio.Task[None]] = {}
        self._tasks = Background()

    def follow_settings(self) -> None:
        """Call it at the start, and whenever the settings have changed."""
        config, self._roles = self._config(), defaultdict(set)
        given = (({"prefill"}, config.prefill), ({"decode"}, config.decode), ({"encode"}, config.encode))
        for roles, addresses in (*given, (ROLES, config.worker)):
            for address in addresses:
                self._roles[net.split(address)] |= roles
        names = [source for source in self._roles if not net.is_address(source[0])]
        for source in self._resolving.keys() - names:
            self._resolving.pop(source).cancel()
            self._resolved.pop(source, None)
        for source in (each for each in names if each not in self._resolving):
            self._resolving[source] = self._tasks.spawn(self._follow_name(*source))
        self._reconcile()

    async def close(self) -> None:
        await self._tasks.close()

    async def _follow_name(self, host: str, port: int) -> None:
        failing = False
        while True:
            try:
                self._resolved[host, port], failing = await resolve(host, port), False
            except (OSError, UnicodeError) as error:
                # An outage of DNS must not empty the pool.
                live = {place.address for place, (connection, _) in self._by_place.items() if connection.worker}
                self._resolved[host, port] = self._resolved.get((host, port), set()) & live
                if not failing:
                    logger.warning("cannot resolve workers", extra={"host": host, "cause": str(error)})
                failing = True
            self._reconcile()
            await asyncio.sleep(self._config().dns_seconds)

    def _reconcile(self) -> None:
        wanted: dict[_Place, set[str]] = {}
        for (host, port), roles in self._roles.items():
            if net.is_address(host):
                wanted[_Place(net.join(host, port), None)] = roles
            wanted |= {_Place(address, host): roles for address in self._resolved.get((host, port), ())}
        for place in (each for each in wanted if each not in self._by_place):
            self.connections.append(connection := self._connect(*place))
            self._by_place[place] = connection, self._tasks.spawn(connection.run())
        for place, (connection, _) in self._by_place.items():
            connection.allow(wanted.get(place, set()))
            if place in wanted and place in self._retiring:
                self._retiring.pop(place).cancel()
            elif place not in wanted and place not in self._retiring:
                self._retiring[place] = self._tasks.spawn(self._retire(place))

    async def _retire(self, place: _Place) -> None:
        (connection, running), was_busy = self._by_place[place], True
        while connection.worker and (was_busy or connection.worker.own.choices):
            was_busy = bool(connection.worker.own.choices)
            await asyncio.sleep(_IDLE_SECONDS)
        del self._by_place[place], self._retiring[place]
        self.connections.remove(connection)
        running.cancel()
        logger.info("worker removed", extra={"address": place.address})
