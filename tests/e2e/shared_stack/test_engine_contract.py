import pytest

from tests.support.engine_contract import EngineContract


@pytest.fixture
def workers(stack):
    return [stack.prefill, stack.decode]


class TestVllm(EngineContract):
    pass
