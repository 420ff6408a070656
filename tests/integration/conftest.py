import gc
import math

import pytest

from pdserve.router import lag
from tests.support.cluster import Cluster


@pytest.fixture
async def cluster(monkeypatch):
    """With nothing started yet."""
    # The router shares its event loop with the workers and the callers, so the loop's lag is not its own.
    monkeypatch.setattr(lag, "_BEHIND_SECONDS", math.inf)
    # As in a server. On a busy machine, a scan of the whole test run's objects takes long enough to miss heartbeats.
    gc.collect()
    gc.freeze()
    async with Cluster() as empty:
        yield empty


@pytest.fixture
async def pair(cluster):
    """A router, one prefill worker and one decode worker. Afterwards, nothing may be left held."""
    yield await cluster.start()
    await cluster.settled()
