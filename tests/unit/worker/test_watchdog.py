"""What counts as a call's progress."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pdserve.worker.watchdog import Watchdog
from pdserve_engine import progress
from pdserve_engine.errors import Kind, ServeError

SECONDS = 1


@pytest.fixture
async def on_one_thread():
    """Runs work as a call that is watched."""
    watchdog = Watchdog(SECONDS)
    running = asyncio.create_task(watchdog.run())

    async def call(work):
        async with watchdog.watching():
            await progress.run_on(executor, work)

    with ThreadPoolExecutor(1) as executor:
        yield call
    running.cancel()


def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


async def test_a_long_computation_and_the_wait_behind_it_are_progress(on_one_thread):
    calls = [on_one_thread(lambda: compute(2.5 * SECONDS)), on_one_thread(lambda: None)]
    assert await asyncio.gather(*calls, return_exceptions=True) == [None, None]


async def test_a_blocked_thread_stalls_its_call_and_those_behind_it(on_one_thread):
    release = threading.Event()
    errors = await asyncio.gather(on_one_thread(release.wait), on_one_thread(lambda: None), return_exceptions=True)
    release.set()
    assert [error.kind for error in errors] == [Kind.STALLED] * 2


async def test_an_endless_loop_stalls_once_it_has_had_its_share(on_one_thread, monkeypatch):
    monkeypatch.setattr(progress, "_MOST_CPU_SECONDS", 0.1)
    stop = threading.Event()

    def spin():
        while not stop.is_set():
            pass

    with pytest.raises(ServeError, match=r"no progress on the request for 1 s \(--progress-timeout\)"):
        await on_one_thread(spin)
    stop.set()
