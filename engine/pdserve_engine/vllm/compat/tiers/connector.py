"""vLLM's offloading connector, which here never holds a request up, and stores only KV that has been computed."""

import logging
import time
from collections import Counter
from concurrent.futures import Future
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import offloading_connector
from vllm.platforms import current_platform
from vllm.v1.kv_offload.cpu.manager import CPUOffloadingManager
from vllm.v1.kv_offload.tiering.manager import TieringOffloadingManager
from vllm.v1.request import RequestStatus

from pdserve_engine.types import TierLoad
from pdserve_engine.vllm.compat import releases
from pdserve_engine.vllm.compat.tiers import cpu_copies, regions
from pdserve_engine.vllm.compat.tiers.disk import DiskTier

# vLLM's scheduler spends Python time on each chunk, and a disk reads large files faster. vLLM's default is one block.
_CHUNK_TOKENS = 256
# A request waits for a tier for this long, and this much longer for each token. By then a GPU has computed a prompt.
_PATIENCE_SECONDS, _PATIENCE_TOKEN_SECONDS = 1, 50e-6
_SETTLE_SECONDS = 1
_TIERS = {"host": "ram", "disk": "disk"}
# With each load, a tier's earlier loads lose this share of their weight in its measured speed.
_DECAY = 0.1

# At shutdown, vLLM would warn that it cannot remove the file that `regions.unlink` has already removed.
logging.getLogger("vllm.v1.kv_offload.cpu.shared_offload_region").addFilter(
    lambda record: not (record.exc_info and record.exc_info[0] is FileNotFoundError)
)


# vLLM finds a connector's metrics by this name.
class OffloadingConnector(offloading_connector.OffloadingConnector):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        settings, groups = vllm_config.kv_transfer_config.kv_connector_extra_config, kv_cache_config.kv_cache_groups
        if len(groups) == 1 and settings.keys().isdisjoint(("block_size", "blocks_per_chunk")):
            settings["blocks_per_chunk"] = max(1, _CHUNK_TOKENS // vllm_config.cache_config.block_size)
        if current_platform.is_cpu():
            cpu_copies.install()
        super().__init__(vllm_config, role, kv_cache_config)
        if not (scheduler := self.connector_scheduler):
            return
        regions.unlink(vllm_config.kv_transfer_config.engine_id)  # The ranks have started before the scheduler.
        tiered = isinstance(manager := scheduler.manager, TieringOffloadingManager)
        self.__ram = manager.primary_tier if tiered else manager
        self.__disks = [tier for tier in (manager.secondary_tiers if tiered else ()) if isinstance(tier, DiskTier)]
        self.__ram_bytes = int(settings.get("cpu_bytes_to_use", 0))
        self.__asked_at: dict[str, float] = {}
        self.__loading: dict[str, tuple[str, int]] = {}
        """The slowest tier of each load that is under way, and its tokens."""
        self.__hits: Counter[str] = Counter()
        self.__timed: dict[str, tuple[float, float]] = {}
        """The tokens and the seconds of each tier's recent loads."""

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> Any:
        waited = (now := time.monotonic()) - self.__asked_at.setdefault(request.request_id, now)
        tokens, later = super().get_num_new_matched_tokens(request, num_computed_tokens)
        if tokens is None and waited > _PATIENCE_SECONDS + _PATIENCE_TOKEN_SECONDS * request.num_tokens:
            self.connector_scheduler._req_status[request.request_id].max_load_tokens = 0
        elif tokens == 0:
            del self.__asked_at[request.request_id]
        return tokens, later

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        super().update_state_after_alloc(request, blocks, num_external_tokens)
        if num_external_tokens:
            sources = self.get_external_cache_hit_sources(request, num_external_tokens)
            self.__hits.update(hits := {_TIERS.get(source.value, ""): count for source, count in sources.items()})
            self.__loading[request.request_id] = "disk" if "disk" in hits else "ram", num_external_tokens

    def update_connector_output(self, connector_output: Any) -> None:
        super().update_connector_output(connector_output)
        for request_id in self.__loading.keys() & (connector_output.finished_recving or ()):
            tier, tokens = self.__loading.pop(request_id)
            seconds, before = time.monotonic() - self.__asked_at.pop(request_id), self.__timed.get(tier, (0, 0))
            self.__timed[tier] = before[0] * (1 - _DECAY) + tokens, before[1] * (1 - _DECAY) + seconds

    def __finish(self, request: Any) -> None:
        """vLLM takes a request that failed for one whose whole prompt has KV, and would store blocks that have none."""
        self.__asked_at.pop(request.request_id, None)
        self.__loading.pop(request.request_id, None)
        status = self.connector_scheduler._req_status.get(request.request_id)
        if status and request.status == RequestStatus.FINISHED_ERROR:
            status.max_offload_tokens = 0

    def request_finished(self, request: Any, block_ids: Any) -> Any:
        self.__finish(request)
        return super().request_finished(request, block_ids)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> Any:
        self.__finish(request)
        return super().request_finished_all_groups(request, block_ids)

    def reset_cache(self) -> bool:
        """Empties the RAM. Returns False if a disk hangs, since vLLM's reset would wait for it without a limit."""
        scheduler = self.connector_scheduler
        if not all(disk.settle(_SETTLE_SECONDS) for disk in self.__disks):
            return False
        # Running requests store no more, since a sliding window has given away blocks that vLLM would store again.
        for status in scheduler._req_status.values():
            status.max_offload_tokens = 0
        # Before 0.36, vLLM refuses a reset while the jobs that the last one cancelled still wait for a step.
        if releases.installed().lazy_promotions or not scheduler._current_batch_jobs_to_flush:
            super().reset_cache()
        return True

    def empty_folder(self) -> Future[bool]:
        (disk,) = self.__disks
        return disk.clear()

    def tiers(self) -> list[TierLoad]:
        if not isinstance(ram := self.__ram, CPUOffloadingManager) or not ram._num_chunks:
            return []
        chunks, groups = ram._num_chunks, self.connector_scheduler.config.kv_group_configs
        tokens_per_byte = chunks / sum(1 / group.tokens_per_chunk for group in groups) / max(1, self.__ram_bytes)

        def tier(name: str, id_: str, size: int, used: int) -> TierLoad:
            tokens, seconds = self.__timed.get(name, (1, 0))
            return TierLoad(name, id_, size, int(size * tokens_per_byte), used, self.__hits[name], seconds / tokens)

        used = self.__ram_bytes * (chunks - ram._get_num_free_chunks()) // chunks
        disks = [tier("disk", disk.id, disk.folder.size, disk.used_bytes()) for disk in self.__disks]
        return [tier("ram", "", self.__ram_bytes, used), *disks]
