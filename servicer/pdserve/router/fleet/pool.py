"""The workers that a router has, from flags and from DNS, grouped by what can serve together."""

import asyncio
import logging
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from pdserve.router.config import RouterConfig
from pdserve.router.fleet import pairing
from pdserve.router.fleet.connection import Member
from pdserve.router.fleet.models import Models
from pdserve.router.fleet.worker_client import Worker
from pdserve.router.scheduling.view import GroupKey, Survey
from pdserve.transport import net
from pdserve_engine.process.tasks import Background

logger = logging.getLogger(__name__)


@dataclass
class Group:
    """Serving workers that agree on every pairing fact."""

    prefill: list[Worker] = field(default_factory=list)
    decode: list[Worker] = field(default_factory=list)
    _partners: dict[tuple[str, bytes], list[Worker]] = field(default_factory=dict)

    def partners(self, worker: Worker) -> list[Worker]:
        """Those of the other role whose KV shape fits. Workers of one role and shape get the same list."""
        key = (worker.role, worker.shape)
        if key not in self._partners:
            others = self.decode if worker.role == "prefill" else self.prefill
            self._partners[key] = [other for other in others if not _misfit(worker, other)]
        return self._partners[key]


def _misfit(one: Worker, other: Worker) -> str:
    prefill, decode = (one, other) if one.role == "prefill" else (other, one)
    return pairing.misfit(prefill.info.kv_shape, decode.info.kv_shape)


async def resolve(host: str, port: int) -> set[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return {net.join(str(address[0]), port) for *_, address in found}


class Pool:
    """Every member, and the groups of those that serve."""

    def __init__(self, config: RouterConfig) -> None:
        self.members: list[Member] = []
        self.groups: dict[GroupKey, Group] = {}
        self.draining: list[Worker] = []
        """Decode workers that take only what is under way."""
        self.models = Models(config.worker_wait_seconds)
        self.on_room: Callable[[], None] = lambda: None
        """Called when there may be room for a request that had none."""
        self.survey = Survey()
        self.version = 0
        """Grows whenever it may have changed which workers can serve a request."""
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
        member = Member(role, address, name, self._config, self.survey, self._regroup, lambda: self.on_room())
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
        present = [member.worker for member in self.members if member.worker]
        self.draining = [w for w in present if w.takes_reservations and not (w.serving or w.status.closing)]
        alone = self._config.sidecar or self._config.decode_fallback
        decodes = [w for w in serving.values() if w.role == "decode" and (alone or self.partners(w))]
        complete = [(w.info, sorted(w.info.adapters if alone else self._shared_adapters(w))) for w in decodes]
        self.models.update([worker.info for worker in serving.values()], complete)
        explained = {worker.id: self._mismatch(worker) for worker in serving.values()}
        for worker in serving.values():
            if (reason := explained[worker.id]) and reason != self._explained.get(worker.id):
                logger.warning("worker left out", extra={"address": worker.address, "reason": reason})
        self._explained = explained
        self.version += 1
        self._changed.set()
        self._changed = asyncio.Event()
        self.on_room()

    def _shared_adapters(self, worker: Worker) -> set[str]:
        own = worker.info.adapters.items()
        return {name for partner in self.partners(worker) for name, weights in own if partner.weights(name) == weights}

    def _others(self, worker: Worker) -> list[Worker]:
        role = "decode" if worker.role == "prefill" else "prefill"
        return [other for group in self.groups.values() for other in getattr(group, role)]

    def partners(self, worker: Worker) -> list[Worker]:
        """The serving workers that it can serve a request with."""
        return self.groups[worker.group].partners(worker) if worker.group in self.groups else []

    def pair(self, prefill: Worker, decode: Worker) -> bool:
        return prefill.kind == decode.kind or (prefill.group == decode.group and not _misfit(prefill, decode))

    def pairs(self) -> Iterator[tuple[Worker, Worker]]:
        for group in self.groups.values():
            yield from ((prefill, decode) for prefill in group.prefill for decode in group.partners(prefill))

    def mismatches(self, worker: Worker) -> dict[str, str]:
        """Why each other serving worker of the other role is no partner, by its address."""
        reasons = {
            other.address: ", ".join(pairing.differences(worker.info.pairing, other.info.pairing))
            or _misfit(worker, other)
            for other in self._others(worker)
        }
        return {address: reason for address, reason in reasons.items() if reason}

    def _mismatch(self, worker: Worker) -> str:
        """If workers of the other role exist and none is a partner: how the nearest differs."""
        if self.partners(worker) or not (others := self._others(worker)):
            return ""
        nearest = min(others, key=lambda other: len(set(other.group) - set(worker.group)))
        if nearest.group == worker.group:
            return f"no {nearest.role} worker's KV fits: {_misfit(worker, nearest)}"
        differences = pairing.differences(worker.info.pairing, nearest.info.pairing)
        return f"no {nearest.role} worker agrees with it on {', '.join(differences)}"

    def missing(self) -> str:
        """What keeps the pool from serving, if anything."""
        groups = self.groups.values()
        if not any(group.decode for group in groups):
            return "no decode worker"
        if self._config.sidecar or self._config.decode_fallback or any(self.pairs()):
            return ""
        return "no prefill worker that pairs with a decode worker"

    def left_out(self, member: Member) -> str:
        """Why a member gets no requests, if so."""
        if member.worker is None:
            return member.problem
        if not member.worker.serving:
            return "its name no longer resolves to it" if member.leaving else "it is draining"
        return self._explained.get(member.worker.id, "")
