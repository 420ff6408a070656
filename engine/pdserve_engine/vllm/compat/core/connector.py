"""vLLM's NIXL connector, with exact loads and leases that can end early. Runs in the engine's processes."""

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from vllm.distributed.kv_transfer.kv_connector.v1 import nixl
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.platforms import current_platform

from pdserve_engine.vllm.compat.core import continuing, cpu_lora, scoring

T = TypeVar("T")

_PROGRESS_DELAY_MICROS = 100_000
# The scheduler sends the ranks this deadline to end a lease. From 0.35 on, vLLM would count a deadline in the past
# as expired before we saw it.
_ENDED = math.inf


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def sparing_cores(vllm_config: Any) -> Iterator[None]:
    """Stops NIXL's spinning and pinning, which each cost a CPU worker a core. CUDA keeps both: RDMA is untested."""
    from nixl import _api

    # NIXL's posting threads read their sockets only during a transfer. The progress thread spins as it waits for them.
    vllm_config.kv_transfer_config.kv_connector_extra_config.setdefault("num_threads", 0)
    make_agent = _api.nixlBind.nixlAgent

    def make_quiet_agent(name: str, config: Any) -> Any:
        # NIXL's Python API fixes this at 0, so its progress thread spins even when idle.
        config.pthrDelay = _PROGRESS_DELAY_MICROS
        return make_agent(name, config)

    # The connector would also pin every worker to the same core.
    with _replaced(_api.nixlBind, "nixlAgent", make_quiet_agent), _replaced(os, "sched_setaffinity", lambda *_: None):
        yield


# vLLM goes by this name wherever it treats NIXL specially.
class NixlConnector(nixl.NixlConnector):  # type: ignore[misc]
    """Our subclass of vLLM's connector. The scheduler has an instance, and so has each rank."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        with sparing_cores(vllm_config) if current_platform.is_cpu() else contextlib.nullcontext():
            super().__init__(vllm_config, role, kv_cache_config)
        # The requests whose transfers have ended, and of which the scheduler has not been told.
        self.__sent: set[str] = set()
        self.__loaded: set[str] = set()
        self.__failed: set[str] = set()
        self.__keeps_loaded = False
        if self.connector_scheduler:
            # vLLM reads this port from a variable, whose every value gets a torch.compile cache of its own.
            rank = vllm_config.parallel_config.data_parallel_index
            self.connector_scheduler.side_channel_port = vllm_config.kv_transfer_config.kv_port + rank
        if self.connector_worker:  # Nothing else of ours runs in every rank's process.
            continuing.teach_runner(vllm_config.model_config)
            scoring.teach_runner()
            if current_platform.is_cpu() and vllm_config.lora_config:
                cpu_lora.mend_kernels()

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> Any:
        """Loads exactly as many tokens as prefill computed, where vLLM would guess from the prompt. NIXL lines the two
        block lists up at their ends, so a guess that is a block off kills the engine or misplaces every block."""
        params = request.kv_transfer_params or {}
        if not params.get("do_remote_prefill"):
            return super().get_num_new_matched_tokens(request, num_computed_tokens)
        count = max(0, params["remote_num_tokens"] - num_computed_tokens)
        return count, count > 0

    def end_lease(self, request_id: str) -> None:
        """Frees KV that nobody will read, without counting it as expired. The scheduler calls this."""
        self.connector_scheduler._reqs_need_send[request_id] = _ENDED

    def start_load_kv(self, forward_context: Any, **options: Any) -> None:
        super().start_load_kv(forward_context, **options)
        worker = self.connector_worker
        for request_id, deadline in self._connector_metadata.reqs_to_send.items():
            if deadline == _ENDED and worker._reqs_to_send.pop(request_id, None) is not None:
                worker._reqs_to_process.remove(request_id)
                self.__sent.add(request_id)

    def __poll(self, finished_req_ids: set[str]) -> Any:
        results = super().get_transfer_results(finished_req_ids)
        self.__sent |= results.finished_sending
        self.__loaded |= results.finished_recving - results.failed_recving
        self.__failed |= results.failed_recving
        return results

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = self.__poll(finished_req_ids)
        results.finished_sending, self.__sent = self.__sent, set()
        results.failed_recving, self.__failed = self.__failed, set()
        results.finished_recving = set(results.failed_recving)
        if not self.__keeps_loaded:
            results.finished_recving |= self.__loaded
            self.__loaded.clear()
        return results

    def take_loaded(self, poll: bool) -> set[str]:
        """The loads that have succeeded, for a scheduler in this rank's process. No step reports any after this."""
        self.__keeps_loaded = True
        if poll:
            with torch.inference_mode():  # As in a step. vLLM may convert the KV that has arrived.
                self.__poll(set())
        loaded, self.__loaded = self.__loaded, set()
        return loaded


def among(connector: Any, kind: type[T]) -> list[T]:
    """Those of an engine's connectors that are of this kind. With tiers, it has several."""
    several = isinstance(connector, MultiConnector)
    return [each for each in (connector.sub_connectors if several else [connector]) if isinstance(each, kind)]
