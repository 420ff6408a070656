"""vLLM's CPU worker, less two habits of the NIXL connector that each cost a core. Runs in the engine's process."""

import os
from typing import Any
from unittest import mock

from nixl import _api
from vllm.v1.worker.cpu_worker import CPUWorker

_PROGRESS_DELAY_MICROS = 100_000


class CpuWorker(CPUWorker):  # type: ignore[misc]
    def initialize_from_config(self, kv_cache_config: Any) -> None:
        make_agent = _api.nixlBind.nixlAgent

        def make_quiet_agent(name: str, config: Any) -> Any:
            # NIXL's Python API fixes this at 0, so its progress thread spins even when idle.
            config.pthrDelay = _PROGRESS_DELAY_MICROS
            return make_agent(name, config)

        with (
            mock.patch.object(_api.nixlBind, "nixlAgent", make_quiet_agent),
            # The connector would pin every worker to the same core.
            mock.patch.object(os, "sched_setaffinity"),
        ):
            super().initialize_from_config(kv_cache_config)
