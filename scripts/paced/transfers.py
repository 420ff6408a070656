"""Has the real connectors, whose loads are tiny, report each one only when emulated hardware would have carried it."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group

from scripts.paced import pace


class Transfers:
    """Makes the loads of one rank slow. Create it before the engine's scheduler."""

    def __init__(self, vllm_config: Any) -> None:
        self._block_tokens = vllm_config.cache_config.block_size
        self._link, self._bus = pace.Link(), pace.Link(pace.BUS_BYTES_PER_SECOND)
        self._slowed = False
        if "OffloadingConnector" in str(vllm_config.kv_transfer_config):
            _slow_down_disks()

    def start(self, metadata: Any) -> None:
        """Books the loads that a step starts."""
        if not self._slowed:
            self._slowed = True
            for connector in getattr(group := get_kv_transfer_group(), "sub_connectors", [group]):
                worker = connector.connector_worker
                self._slow_down_nixl(worker) if hasattr(worker, "nixl_wrapper") else self._slow_down_ram(worker.worker)
        for each in getattr(metadata, "metadata", [metadata]):
            for request_id, load in getattr(each, "reqs_to_recv", {}).items():
                tokens = sum(map(len, load.local_block_ids)) * self._block_tokens
                self._link.start(request_id, tokens, time.perf_counter())
            for job_id, job in getattr(each, "load_jobs", {}).items():
                self._bus.start(job_id, len(job.dst_spec.block_ids) * self._block_tokens, time.perf_counter())

    def _slow_down_nixl(self, connector: Any) -> None:
        """Makes NIXL report a load as under way until the emulated link has carried it, whoever asks and when."""
        real_state = connector.nixl_wrapper.check_xfer_state

        def state(handle: Any) -> Any:
            found, carried = real_state(handle), self._link.carrying(time.perf_counter())
            under_way = any(handle in connector._recving_transfers.get(request_id, ()) for request_id in carried)
            return "PROC" if found == "DONE" and under_way else found

        connector.nixl_wrapper.check_xfer_state = state

    def _slow_down_ram(self, copier: Any) -> None:
        copier.get_finished = _held_back(copier.get_finished, self._bus)


def _held_back(finished: Callable[[], Iterable[Any]], carrier: pace.Link) -> Callable[[], list[Any]]:
    held: list[Any] = []

    def when_carried() -> list[Any]:
        ended, carried = [*held, *finished()], carrier.carrying(time.perf_counter())
        held[:] = [each for each in ended if each.job_id in carried]
        return [each for each in ended if each.job_id not in carried]

    return when_carried


def _slow_down_disks() -> None:
    """Slows down vLLM's disk tier and ours alike. It also lets a peer's tiers run on a CPU, as ours do."""
    from vllm.v1.kv_offload.tiering.manager import TieringOffloadingManager

    from pdserve_engine.vllm.compat.tiers import cpu_copies

    cpu_copies.install()
    create = TieringOffloadingManager.__init__

    def create_slow(manager: Any, *args: Any, **kwargs: Any) -> None:
        create(manager, *args, **kwargs)
        for tier in manager.secondary_tiers:
            _slow_down_disk(tier)

    TieringOffloadingManager.__init__ = create_slow


def _slow_down_disk(tier: Any) -> None:
    disk, submit = pace.Link(pace.DISK_BYTES_PER_SECOND), tier.submit_load

    def submit_load(job: Any) -> None:
        disk.start(job.job_id, len(job.keys) * tier.block_size_bytes // pace.TINY_KV_BYTES, time.perf_counter())
        submit(job)

    tier.submit_load, tier.get_finished_jobs = submit_load, _held_back(tier.get_finished_jobs, disk)
