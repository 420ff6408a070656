"""The virtual clock of `pdserve plan`, also for code that reads the time itself, as vLLM's scheduler does."""

import time

import pytest

from pdserve.runtime import clock
from pdserve.tools.plan import clock as virtual_clock


def run(main):
    async def patched():
        with pytest.MonkeyPatch.context() as patch:
            for name in ("monotonic", "perf_counter"):
                patch.setattr(time, name, clock.SOURCE.get())
            return await main

    return virtual_clock.run(patched())
