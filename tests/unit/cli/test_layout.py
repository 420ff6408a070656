"""How `pdserve up` shares a machine."""

import pytest

from pdserve.cli import launch_line
from pdserve.cli.up import layout
from pdserve_engine.errors import SetupError
from pdserve_engine.vllm.startup import demand


def plan(gpus, *flags, model="m"):
    return layout.plan(model, demand.read(flags), "cuda", list(gpus))


def stored_in(file):
    return launch_line.read([f"--config={file}"])[1]


def gpus_of(found):
    return [env["CUDA_VISIBLE_DEVICES"] for env in found.environments.values()]


def test_each_worker_gets_its_own_gpus_where_there_are_enough():
    assert gpus_of(plan("257")) == ["2", "5"]
    found = plan("0123", "-tp", "2", "--gpu-memory-utilization=0.95")
    assert (gpus_of(found), found.in_turn, found.flags) == (["0,1", "2,3"], False, [])
    assert gpus_of(plan("01234567", "--tensor_parallel_size=2", "-dp=2")) == ["0,1,2,3", "4,5,6,7"]


def test_more_workers_fill_a_host_and_never_share_a_gpu():
    names, asked = layout.worker_names(3, 1), demand.read(["-tp=2"])
    found = layout.plan("m", asked, "cuda", list("01234567"), names)
    assert (list(found.environments), found.in_turn) == (["prefill", "prefill-2", "prefill-3", "decode"], False)
    assert gpus_of(found) == ["0,1", "2,3", "4,5", "6,7"]
    with pytest.raises(SetupError, match="4 workers need 8 GPUs and 7 are visible"):
        layout.plan("m", asked, "cuda", list("0123456"), names)


def test_one_gpu_is_split_and_the_workers_start_in_turn():
    found = plan("0", model="")
    assert (found.model, gpus_of(found), found.in_turn) == (layout.GPU_MODEL, ["0", "0"], True)
    assert found.flags == ["--max-model-len", "16384", "--gpu-memory-utilization", "0.45"]


@pytest.mark.parametrize(("gibibytes", "flags"), [(80, []), (45, []), (24, ["--max-model-len", "16384"])])
def test_on_gpus_of_their_own_the_default_model_keeps_a_context_that_fits(monkeypatch, tmp_path, gibibytes, flags):
    (driver := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho 81920\necho {gibibytes << 10}\n")
    driver.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert plan("01", model="").flags == flags


def test_workers_that_have_to_overlap_do_so_as_little_as_they_can():
    found = plan("012", "-tp=2")
    assert (gpus_of(found), found.flags) == (["0,1", "1,2"], ["--gpu-memory-utilization", "0.45"])


def test_a_config_file_counts_and_is_not_overridden(tmp_path):
    (file := tmp_path / "a.yaml").write_text(
        "tensor-parallel-size: 2\nmax-model-len: 99\ngpu-memory-utilization: 0.3\n"
    )
    found = plan("01", *stored_in(file), model="")
    assert (gpus_of(found), found.flags) == (["0,1", "0,1"], [])


@pytest.mark.parametrize("in_file", [False, True])
def test_two_workers_never_get_most_of_one_gpu_each(tmp_path, in_file):
    (file := tmp_path / "a.yaml").write_text("gpu_memory_utilization: 0.9\n")
    with pytest.raises(SetupError, match="GPU 0, so each cannot have 90% of it"):
        plan("0", *(stored_in(file) if in_file else ["--gpu-memory-utilization=0.9"]))


@pytest.mark.parametrize(
    ("flag", "reason"),
    [
        ("-tp=4", "needs 4 GPUs and 2 are visible"),
        ("--nnodes=2", "--nnodes"),
        ("-dp=2 --data-parallel-size-local=1", "--data-parallel-size-local"),
        ("--device-ids=1", "--device-ids"),
    ],
)
def test_what_one_machine_cannot_hold_is_refused(flag, reason):
    with pytest.raises(SetupError, match=reason):
        plan("01", *flag.split())
