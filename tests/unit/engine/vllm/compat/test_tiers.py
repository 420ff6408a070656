"""The tiers' resets on a disk that hangs, and their shared memory at shutdown."""

import asyncio
import logging
import mmap
import os
import shutil
from unittest.mock import AsyncMock, MagicMock

import numpy as np
import pytest
from vllm.v1.kv_offload.cpu import shared_offload_region
from vllm.v1.kv_offload.tiering.base import TransferJob

from pdserve_engine.folder import Folder
from pdserve_engine.process import threads
from pdserve_engine.vllm.compat.core import calls
from pdserve_engine.vllm.compat.tiers import connector, disk, regions
from pdserve_engine.vllm.media import stored
from tests.support.engines.tiers import locked

SIZE = 1 << 20
NO_RANKS = AsyncMock(return_value=True)


@pytest.fixture
def folder(tmp_path):
    made = Folder(str(tmp_path), SIZE, "model")
    made.write(b"key", b"data")
    return made


async def test_a_reset_gives_up_on_a_folder_that_hangs_and_the_next_one_empties_it(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "_STUCK_SECONDS", 3600)
    media = stored.Stored(folder)
    with locked(tmp_path), monkeypatch.context() as patch:
        patch.setattr(stored, "_CLEAR_SECONDS", 0.05)
        assert not await asyncio.wait_for(media.clear(NO_RANKS), 10)
    assert await media.clear(NO_RANKS) and not folder.has(b"key")


async def test_a_reset_does_not_queue_behind_a_write_that_is_stuck(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "_STUCK_SECONDS", -1)
    media = stored.Stored(folder)
    with locked(tmp_path):
        media.keep_embeddings({"picture": bytearray(8)})
        assert not await asyncio.wait_for(media.clear(NO_RANKS), stored._CLEAR_SECONDS / 2)


def rank_with_folder(path):
    """A rank's connector, and the disk tier under it."""
    ram, spec = memoryview(np.zeros((2, mmap.PAGESIZE), np.uint8)), MagicMock()
    tier = disk.DiskTier(folder=(path, SIZE, "model"), offloading_spec=spec, primary_kv_view=ram, tier_type="disk")
    tiers = object.__new__(connector.OffloadingConnector)
    tiers.connector_scheduler = MagicMock(_req_status={}, _current_batch_jobs_to_flush=set())
    tiers._OffloadingConnector__disks = [tier]
    return tiers, tier


async def test_a_reset_succeeds_only_once_a_rank_on_another_host_has_emptied_its_folder(folder, tmp_path):
    tiers, tier = rank_with_folder(remote := tmp_path / "remote")
    tier.folder.write(b"key", b"data")
    core, media = MagicMock(scheduler=MagicMock(connector=tiers)), stored.Stored(folder)

    def on_ranks():
        return asyncio.wrap_future(calls._empty_folder(core))

    with locked(remote):
        reset = asyncio.create_task(media.clear(on_ranks))
        assert not (await asyncio.wait([reset], timeout=0.2))[0]
    assert await reset and not tier.folder.has(b"key")
    shutil.rmtree(remote)
    remote.write_text("no folder")
    assert not await media.clear(on_ranks)


def test_the_tiers_are_not_reset_while_a_write_to_disk_hangs(tmp_path, monkeypatch):
    """vLLM's reset would wait for that write on the scheduler's thread."""
    monkeypatch.setattr(connector, "_SETTLE_SECONDS", 0.05)
    tiers, tier = rank_with_folder(tmp_path)
    request = MagicMock(kv_transfer_params=None, get_offload_key_position=lambda key: 0)
    with locked(tmp_path):
        tier.submit_store(TransferJob(0, [b"chunk"], np.array([0]), False, request))
        assert not tiers.reset_cache() and not tiers.connector_scheduler.reset_cache.called
    tier.drain_jobs()
    assert tiers.reset_cache() and tiers.connector_scheduler.reset_cache.called


@pytest.fixture
def region(caplog):
    """The RAM tier's shared memory. What vLLM logs of it goes to `caplog`."""
    engine_id = regions.new_engine_id()
    made = shared_offload_region.SharedOffloadRegion(engine_id, 1, None, mmap.PAGESIZE, mmap.PAGESIZE)
    logger = logging.getLogger(shared_offload_region.__name__)
    logger.addHandler(caplog.handler)
    yield made, engine_id
    logger.removeHandler(caplog.handler)
    regions.unlink(engine_id)


def test_a_shutdown_does_not_warn_of_the_file_that_the_start_has_removed(region, caplog):
    memory, engine_id = region
    regions.unlink(engine_id)
    assert not os.path.exists(memory.mmap_path)
    memory.cleanup()
    assert "Failed to unlink" not in caplog.text


def test_a_shutdown_still_warns_of_a_file_that_cannot_be_removed(region, caplog, tmp_path):
    memory, _ = region
    memory.mmap_path = str(tmp_path)
    memory.cleanup()
    assert "Failed to unlink" in caplog.text
