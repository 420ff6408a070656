"""Data-parallel ranks that share their experts, split over decode workers between which routers balance."""

import pytest

from pdserve.transport import net
from scripts import models
from scripts.processes import Fleet
from tests.support.engines import families
from tests.support.engines.families import LATENT, ON_CPU
from tests.support.engines.real import Stack

# One group of four ranks has both modes: two workers of one rank each, and one of two ranks.
WORKERS = (
    "--data-parallel-rank=0",
    "--data-parallel-rank=1",
    "--data-parallel-start-rank=2 --data-parallel-size-local=2 --data-parallel-multi-port-external-lb",
)
# The CPU's kernels cannot give each rank whole experts, so here each has a slice of all of them.
GROUP = (
    "-dp=4",
    "--distributed-executor-backend=uni",
    "--worker-extension-cls=tests.support.engines.gloo_experts.Extension",
)


@pytest.mark.skipif(not ON_CPU, reason="on GPUs, each worker would need devices of its own")
def test_each_worker_answers_as_one_engine_does(tmp_path):
    (model,) = models.built(LATENT.model)
    group = [*LATENT.base, *GROUP, f"--data-parallel-rpc-port={net.free_port()}", f"--kv-port={net.free_kv_port()}"]
    with Fleet(tmp_path) as fleet:
        single = fleet.single_server(model, *LATENT.base, *LATENT.cpu_needs)
        prefill = fleet.worker("prefill", model, *LATENT.base)
        decodes = [fleet.worker("decode", model, *group, *own.split()) for own in WORKERS]
        for process in (single, prefill, *decodes):
            process.wait_ready()
        for decode in decodes:
            router = fleet.router([prefill], [decode]).wait_ready()
            stack = Stack(fleet, single, prefill, decode, router)
            for length in (2, 127, 128, 300):
                families.same_answer(stack, {"prompt": families.random_ids(length)})
            assert decode.metric("vllm:nixl_bytes_transferred_sum") > 0
            assert not router.metric("pdserve_resumes_total")
            stack.wait_until_idle()
