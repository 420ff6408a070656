"""The engine's load, and whether its core still answers."""

import asyncio
import contextlib
import functools
import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import psutil
from msgspec.structs import replace
from vllm import envs
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.v1.metrics.stats import SchedulerStats

from pdserve_engine.protocol import Health
from pdserve_engine.types import EngineLoad, TierLoad
from pdserve_engine.vllm.compat import front

_PING_SECONDS = 1.0
_SUSPECT_SECONDS = 3.0


class _Recorder(StatLoggerBase):  # type: ignore[misc]
    """Keeps a rank's latest stats. It must never raise, since an exception would end vLLM's output handler."""

    def __init__(self, keep: Callable[[Any], None]) -> None:
        self._keep = keep

    def record(self, scheduler_stats: Any, *_: Any, **__: Any) -> None:
        if scheduler_stats is not None:
            self._keep(scheduler_stats)

    def log_engine_initialized(self) -> None:
        pass


def _over_ranks(ranks: Sequence[TierLoad]) -> TierLoad:
    """Adds up one tier's load over the ranks. Each rank has RAM of its own, and they share a folder."""
    first, own = ranks[0], ranks[:1] if ranks[0].id else ranks
    sizes = {name: sum(getattr(each, name) for each in own) for name in ("size_bytes", "size_tokens", "used_bytes")}
    seconds = statistics.fmean([rank.token_seconds for rank in ranks if rank.token_seconds] or [0])
    return replace(first, **sizes, hit_tokens=sum(rank.hit_tokens for rank in ranks), token_seconds=seconds)


class Monitor:
    def __init__(self, stall_seconds: float) -> None:
        self._stall_seconds = stall_seconds
        self._latest: dict[int, Any] = {}
        self._steps = 0
        self._block_hashes: Mapping[str, int] = {}
        self._tiers: Sequence[TierLoad] = ()
        self._asked_at: float | None = None

    def recorder(self, _config: Any, engine_index: int) -> _Recorder:
        self._latest[engine_index] = SchedulerStats()  # A rank reports nothing until it has had work.
        return _Recorder(functools.partial(self._keep, engine_index))

    def _keep(self, rank: int, stats: Any) -> None:
        """Keeps a rank's stats and counts its step. Our scheduler reports only the steps that did something."""
        self._latest[rank] = stats
        self._steps += 1

    def load(self, blocks: int) -> EngineLoad:
        """The engine's load, from each rank's latest stats. `blocks` is the size of one rank's cache."""
        ranks = [
            EngineLoad(
                stats.num_running_reqs,
                stats.num_waiting_reqs + stats.num_skipped_waiting_reqs,
                round(stats.kv_cache_usage * blocks),
            )
            for stats in self._latest.values()
        ]
        return EngineLoad(
            running=sum(rank.running for rank in ranks),
            waiting=sum(rank.waiting for rank in ranks),
            blocks_used=sum(rank.blocks_used for rank in ranks),
            ranks=ranks,
            silent_seconds=(silent := self._silent_seconds()),
            work=self._steps + silent // _PING_SECONDS,  # A ping that stays open shows a long step.
            block_hashes=self._block_hashes,
            tiers=self._tiers,
        )

    async def read_counts(self, llm: AsyncLLM) -> None:
        ranks = await front.reports(llm)
        self._block_hashes = sum((Counter(rank.block_hashes) for rank in ranks), Counter())
        self._tiers = [_over_ranks(same) for same in zip(*(rank.tiers for rank in ranks), strict=True)]

    async def watch(self, llm: AsyncLLM) -> None:
        """Pings the engine core. It answers between steps, so a ping stays open for as long as a step is stuck."""
        with contextlib.suppress(EngineDeadError):
            while True:
                self._asked_at = time.monotonic()
                await self.read_counts(llm)
                self._asked_at = None
                await asyncio.sleep(_PING_SECONDS)

    def _silent_seconds(self) -> float:
        return 0 if self._asked_at is None else time.monotonic() - self._asked_at

    def health(self) -> Health:
        silent = self._silent_seconds()
        # A long step and a hang look alike, but a stopped process need not be waited for.
        if silent > self._stall_seconds or (silent > _SUSPECT_SECONDS and _a_child_is_stopped()):
            return "stalled"
        return "ok"


async def log_stats(llm: AsyncLLM) -> None:
    """Has vLLM log its stats regularly. Until then it piles up figures for each transfer and speculative step."""
    while True:
        await asyncio.sleep(envs.VLLM_LOG_STATS_INTERVAL)
        await llm.do_log_stats()


def _a_child_is_stopped() -> bool:
    try:
        return any(child.status() == psutil.STATUS_STOPPED for child in psutil.Process().children(recursive=True))
    except psutil.NoSuchProcess:
        return False
