"""The workers that a router has, grouped by what can serve together."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import grpc

from pdserve.router.config import RouterConfig
from pdserve.router.fleet import pairing
from pdserve.router.fleet.connection import Connection
from pdserve.router.fleet.discovery import Discovery
from pdserve.router.fleet.health import Health
from pdserve.router.fleet.holders import Holders
from pdserve.router.fleet.worker_client import WorkerClient
from pdserve.router.scheduling.view import FleetView, GroupKey
from pdserve.runtime import clock
from pdserve.transport import rpc
from pdserve.transport.tls import Tls
from pdserve_proto.v1 import worker_pb2 as wb

logger = logging.getLogger(__name__)

OpenChannel = Callable[[str, Tls | None, str | None], grpc.aio.Channel]


@dataclass
class Group:
    """Serving workers that agree on every pairing fact."""

    prefill: list[WorkerClient] = field(default_factory=list)
    decode: list[WorkerClient] = field(default_factory=list)
    _partners: dict[tuple[str, bytes], list[WorkerClient]] = field(default_factory=dict)

    def partners(self, worker: WorkerClient) -> list[WorkerClient]:
        """The workers of the other role whose KV shape fits. Workers of one role and shape get the same list."""
        key = (worker.role, worker.shape)
        if key not in self._partners:
            others = self.decode if worker.role == "prefill" else self.prefill
            self._partners[key] = [other for other in others if not _misfit(worker, other)]
        return self._partners[key]


def _misfit(one: WorkerClient, other: WorkerClient) -> str:
    prefill, decode = (one, other) if one.role == "prefill" else (other, one)
    return pairing.misfit(prefill.info.kv_shape, decode.info.kv_shape)


class Pool(FleetView[WorkerClient]):
    """A connection for every address, and the groups of the workers that serve."""

    def __init__(self, config: RouterConfig, open_channel: OpenChannel = rpc.channel) -> None:
        super().__init__(config)
        self._discovery = Discovery(self._connect, lambda: self.config)
        self.connections = self._discovery.connections
        self.groups: dict[GroupKey, Group] = {}
        self._encoders: list[Connection] = []
        self.health = Health(config.warm_up, self._announce)
        self.standings = self.health.standings
        self._was_warm = False
        self._open_channel = open_channel
        self.holders = Holders(self, self.connections)
        self._changed = asyncio.Event()
        self._explained: dict[str, str] = {}

    def start(self) -> None:
        self._discovery.follow_settings()
        self.holders.start()

    def reconfigure(self, config: RouterConfig) -> None:
        self.config = config
        self._discovery.follow_settings()
        self._announce()

    async def close(self) -> None:
        await self.holders.close()
        await self._discovery.close()

    def by_role(self) -> list[Connection]:
        """Prefill workers first and encoders last, each by address."""
        return sorted(self.connections, key=lambda each: (each.role != "prefill", each.role == "encode", each.address))

    def workers(self) -> list[WorkerClient]:
        """The prefill and decode workers that the router is in touch with. Each comes once, whatever its addresses."""
        present = (connection.worker for connection in self.connections if connection.hears_news)
        return [*{worker.id: worker for worker in present if worker}.values()]

    def decodes(self, group: GroupKey | None = None) -> Iterable[WorkerClient]:
        return (worker for key, each in self.groups.items() if group in (None, key) for worker in each.decode)

    def own_name(self, model: str) -> str:
        """The first name of the model that has this name, or of the default for "". Empty if there is no such model."""
        model = model or self.config.default_model
        for info in (worker.info for worker in self.workers() if model):
            if model in info.model_names:
                return info.model_names[0]
            if model in info.adapters:
                return model
        return "" if model else self.models.default()

    def next_change(self) -> asyncio.Event:
        return self._changed

    def _connect(self, address: str, name: str | None) -> Connection:
        channel = self._open_channel(address, self.config.worker_tls, name)
        connection = Connection(address, name, channel, self, self.regroup)
        connection.missed_holders = self.holders.ever_told
        return connection

    def regroup(self) -> None:
        """Rebuilds the groups. Call it whenever what some worker serves may have changed."""
        # A name may lead to one worker by several addresses.
        serving = {m.worker.id: m.worker for m in self.connections if m.worker and m.worker.serving}
        encoders = {m.worker.id: m for m in self.connections if m.worker and m.worker.serving and m.role == "encode"}
        self.groups, self._encoders = {}, [*encoders.values()]
        serving = {name: worker for name, worker in serving.items() if name not in encoders}
        for worker in serving.values():
            getattr(self.groups.setdefault(worker.group, Group()), worker.role).append(worker)
        present = [connection.worker for connection in self.connections if connection.worker]
        self.draining = [w for w in present if w.role == "decode" and not (w.serving or w.status.closing)]
        alone = self.config.sidecar or self.config.decode_fallback
        decodes = [w for w in serving.values() if w.role == "decode" and (alone or self.partners(w))]
        complete = [
            (w.info, w.started_at, sorted(w.adapters() if alone else self._shared_adapters(w))) for w in decodes
        ]
        self.models.update((n for w in serving.values() for n in (*w.info.model_names, *w.adapters())), complete)
        serving |= {name: each.worker for name, each in encoders.items() if each.worker}
        explained = {worker.id: self._mismatch(worker) for worker in serving.values()}
        for worker in serving.values():
            if (reason := explained[worker.id]) and reason != self._explained.get(worker.id):
                logger.warning("worker left out", extra={"address": worker.address, "reason": reason})
        self._explained = explained
        self.holders.follow()
        self.health.follow([*self.pairs(), *((None, worker) for worker in decodes if not self.partners(worker))])
        self._announce()

    def _announce(self) -> None:
        self._was_warm = self._was_warm or not (self.health.warming or self._missing())
        self.version += 1
        self._changed.set()
        self._changed = asyncio.Event()
        self.on_room()

    def _shared_adapters(self, worker: WorkerClient) -> set[str]:
        own = worker.adapters().items()
        return {name for partner in self.partners(worker) for name, weights in own if partner.holds(name, weights)}

    def _others(self, worker: WorkerClient) -> list[WorkerClient]:
        role = "decode" if worker.role == "prefill" else "prefill"
        return [other for group in self.groups.values() for other in getattr(group, role)]

    def encoders(self, prefill: WorkerClient, only: str = "") -> list[wb.Encoder]:
        now = clock.now()
        return [
            wb.Encoder(address=each.address, server_name=each.name, requests=worker.status.requests)
            for each in self._encoders
            if (worker := each.worker) and only in ("", worker.id) and not worker.overdue(now)
            if not pairing.encoder_misfit(worker.info, prefill.info)
        ]

    def partners(self, worker: WorkerClient) -> list[WorkerClient]:
        if worker.role == "encode":
            return [other for other in self._others(worker) if not pairing.encoder_misfit(worker.info, other.info)]
        return self.groups[worker.group].partners(worker) if worker.group in self.groups else []

    def pair(self, prefill: WorkerClient, decode: WorkerClient) -> bool:
        return prefill.kind == decode.kind or (prefill.group == decode.group and not _misfit(prefill, decode))

    def pairs(self) -> Iterator[tuple[WorkerClient, WorkerClient]]:
        for group in self.groups.values():
            yield from ((prefill, decode) for prefill in group.prefill for decode in group.partners(prefill))

    def mismatches(self, worker: WorkerClient) -> dict[str, str]:
        """Why each other serving worker of the other role is no partner, by its address."""

        def reason(other: WorkerClient) -> str:
            if worker.role == "encode":
                return pairing.encoder_misfit(worker.info, other.info)
            return ", ".join(pairing.differences(worker.info.pairing, other.info.pairing)) or _misfit(worker, other)

        reasons = {other.address: reason(other) for other in self._others(worker)}
        return {address: reason for address, reason in reasons.items() if reason}

    def _mismatch(self, worker: WorkerClient) -> str:
        """How the nearest worker of the other role differs. Empty if there is none, or if one is a partner."""
        if self.partners(worker) or not (others := self._others(worker)):
            return ""
        if worker.role == "encode":
            return f"no prefill worker can use it: {min(self.mismatches(worker).values(), key=len)}"
        nearest = min(others, key=lambda other: len(set(other.group) - set(worker.group)))
        if nearest.group == worker.group:
            return f"no {nearest.role} worker's KV fits: {_misfit(worker, nearest)}"
        differences = pairing.differences(worker.info.pairing, nearest.info.pairing)
        return f"no {nearest.role} worker agrees with it on {', '.join(differences)}"

    def unready(self) -> str:
        """What keeps the pool from serving, if anything."""
        if missing := self._missing():
            return missing
        if not self._was_warm:
            return "warming up"
        # A sidecar's own decode worker still answers the requests that name no prefill worker.
        failure = not self.config.sidecar and self.health.total_failure()
        return f"no pair of workers can move KV: {failure.message}" if failure else ""

    def in_use(self, role: str) -> int:
        """How many workers of the role take requests."""
        if role == "encode":
            return sum(bool(each.worker and self.partners(each.worker)) for each in self._encoders)
        return sum(not self.health.out(worker) for group in self.groups.values() for worker in getattr(group, role))

    def _missing(self) -> str:
        groups = self.groups.values()
        if not any(group.decode for group in groups):
            return "no decode worker"
        if self.config.sidecar or self.config.decode_fallback or any(self.pairs()):
            return ""
        return "no prefill worker that pairs with a decode worker"

    def left_out(self, connection: Connection) -> str:
        """Why an address gets no requests, if so."""
        if connection.worker is None:
            return connection.problem
        if not connection.worker.serving:
            return connection.why_leaving if connection.worker.leaving else "it is draining"
        if failure := self.health.out(connection.worker):
            return f"it fails where its peers succeed, and is being probed: {failure.message}"
        return self._explained.get(connection.worker.id, "")
