"""Lets vLLM schedule on a CPU as it does on a GPU."""

import functools
from typing import Any

from vllm.platforms.cpu import CpuPlatform


@functools.cache
def keep_async() -> None:
    """Stops the CPU platform from turning async scheduling off each time that this process resolves a config."""
    update = CpuPlatform.check_and_update_config

    def update_and_restore(config: Any) -> None:
        wanted = config.scheduler_config.async_scheduling
        update(config)
        config.scheduler_config.async_scheduling = wanted

    CpuPlatform.check_and_update_config = staticmethod(update_and_restore)
