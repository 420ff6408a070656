"""How `pdserve up` shares a machine."""

import pytest

from pdserve.cli import layout
from pdserve_engine.errors import SetupError


def gpus_of(plan):
    return [env["CUDA_VISIBLE_DEVICES"] for env in plan.environments.values()]


def test_each_worker_gets_its_own_gpus_where_there_are_enough():
    assert gpus_of(layout.plan("m", [], "cuda", ["2", "5", "7"])) == ["2", "5"]
    plan = layout.plan("m", ["-tp", "2"], "cuda", list("0123"))
    assert (gpus_of(plan), plan.in_turn, plan.flags) == (["0,1", "2,3"], False, ["-tp", "2"])


def test_one_gpu_is_split_and_the_workers_start_in_turn():
    plan = layout.plan("", ["--max-model-len=99"], "cuda", ["0"])
    assert (plan.model, gpus_of(plan), plan.in_turn) == (layout.GPU_MODEL, ["0", "0"], True)
    assert plan.flags == ["--gpu-memory-utilization", "0.45", "--max-model-len", "16384", "--max-model-len=99"]


def test_too_few_gpus_are_refused():
    with pytest.raises(SetupError, match="needs 4 GPUs and 2 are visible"):
        layout.plan("m", ["--tensor-parallel-size=4"], "cuda", ["0", "1"])
