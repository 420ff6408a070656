"""One stack of real engines on the random Qwen3-VL, shared by the tests: each start takes half a minute."""

import sys

import pytest

from scripts import models
from scripts.processes import SMALL_ENGINE, Fleet
from tests.support import otlp
from tests.support.engines import faulty_worker
from tests.support.engines.real import LEASE_SECONDS, MEMORY_BYTES, Direct, Stack

ENGINE = (
    *SMALL_ENGINE,
    "--enable-auto-tool-choice",
    "--tool-call-parser=hermes",
    "--reasoning-parser=qwen3",
    "--trust-request-chat-template",
    "--trust-request-mm-kwargs",
    f"--mm-processor-cache-gb={MEMORY_BYTES / 2**30}",
    '--default-chat-template-kwargs={"enable_thinking": false}',
    # Lets a constraint force the reasoning that a random model would never write.
    '--structured-outputs-config={"enable_in_reasoning": true}',
)
WORKER = (*ENGINE, f"--kv-lease={LEASE_SECONDS}", "--allow-media-host=127.0.0.1", "--log-format=json")
# Tests with engines of their own run before the shared ones take up memory, and those that kill engines run last.
FOLDERS = ("own_engines", "shared_stack", "destructive")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: FOLDERS.index(folder) if (folder := item.path.parent.name) in FOLDERS else -1)


@pytest.fixture(scope="session")
def traces():
    with otlp.receiver() as receiver:
        yield receiver


@pytest.fixture(scope="session")
def engines(tmp_path_factory, traces):
    model = models.qwen3_vl()
    with Fleet(tmp_path_factory.mktemp("logs"), traces.env) as fleet:
        single = fleet.single_server(model, *ENGINE)
        faulty = (sys.executable, "-P", faulty_worker.__file__)
        prefill = fleet.worker("prefill", model, *WORKER, "--num-gpu-blocks-override=128", program=faulty, skew=0)
        # No test may depend on clocks that agree: one decode worker is a lease behind, and the other is further ahead.
        decode = fleet.worker("decode", model, *WORKER, program=faulty, skew=-LEASE_SECONDS)
        small = fleet.worker("decode", model, *WORKER, "--num-gpu-blocks-override=34", skew=25)
        router = fleet.router([prefill], [decode], "--worker-wait=300")
        for process in (single, prefill, decode, small, router):
            process.wait_ready()
        yield Stack(fleet, single, prefill, decode, router), small


@pytest.fixture
def stack_to_stop(engines):
    """For a test that leaves a worker stopped. The next test starts it again."""
    _revive(engines[0].prefill, engines[0].decode)
    return engines[0]


@pytest.fixture
def stack(stack_to_stop):
    """After every test, both engines must be alive and hold no KV."""
    yield stack_to_stop
    stack_to_stop.wait_until_idle()


@pytest.fixture
def small_decode(engines):
    """A second decode worker, with 34 blocks."""
    _revive(engines[1])
    return engines[1]


def _revive(*workers):
    for worker in workers:
        if not worker.child.alive:
            worker.restart()
        worker.wait_ready()


@pytest.fixture
def direct(stack):
    return Direct(stack.prefill, stack.decode)
