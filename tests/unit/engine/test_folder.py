"""The folder of the disk tier: bounded, checked, and never a cause of failure."""

import os
import random
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from pdserve_engine import folder as module
from pdserve_engine.folder import Folder

SIZE, DATA = 1 << 20, random.Random(0).randbytes(60_000)


@pytest.fixture
def folder(tmp_path):
    (made := Folder(str(tmp_path), SIZE, "weights")).prepare()
    return made


def taken(path):
    return sum(each.stat().st_size for each in path.glob("*/??/*"))


def test_a_file_is_found_only_under_its_namespace_and_format(folder, tmp_path, monkeypatch):
    folder.write(b"key", DATA)
    same, other = (Folder(str(tmp_path), SIZE, name) for name in ("weights", "other weights"))
    monkeypatch.setattr(module, "FORMAT", module.FORMAT + 1)
    later = Folder(str(tmp_path), SIZE, "weights")
    assert [each.read(b"key") for each in (same, other, later)] == [DATA, None, None]
    assert folder.prepare() == same.prepare() and len({each.prepare() for each in (same, other, later)}) == 3


def test_a_file_of_format_1_opens(tmp_path):
    name = "c0/4ae99e6aace504494a0aaa7b5d7538ce3a1b5fea8ebffb638ede9e00be9648"
    (file := tmp_path / "pdserve-kv" / name).parent.mkdir(parents=True)
    file.write_bytes(b"data" + bytes.fromhex("19396fec"))
    assert Folder(str(tmp_path), SIZE, "weights").read(b"key") == b"data"


def test_any_change_of_a_file_is_a_miss(folder, tmp_path):
    rng = random.Random(1)
    for _ in range(100):
        folder.write(b"key", DATA)
        (file,) = tmp_path.glob("*/??/*")
        data, place = file.read_bytes(), rng.randrange(len(DATA) + 4)
        flipped = data[:place] + bytes([data[place] ^ 1 << rng.randrange(8)]) + data[place + 1 :]
        file.write_bytes(rng.choice([flipped, data[:place], data + b"\0", bytes(len(data)), b""]))
        assert folder.read(b"key") is None and not file.exists()


def test_the_least_recently_used_go_and_writers_side_by_side_keep_to_the_size(folder, tmp_path):
    def write(name):
        own = Folder(str(tmp_path), SIZE, name)
        for number in range(50):
            own.write(b"%d" % number, DATA)
            assert folder.read(b"in use") == DATA

    folder.write(b"in use", DATA), folder.write(b"old", DATA)
    with ThreadPoolExecutor() as threads:
        list(threads.map(write, "abcd"))
    assert SIZE * 0.8 < taken(tmp_path) <= folder.used() <= SIZE and not folder.has(b"old")
    Folder(str(tmp_path), SIZE // 4, "weights").prepare()
    assert taken(tmp_path) <= SIZE // 4 and not folder.write(b"too large", bytes(SIZE))


@pytest.mark.parametrize(("evict", "stays"), [(Folder.clear, False), (Folder.prepare, True)])
def test_an_eviction_does_not_overlook_a_write_that_ends_meanwhile(folder, tmp_path, monkeypatch, evict, stays):
    begun, listed, checksum, scandir = threading.Event(), threading.Event(), module._checksum, os.scandir

    def checksum_once_listed(*given):
        begun.set()
        listed.wait(10)
        return checksum(*given)

    def list_and_let_the_write_end(path):
        if len(os.path.basename(path)) != 2:
            return scandir(path)
        entries = list(scandir(path))
        listed.set()
        wait([writing], 0.2)
        return entries

    with ThreadPoolExecutor() as threads, monkeypatch.context() as patch:
        patch.setattr(module, "_checksum", checksum_once_listed)
        patch.setattr(os, "scandir", list_and_let_the_write_end)
        writing = threads.submit(folder.write, b"key", DATA)
        assert begun.wait(10)
        evict(folder)
        assert writing.result() == stays
    assert folder.has(b"key") == stays and taken(tmp_path) <= folder.used()


@pytest.mark.parametrize("count", [b"", b"\xff" * 8, b"abc"])
def test_a_damaged_count_is_taken_again(folder, tmp_path, count):
    for number in range(40):
        (tmp_path / "pdserve-kv/used").write_bytes(count)
        assert folder.write(b"%d" % number, DATA) and taken(tmp_path) <= SIZE


def test_a_full_disk_stores_nothing_and_leaves_nothing(folder, tmp_path):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(DATA) // 2, limits[1]))
    try:
        written = folder.write(b"key", DATA)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not (written or folder.has(b"key") or taken(tmp_path))
    assert folder.write(b"key", DATA) and folder.read(b"key") == DATA


def test_what_a_killed_writer_leaves_is_never_read_and_is_evicted(folder, tmp_path):
    killed = (
        "import os, pathlib, sys; from pdserve_engine.folder import Folder\n"
        "pathlib.Path.rename = lambda *_: os.kill(os.getpid(), 9)\n"
        f"Folder(sys.argv[1], {SIZE}, 'weights').write(b'key', bytes(500_000))"
    )
    assert subprocess.run([sys.executable, "-c", killed, tmp_path], check=False).returncode == -9
    (left,) = tmp_path.glob("*/??/*")
    assert folder.read(b"key") is None
    assert all(folder.write(b"%d" % n, DATA) and taken(tmp_path) <= SIZE for n in range(20)) and not left.exists()


def test_clearing_leaves_what_else_is_in_the_users_folder(folder, tmp_path):
    os.makedirs(tmp_path / "ab")
    (theirs := tmp_path / "ab/notes").write_text("mine")
    folder.write(b"key", DATA)
    os.makedirs(tmp_path / "pdserve-kv/00/stray")
    folder.clear()
    assert theirs.exists() and not (folder.has(b"key") or folder.used())
