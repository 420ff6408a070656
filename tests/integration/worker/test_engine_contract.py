import pytest

from scripts.processes import Fleet
from tests.support.cluster import text
from tests.support.engine_contract import EngineContract


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("logs")) as fleet:
        yield [fleet.worker(role, "m", "--engine=scripted").wait_ready() for role in ("prefill", "decode")]


class TestScripted(EngineContract):
    pass


@pytest.mark.parametrize(("blocks", "kept"), [(20, 0), (1000, 192)])
async def test_a_scripted_cache_keeps_no_more_than_its_blocks_allow(cluster, blocks, kept):
    await cluster.start(engine=[f"--num-gpu-blocks-override={blocks}"])
    for letter in "abcda":
        answer = await cluster.client.complete(text(letter * 200, max_tokens=2))
    assert answer.summary.usage.cached_tokens == kept
