"""What both kinds of engine do with vLLM's AsyncLLM: start it, watch it and stop it."""

import contextlib
from collections.abc import Coroutine
from typing import Any

from vllm import envs
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from pdserve_engine.errors import SetupError
from pdserve_engine.process.tasks import Background
from pdserve_engine.protocol import Health
from pdserve_engine.vllm import failures, weights
from pdserve_engine.vllm.monitor import Monitor, log_stats
from pdserve_engine.vllm.startup import flags
from pdserve_engine.vllm.startup.settings import Settings


def start_llm(settings: Settings, monitor: Monitor) -> AsyncLLM:
    args = settings.args
    try:
        weights.of_model(settings.resolved)
        weights.of_drafter(settings.resolved)
        return AsyncLLM.from_vllm_config(
            settings.resolved,
            usage_context=UsageContext.OPENAI_API_SERVER,
            stat_loggers=[monitor.recorder],
            enable_log_requests=args.enable_log_requests,
            aggregate_engine_logging=args.aggregate_engine_logging,
            disable_log_stats=args.disable_log_stats,
        )
    except RuntimeError as error:
        raise SetupError("the engine did not start; the first error in its log says why") from error
    except (OSError, ValueError) as error:
        raise flags.setup_error(f"cannot load {settings.config.model}", error) from error


def takes_pictures(llm: AsyncLLM) -> bool:
    if not llm.model_config.supports_multimodal_inputs:
        return False
    return bool(llm.renderer.get_mm_processor().info.allowed_mm_limits.get("image"))


class RunningLlm:
    def __init__(self, llm: AsyncLLM, monitor: Monitor) -> None:
        self._llm = llm
        self._monitor = monitor
        self._failed = False
        self._background = Background()

    async def _watch(self) -> None:
        """Starts to ping the engine and to log its stats. Call it once the engine has warmed up."""
        # Otherwise vLLM reads the environment again for every token.
        envs.enable_envs_cache()
        await self._monitor.read_counts(self._llm)
        self._background.spawn(self._monitor.watch(self._llm))
        self._background.spawn(log_stats(self._llm))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        async def unless_dead() -> None:
            with contextlib.suppress(EngineDeadError):
                await work

        self._background.spawn(unless_dead())

    async def ping(self) -> None:
        with failures.typed():
            await self._llm.is_sleeping()

    def health(self) -> Health:
        return "dead" if self._failed or self._llm.errored else self._monitor.health()

    def fail(self) -> None:
        self._failed = True

    async def close(self) -> None:
        await self._background.close()
        self._llm.shutdown()
