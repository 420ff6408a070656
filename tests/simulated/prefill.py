"""A made-up prefill engine's hand-offs, and its clock, which is far from decode's."""

import time
from unittest.mock import MagicMock

import pytest

from pdserve_engine.vllm.compat.core import clocks, guard

BLOCK = 16
AHEAD = 5000


@pytest.fixture(autouse=True)
def holders_clock(monkeypatch):
    monkeypatch.setattr(clocks, "read", lambda *_: clocks.ClockReading(now := time.perf_counter(), now + AHEAD))
    # It answers before the next step, so that requests start in their order.
    monkeypatch.setattr(clocks, "threading", MagicMock(Thread=lambda target, **_: MagicMock(start=target)))


def handoff(tokens, age=0, **changes):
    place = {"remote_engine_id": "p", "remote_request_id": "r", "remote_host": "127.0.0.1", "remote_port": 1}
    blocks = {"remote_num_tokens": tokens, "remote_block_ids": [list(range(1, 1 + -(-tokens // BLOCK)))], "tp_size": 1}
    life = {guard.HELD_SINCE: time.perf_counter() + AHEAD - age, guard.GOOD_FOR: 60}
    return {"do_remote_prefill": True, **place, **blocks, **life, **changes}
