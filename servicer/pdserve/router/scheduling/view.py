"""What a router knows of its workers: their load, their speeds and their caches. It makes no call to them."""

import enum
import math
import random
import secrets
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from cachetools import LRUCache
from msgspec.structs import replace

from pdserve.contract.capacity import footprint_of
from pdserve.contract.load import Load, Work
from pdserve.contract.speeds import Speeds
from pdserve.router.config import RouterConfig
from pdserve.router.scheduling.models import Models
from pdserve.router.scheduling.prefix_index import PrefixIndex
from pdserve.router.scheduling.reservations import RoomView
from pdserve.router.scheduling.tier_index import TierIndex
from pdserve.router.scheduling.token_estimate import TokenEstimator
from pdserve.router.scheduling.window import Window
from pdserve.runtime import clock
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb

GroupKey = tuple[tuple[str, str], ...]
"""The facts that workers have to agree on to serve a request together."""

_RECENT_HALF_LIFE_SECONDS = 10
_BUSY_HALF_LIFE_SECONDS = 2
# Heartbeats come twice a second. A worker that has been silent for this long has missed one.
OVERDUE_SECONDS = 0.75
# Once a backlog has taken longer than predicted, this share of the prediction is assumed to be left.
_LEAST_WAIT_SHARE = 0.2
_TRUST_STEP, _LEAST_TRUST = 0.1, 0.05
_MOST_UNREACHED = 16384


class Standing(enum.IntEnum):
    """How far a pair of workers is trusted. Requests go to the pairs with the lowest value."""

    SOUND = 0
    UNPROVEN = 1
    """It is new or in doubt, and is being probed."""
    FAILING = 2


def role_of(info: wb.WorkerInfo) -> str:
    return {pb.ROLE_PREFILL: "prefill", pb.ROLE_ENCODE: "encode"}.get(info.role, "decode")


class WorkerView:
    """One worker, as this router sees it."""

    def __init__(
        self, address: str, info: wb.WorkerInfo, fleet: "FleetView[Any]", send: Callable[[wb.DecodeManyRequest], None]
    ) -> None:
        """`send` carries its reservations to the worker."""
        now = clock.now()
        self.address = address
        self.info = info
        self.id = info.worker_id
        self.role = role_of(info)
        self.group: GroupKey = tuple(sorted(info.pairing.items()))
        self.shape = info.kv_shape.SerializeToString(deterministic=True)
        self.kind = hash((self.group, self.shape))
        """Workers of one role and kind have the same partners."""
        self.ranks = info.ranks
        self.footprint = footprint_of(info)
        self.fleet = fleet
        self.status = wb.WorkerStatus()
        self.held_adapters = set(info.adapters.items())
        self.heard_at = self._status_at = now
        self.speeds = Speeds()
        self.room = RoomView(self.footprint, send)
        self.window = Window(info)
        self.own = Load()
        """What this router has assigned to it. That counts at once, before the worker knows of it."""
        self.others = Load()
        """What other callers have sent it, as last reported."""
        self.load = Load()
        """The sum of both."""
        self.free_kv = 1.0
        self.trust = 1.0
        """The share of the tokens that were thought to be cached which really were."""
        self.chosen_at = now - random.random()  # Each router breaks its first ties differently.
        self.needed_at = -math.inf
        """When it was last needed for a prompt that would hold up streams for too long."""
        self._backlog_seconds = 0.0
        self._progress_at = now
        self._busy, self._busy_at = 0.0, now
        self._recent = 0.0

    @property
    def started_at(self) -> float:
        return self._status_at - self.status.uptime_seconds

    def weights(self, model: str) -> str:
        """The digest of the weights that new requests for this adapter get here. Empty if there are none."""
        if record := self.fleet.adapter_records.get(model):
            fits = record.model == self.info.model_names[0] and self.holds(model, record.weights)
            return record.weights if fits else ""
        return self.info.adapters.get(model, "")

    def holds(self, model: str, weights: str) -> bool:
        """With no `weights`, the model is a base model."""
        return not weights or (model, weights) in self.held_adapters

    def adapters(self) -> dict[str, str]:
        """The adapters that the worker serves to new requests, with the digests of their weights."""
        return {name: weights for name, _ in self.held_adapters if (weights := self.weights(name))}

    def overdue(self, now: float) -> bool:
        """Whether it has missed a heartbeat."""
        return now - self.heard_at > OVERDUE_SECONDS

    def recent(self, now: float) -> float:
        """How often it was chosen lately."""
        return float(self._recent * 0.5 ** ((now - self.chosen_at) / _RECENT_HALF_LIFE_SECONDS))

    def wait(self, now: float) -> float:
        """The predicted time until it has computed its backlog."""
        seconds = self._backlog_seconds
        return seconds and max(seconds - (now - self._progress_at), seconds * _LEAST_WAIT_SHARE)

    def busy(self, now: float) -> float:
        """The share of its time that has lately gone on prompts."""
        kept: float = 0.5 ** ((now - self._busy_at) / _BUSY_HALF_LIFE_SECONDS)
        return self._busy * kept + (1 - kept) * bool(self.load.backlog.prompts)

    def hold_up(self, more: Work) -> float:
        """The longest gap that its streams would have, with this on top of its backlog."""
        return self.speeds.hold_up(self.load.backlog + more, self.info.step_tokens)

    def change_own(self, before: Load, after: Load) -> None:
        """Replaces one request's part of this router's load."""
        now = clock.now()
        if not before.choices and after.choices:
            self._recent, self.chosen_at = self.recent(now) + 1, now
        self.own += after - before
        self._add_up(now)

    def change_others(self, **counts: Any) -> None:
        """Takes the fields of `Load` that the worker has reported."""
        self.others = replace(self.others, **counts)
        self._add_up(clock.now())

    def _add_up(self, now: float) -> None:
        self._busy, self._busy_at = self.busy(now), now
        prompts, self.load = self.load.backlog.prompts, self.own + self.others
        if not prompts or self.load.backlog.prompts < prompts:
            self._progress_at = now
        self._backlog_seconds = self.speeds.computing(self.load.backlog) / self.ranks
        self.fleet.on_room()

    def correct_trust(self, guessed: float, cached: int) -> None:
        """Compares the tokens of a prompt that were thought to be cached with those that were."""
        block = self.info.kv_block_size
        if guessed >= 4 * block:  # Only whole blocks are cached, so a short guess says little.
            share = min(1.0, (cached + block) / guessed)
            self.trust = max(_LEAST_TRUST, self.trust + (share - self.trust) * _TRUST_STEP)

    def update(self, status: wb.WorkerStatus) -> None:
        before, self.status = self.status, status
        self.heard_at = self._status_at = clock.now()
        if self.role == "encode":  # It has no caches, and prefill workers share out its load.
            return
        fleet, emptied = self.fleet, bool(before.state) and status.cache_resets != before.cache_resets
        if emptied or not before.state:
            fleet.prefixes.add(self, self.ranks * self.info.kv_tokens)
        fleet.tiers.update(self, status.tiers, self.speeds.prompt_token_seconds, emptied)
        for prompt in status.seen:
            fleet.prefixes.note(self, prompt.marks, prompt.tokens)
            fleet.tiers.note(self, prompt.marks, prompt.tokens)
        status.ClearField("seen")
        self.speeds = fleet.speeds[self.group] = fleet.speeds[self.group].updated(status.speeds)
        self.free_kv = 1 - status.kv_blocks_used / self.info.kv_blocks
        # A decode worker's choices come with its room, which counts reservations too.
        choices = self.others.choices if self.role == "decode" else max(0, status.requests - self.own.choices)
        self.change_others(choices=choices, streams=status.streams, backlog=Work.from_proto(status.backlog))

    def update_room(self, message: wb.DecodeManyResponse) -> None:
        self.heard_at = clock.now()
        if message.granted or message.HasField("room"):
            self.room.update(message)
            self.change_others(choices=max(0, self.room.choices - self.own.choices))


W = TypeVar("W", bound=WorkerView)


class FleetView(ABC, Generic[W]):
    """What a router knows across its workers. The pool supplies which workers there are."""

    def __init__(self, config: RouterConfig) -> None:
        self.router_id = secrets.token_hex(8)
        self.config = config
        """The settings, which are replaced when the router's file is reloaded."""
        self.models = Models(lambda: self.config)
        self.adapter_records: dict[str, wb.AdapterRecord] = {}
        """The latest record of each name that was loaded or unloaded at run time. It overrides the workers' flags."""
        self.prefixes: PrefixIndex[WorkerView] = PrefixIndex()
        self.tiers: TierIndex[WorkerView] = TierIndex()
        self.estimators: defaultdict[GroupKey, TokenEstimator] = defaultdict(TokenEstimator)
        self.speeds: defaultdict[GroupKey, Speeds] = defaultdict(Speeds)
        """The latest of each figure from any worker of a group, for the workers that have not measured it."""
        self.draining: list[W] = []
        """Decode workers that take only what is under way."""
        self.standings: Mapping[tuple[W | None, W], Standing] = {}
        """The pairs that are not sound. A decode worker that has no partner is paired with None."""
        self.unreached: LRUCache[str, float] = LRUCache(_MOST_UNREACHED)
        """For a worker's address or id, the time after which it has to forget its media ids to be believed."""
        self.version = 0
        """Grows whenever the workers that can serve a request may have changed."""
        self.on_room: Callable[[], None] = lambda: None
        """Called when there may be room for a request that had none."""

    def distrust(self, name: str, until: float) -> None:
        self.unreached[name] = max(until, self.unreached.get(name, until))

    @abstractmethod
    def decodes(self, group: GroupKey | None = None) -> Iterable[W]:
        """The serving decode workers, of one group or of all."""

    @abstractmethod
    def partners(self, worker: W) -> Sequence[W]:
        """The serving workers of the other role that it can serve a request with."""

    @abstractmethod
    def pair(self, prefill: W, decode: W) -> bool:
        """Whether these two can serve a request together."""
