"""`pdserve prefill` and `pdserve decode` for the paced worker: they schedule as they do on a GPU.

A CPU worker avoids chunked prefill because of vLLM's CPU sampler, which the paced worker never runs.
"""

import dataclasses
from typing import TYPE_CHECKING

from pdserve.cli.main import main
from pdserve_engine.config import EngineConfig
from pdserve_engine.process.device import Device
from pdserve_engine.vllm import cpu, launch
from pdserve_engine.vllm.startup import environment

if TYPE_CHECKING:
    from pdserve_engine.protocol import Engine
    from pdserve_engine.vllm.startup.settings import Settings

_prepare, _start = environment.prepare, launch.start


def _prepare_for_async(config: EngineConfig, on: Device) -> None:
    _prepare(config, on)
    from scripts.paced import scheduling  # This imports vLLM, which reads the variables that were just set.

    scheduling.keep_async()


async def _start_as_on_a_gpu(settings: "Settings") -> "Engine":
    return await _start(dataclasses.replace(settings, on="cuda"))


if __name__ == "__main__":
    environment.prepare = _prepare_for_async
    cpu.fit = lambda args, given, role, model: None
    launch.start = _start_as_on_a_gpu
    main()
