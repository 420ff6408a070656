"""What `pdserve up` says of a child that has died."""

import json
from types import SimpleNamespace

import pytest

from pdserve.cli.up import last_words

CUDA = "torch.OutOfMemoryError: CUDA out of memory."


@pytest.mark.parametrize(
    ("status", "lines", "kills", "cause"),
    [
        (-9, [], 1, "the kernel killed it for lack of memory"),
        (-9, [], 0, "another process sent it SIGKILL"),
        (-9, [], None, "often means a lack of memory"),
        (1, ["RuntimeError: the engine died"], 1, "for lack of memory, probably its engine"),
        (1, ["ImportError: optional", CUDA], 0, "CUDA out of memory"),
        (-11, [], 0, "Segmentation fault"),
        (2, [json.dumps({"message": "cannot start", "cause": "no such model"})], 0, "no such model"),
        (1, ['2030-01-01 INFO request model="ValueError: forged"'], 0, "status 1 (log"),
    ],
)
def test_the_cause_is_named(tmp_path, monkeypatch, status, lines, kills, cause):
    monkeypatch.setattr(last_words, "_KERNEL_COUNTS", counts := tmp_path / "vmstat")
    counts.write_text("pgfault 3\noom_kill 7\n")
    watch = last_words.MemoryKills()
    counts.write_text("" if kills is None else f"pgfault 9\noom_kill {7 + kills}\n")
    child = SimpleNamespace(name="decode", log="log", tail=lambda: lines, process=SimpleNamespace(returncode=status))
    assert cause in last_words.why_dead(child, watch.lately())
