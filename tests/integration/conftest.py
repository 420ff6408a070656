import pytest

from tests.support.cluster import Cluster


@pytest.fixture
async def cluster():
    """With nothing started yet."""
    async with Cluster() as empty:
        yield empty


@pytest.fixture
async def pair(cluster):
    """A router, one prefill worker and one decode worker. Afterwards, nothing may be left held."""
    yield await cluster.start()
    await cluster.settled()
