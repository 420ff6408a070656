"""What the worker's own process may ask of the engine's core, beside vLLM's calls. Runs in the engine's process."""

from concurrent.futures import Future
from types import SimpleNamespace
from typing import Any

import msgspec
from vllm.v1.engine.core import EngineCore

from pdserve_engine.types import TierLoad
from pdserve_engine.vllm.compat.core import block_hashes, connector
from pdserve_engine.vllm.compat.tiers.connector import OffloadingConnector

REPORT, EMPTY_CACHES, EMPTY_FOLDER = "pdserve_report", "pdserve_empty_caches", "pdserve_empty_folder"


class Report(msgspec.Struct):
    """One rank's counts."""

    block_hashes: dict[str, int]
    tiers: list[TierLoad]


def _report(core: Any) -> Any:
    tiers = [tier for each in connector.among(core.scheduler.connector, OffloadingConnector) for tier in each.tiers()]
    return msgspec.to_builtins(Report(block_hashes.COUNTS, tiers))


def _empty_caches(core: Any) -> bool:
    """vLLM resets its prefix cache only while no block is in use. Blocks in use can lose their hashes all the same."""
    scheduler = core.scheduler
    if (cache := scheduler.kv_cache_manager).usage or not scheduler.reset_prefix_cache():
        cache.evict_blocks(set(range(len(cache.block_pool.blocks))))
    # Making room for an item as large as all that no request uses evicts all of that from the encoder's cache.
    unused = (outputs := scheduler.encoder_cache_manager).num_freeable_slots
    outputs.can_allocate(SimpleNamespace(get_num_encoder_embeds=lambda _: unused), 0, unused, 0)
    if not scheduler.has_unfinished_requests():  # The ranks would drop those outputs only with the next step.
        core.reset_encoder_cache()
    return bool(scheduler.reset_connector_cache())


def _empty_folder(core: Any) -> Future[bool]:
    """vLLM replies once the future is done, and goes on with its steps meanwhile."""
    return connector.among(core.scheduler.connector, OffloadingConnector)[0].empty_folder()


def install() -> None:
    setattr(EngineCore, REPORT, _report)
    setattr(EngineCore, EMPTY_CACHES, _empty_caches)
    setattr(EngineCore, EMPTY_FOLDER, _empty_folder)
