"""The workers that a router has, from flags and from DNS, grouped by what can serve together."""

import asyncio
import logging
import socket
from dataclasses import dataclass, field

from pdserve import net
from pdserve.router.config import RouterConfig
from pdserve.router.member import Member
from pdserve.router.worker import Worker
from pdserve_engine.tasks import Background

logger = logging.getLogger(__name__)

GroupKey = tuple[tuple[str, str], ...]


@dataclass
class Group:
    """Serving workers that agree on every pairing fact."""

    prefill: list[Worker] = field(default_factory=list)
    decode: list[Worker] = field(default_factory=list)


async def resolve(host: str, port: int) -> set[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return {net.join(str(address[0]), port) for *_, address in found}


def _differences(own: dict[str, str], theirs: dict[str, str]) -> list[str]:
    names = [name for name in sorted(own | theirs) if own.get(name) != theirs.get(name)]
    return [f"{name} ({own.get(name)} here, {theirs.get(name)} there)" for name in names]


class Pool:
    def __init__(self, config: RouterConfig) -> None:
        self.members: list[Member] = []
        self.groups: dict[GroupKey, Group] = {}
        self.models: set[str] = set()
        """Every name seen so far: a model whose workers are restarting is no 404."""
        self._config = config
        self._changed = asyncio.Event()
        self._explained: dict[str, str] = {}
        self._tasks = Background()

    def start(self) -> None:
        for role, addresses in (("prefill", self._config.prefill), ("decode", self._config.decode)):
            for address in dict.fromkeys(addresses):
                host, port = net.split(address)
                if net.is_address(host):
                    self._add(role, net.join(host, port), None)
                else:
                    self._tasks.spawn(self._follow(role, host, port))

    async def close(self) -> None:
        await self._tasks.close()

    def next_change(self) -> asyncio.Event:
        return self._changed

    def _add(self, role: str, address: str, name: str | None) -> tuple[Member, asyncio.Task[None]]:
        member = Member(role, address, name, self._config, self._regroup)
        self.members.append(member)
        return member, self._tasks.spawn(member.run())

    async def _follow(self, role: str, host: str, port: int) -> None:
        known: dict[str, tuple[Member, asyncio.Task[None]]] = {}
        failing = False
        while True:
            try:
                addresses, failing = await resolve(host, port), False
            except (OSError, UnicodeError) as error:
                # An outage of DNS must not empty the pool.
                addresses = {address for address, (member, _) in known.items() if member.worker}
                if not failing:
                    logger.warning("cannot resolve workers", extra={"host": host, "cause": str(error)})
                failing = True
            for address in addresses - known.keys():
                known[address] = self._add(role, address, host)
            for address, (member, task) in list(known.items()):
                member.set_leaving(address not in addresses)
                if member.leaving and not (member.worker and member.worker.reserved):
                    del known[address]
                    self.members.remove(member)
                    task.cancel()
            await asyncio.sleep(self._config.dns_seconds)

    def _regroup(self) -> None:
        # A name may lead to one worker by several addresses.
        serving = {m.worker.id: m.worker for m in self.members if m.worker and m.worker.serving}
        self.groups = {}
        for worker in serving.values():
            getattr(self.groups.setdefault(worker.group, Group()), worker.role).append(worker)
            self.models.update(worker.info.model_names)
        explained = {worker.id: self._mismatch(worker) for worker in serving.values()}
        for worker in serving.values():
            if (reason := explained[worker.id]) and reason != self._explained.get(worker.id):
                logger.warning("worker left out", extra={"address": worker.address, "reason": reason})
        self._explained = explained
        self._changed.set()
        self._changed = asyncio.Event()

    def _mismatch(self, worker: Worker) -> str:
        """If workers of the other role exist and none agrees with this one: how the nearest differs."""
        other = "decode" if worker.role == "prefill" else "prefill"
        partners = [dict(key) for key, group in self.groups.items() if getattr(group, other)]
        own = dict(worker.group)
        if not partners or own in partners:
            return ""
        nearest = min((_differences(own, theirs) for theirs in partners), key=len)
        return f"no {other} worker agrees with it on {', '.join(nearest)}"

    def served_models(self) -> dict[str, int]:
        """Each name, with its context length."""
        infos = [worker.info for group in self.groups.values() for worker in group.decode]
        return {name: info.max_model_len for info in infos for name in info.model_names}

    def missing(self) -> str:
        """What keeps the pool from serving, if anything."""
        groups = self.groups.values()
        if not any(group.decode for group in groups):
            return "no decode worker"
        if self._config.sidecar or self._config.decode_fallback or any(g.prefill and g.decode for g in groups):
            return ""
        return "no prefill worker that pairs with a decode worker"

    def left_out(self, member: Member) -> str:
        """Why a member gets no requests, if so."""
        if member.worker is None:
            return member.problem
        if not member.worker.serving:
            return "its name no longer resolves to it" if member.leaving else "it is draining"
        return self._explained.get(member.worker.id, "")

    def prefill_addresses(self, named: str) -> set[str]:
        """The addresses of the prefill members that go by this HOST:PORT."""
        return {member.address for member in self.members if member.role == "prefill" and named in member.aliases}
