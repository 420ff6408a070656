"""The way into vLLM. It reads the environment as it loads, so nothing here imports it before that is set."""

import multiprocessing
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING

from pdserve_engine.config import EngineConfig
from pdserve_engine.process import device, tasks
from pdserve_engine.protocol import Encoder, Engine
from pdserve_engine.vllm.compat import kernels, releases
from pdserve_engine.vllm.compat.checks import hooks
from pdserve_engine.vllm.compat.tiers import regions
from pdserve_engine.vllm.startup import environment

if TYPE_CHECKING:
    from pdserve_engine.vllm.startup.settings import Settings


def resolve(config: EngineConfig) -> "Settings":
    if not config.any_vllm_version:
        releases.require_supported()
    on = device.detect()
    if on == "cuda":
        kernels.require_c_compiler()
    if config.dry_run:
        environment.prepare_dry_run(on)
    environment.prepare(config, on)
    hooks.check(on)

    from pdserve_engine.vllm.startup import settings

    return settings.resolve(config, on)


def preview(settings: "Settings") -> dict[str, str]:
    """Makes the checks of `start` that need no weights, and returns the engine's layout as labelled lines."""
    from pdserve_engine.vllm.startup import preview

    preview.check(settings)
    return preview.layout(settings)


async def start(settings: "Settings") -> Engine:
    from pdserve_engine.vllm.adapter import VllmEngine

    with regions.starting():
        return await VllmEngine.start(settings)


async def start_encoder(settings: "Settings") -> Encoder:
    from pdserve_engine.vllm.encoder import VllmEncoder

    return await VllmEncoder.start(settings)


def start_headless(config: EngineConfig) -> BaseProcess:
    """Runs a follower's ranks. They get a process of their own, since vLLM takes over its signals."""
    process = multiprocessing.get_context("spawn").Process(target=_run_headless, args=(config,), name="ranks")
    process.start()
    return process


def _run_headless(config: EngineConfig) -> None:
    tasks.exit_with_parent()
    args = resolve(config).args

    from vllm.entrypoints.cli.serve import run_headless

    args.api_server_count = 0
    with regions.starting():
        run_headless(args)
