"""What a router knows of its workers' work and caches. It reads no clock and makes no call, so it can be simulated."""

import math
import random
import secrets

from pdserve.contract.capacity import footprint_of
from pdserve.contract.speeds import Speeds, Work
from pdserve.router.scheduling.prefix_index import Caches
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb

GroupKey = tuple[tuple[str, str], ...]

_RECENT_HALF_LIFE_SECONDS = 10
_BUSY_HALF_LIFE_SECONDS = 2
# Heartbeats come twice a second. A worker that has been silent for this long has missed one.
OVERDUE_SECONDS = 0.75
# A prompt that takes longer than predicted is still not done.
_LEAST_WAIT_SHARE = 0.2
_TRUST_STEP, _LEAST_TRUST = 0.1, 0.05


class Survey:
    """What a router knows across its workers."""

    def __init__(self, rng: random.Random | None = None) -> None:
        self.rng = rng or random.Random()
        self.router_id = secrets.token_hex(8)
        self.caches: Caches[WorkerView] = Caches()
        self.has_told_holders = False
        """It has told its workers of a media id, which any worker that it reaches later has missed."""
        self.typical: dict[GroupKey, Speeds] = {}
        """The latest of each figure from any worker of a group, for those that have not measured it."""


class WorkerView:
    """One worker's load: this router's part as it stands, and the other callers' as last reported."""

    def __init__(self, address: str, info: wb.WorkerInfo, survey: Survey, now: float) -> None:
        self.address = address
        self.info = info
        self.id = info.worker_id
        self.role = "prefill" if info.role == pb.ROLE_PREFILL else "decode"
        self.group: GroupKey = tuple(sorted(info.pairing.items()))
        self.shape = info.kv_shape.SerializeToString(deterministic=True)
        self.kind = hash((self.group, self.shape))
        """Workers of one role and kind have the same partners."""
        self.ranks = max(1, info.ranks)
        self.footprint = footprint_of(info)
        self.max_requests = info.max_requests
        self.survey = survey
        self.status = wb.WorkerStatus()
        self.heard_at = now
        self.speeds = Speeds()
        self.trust = 1.0
        """The share of the tokens that were thought to be cached which really were."""
        self.reserved = 0
        self.other_routers = 0
        self.free_kv = 1.0
        self.backlog = Work()
        self.streams = 0
        """Choices that run, or will once a prompt in the backlog is done."""
        self.chosen_at = now - survey.rng.random()  # Each router breaks its first ties differently.
        self.heavy_at = -math.inf
        """When it was last wanted for a prompt that would hold up streams for too long."""
        self.others = Work()
        """The part of the backlog that other callers have sent."""
        self._backlog_seconds = 0.0
        self._progress_at = now
        self._busy, self._busy_at = 0.0, now
        self._recent = 0.0

    @property
    def load(self) -> int:
        return self.reserved + self.other_routers

    def overdue(self, now: float) -> bool:
        return now - self.heard_at > OVERDUE_SECONDS

    def recent(self, now: float) -> float:
        """How often it was chosen lately."""
        return float(self._recent * 0.5 ** ((now - self.chosen_at) / _RECENT_HALF_LIFE_SECONDS))

    def hold(self, choices: int, now: float) -> None:
        self._recent, self.chosen_at = self.recent(now) + 1, now
        self.reserved += choices

    def let_go(self, choices: int) -> None:
        self.reserved -= choices

    def wait(self, now: float) -> float:
        """Until its backlog is done."""
        seconds = self._backlog_seconds
        return seconds and max(seconds - (now - self._progress_at), seconds * _LEAST_WAIT_SHARE)

    def busy(self, now: float) -> float:
        """The share of its time that has lately gone on prompts."""
        kept: float = 0.5 ** ((now - self._busy_at) / _BUSY_HALF_LIFE_SECONDS)
        return self._busy * kept + (1 - kept) * bool(self.backlog.prompts)

    def hold_up(self, more: Work) -> float:
        """The longest gap that its streams would have, with this on top of its backlog."""
        return self.speeds.hold_up(self.backlog + more, self.info.step_tokens)

    def set_backlog(self, backlog: Work, now: float) -> None:
        self._busy, self._busy_at = self.busy(now), now
        if not self.backlog.prompts or backlog.prompts < self.backlog.prompts:
            self._progress_at = now
        self.backlog = backlog
        self._backlog_seconds = self.speeds.computing(backlog) / self.ranks

    def correct(self, guessed: float, cached: int) -> None:
        """A prompt had this many tokens cached. Only whole blocks can be."""
        if guessed >= 4 * self.info.kv_block_size > 0:
            share = min(1.0, (cached + self.info.kv_block_size) / guessed)
            self.trust = max(_LEAST_TRUST, self.trust + (share - self.trust) * _TRUST_STEP)

    def update(self, status: wb.WorkerStatus, now: float) -> None:
        before, self.status, self.heard_at = self.status, status, now
        survey = self.survey
        if not before.state or status.cache_resets != before.cache_resets:
            survey.caches.add(self, self.ranks * (self.info.kv_tokens or self.info.kv_blocks * self.info.kv_block_size))
        for prompt in status.seen:
            survey.caches.note(self, prompt.marks, prompt.tokens)
        status.ClearField("seen")
        self.speeds = survey.typical[self.group] = survey.typical.get(self.group, Speeds()).updated(status.speeds)
        self.free_kv = 1 - status.kv_blocks_used / max(1, self.info.kv_blocks)
        self.streams += status.streams - before.streams
        self.set_others(Work.from_proto(status.backlog), now)

    def set_others(self, others: Work, now: float) -> None:
        self.set_backlog(self.backlog - self.others + others, now)
        self.others = others
