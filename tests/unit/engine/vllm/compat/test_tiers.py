"""The tiers' resets on a disk that hangs, and their shared memory at shutdown."""

import asyncio
import logging
import mmap
import os
from unittest.mock import MagicMock

import numpy as np
import pytest
from vllm.v1.kv_offload.cpu import shared_offload_region
from vllm.v1.kv_offload.tiering.base import TransferJob

from pdserve_engine.folder import Folder
from pdserve_engine.process import threads
from pdserve_engine.vllm.compat.tiers import connector, disk, regions
from pdserve_engine.vllm.media import stored
from tests.support.engines.tiers import locked

SIZE = 1 << 20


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
        assert not await asyncio.wait_for(media.clear(), 10)
    assert await media.clear() and not folder.has(b"key")


async def test_a_reset_does_not_queue_behind_a_write_that_is_stuck(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "_STUCK_SECONDS", -1)
    media = stored.Stored(folder)
    with locked(tmp_path):
        media.keep_embeddings({"picture": bytearray(8)})
        assert not await asyncio.wait_for(media.clear(), stored._CLEAR_SECONDS / 2)


def test_the_tiers_are_not_reset_while_a_write_to_disk_hangs(tmp_path, monkeypatch):
    """vLLM's reset would wait for that write on the scheduler's thread."""
    monkeypatch.setattr(connector, "_SETTLE_SECONDS", 0.05)
    ram, spec = memoryview(np.zeros((2, mmap.PAGESIZE), np.uint8)), MagicMock()
    tier = disk.DiskTier(folder=(tmp_path, SIZE, "model"), offloading_spec=spec, primary_kv_view=ram, tier_type="disk")
    tiers = object.__new__(connector.OffloadingConnector)
    tiers.connector_scheduler = MagicMock(_req_status={}, _current_batch_jobs_to_flush=set())
    tiers._OffloadingConnector__disks = [tier]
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
