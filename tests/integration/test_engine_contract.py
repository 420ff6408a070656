import pytest

from scripts.processes import Fleet
from tests.support.engine_contract import EngineContract


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("logs")) as fleet:
        yield [fleet.worker(role, "m", "--engine=scripted").wait_ready() for role in ("prefill", "decode")]


class TestScripted(EngineContract):
    pass
