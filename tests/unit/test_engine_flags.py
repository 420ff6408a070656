"""vLLM's flags, and the checks at start."""

import pytest

from pdserve_engine import device
from pdserve_engine.config import EngineConfig
from pdserve_engine.errors import SetupError
from pdserve_engine.vllm import flags, launch, private


def config(role, *given):
    return EngineConfig(role=role, model="m", kv_port=1, flags=given)


@pytest.mark.parametrize(
    ("role", "flag"),
    [
        ("prefill", "--enable-lora"),
        ("prefill", "--video-pruning-rate=0.5"),
        ("prefill", '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_both"}'),
        ("prefill", "--allowed-local-media-path=/tmp"),
        ("prefill", "--api-key=x"),
        ("prefill", "--max-modle-len=1"),
        ("prefill", "--dtype=float7"),
        ("decode", "--pipeline-parallel-size=2"),
        ("decode", "--mm-processor-cache-gb=1"),
        ("decode", "--scheduling-policy=fcfs"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_by_name_in_one_line(role, flag):
    with pytest.raises(SetupError, match=flag.partition("=")[0]) as caught:
        flags.parse(config(role, flag), "cuda")
    assert "\n" not in str(caught.value)


def test_an_unknown_parser_is_refused():
    with pytest.raises(SetupError, match="nope"):
        flags.parse(config("prefill", "--tool-call-parser=nope"), "cpu")


def test_cpu_defaults_apply_only_on_a_cpu_and_yield_to_the_user():
    on_cpu, on_gpu = (
        flags.parse(config("decode", "--kv-cache-memory-bytes=5", "-tp", "2"), on) for on in ("cpu", "cuda")
    )
    assert (on_cpu.dtype, on_cpu.kv_cache_memory_bytes, on_cpu.enforce_eager) == ("float32", 5, True)
    assert (on_gpu.dtype, on_gpu.worker_cls, on_gpu.enforce_eager, on_gpu.tensor_parallel_size) == (
        "auto",
        "auto",
        False,
        2,
    )
    assert (on_gpu.mm_processor_cache_gb, on_gpu.scheduling_policy) == (0, "priority")


def test_workers_draw_different_random_numbers_unless_seeded():
    assert len({flags.parse(config(role), "cpu").seed for role in ("prefill", "decode")}) == 2
    assert flags.parse(config("decode", "--seed=0"), "cpu").seed == 0


async def test_another_vllm_release_is_refused(monkeypatch):
    monkeypatch.setattr(device, "vllm_version", lambda: "0.35.0")
    with pytest.raises(SetupError, match="--any-vllm-version"):
        await launch.start(config("decode"))


def test_a_missing_private_part_is_found_at_start(monkeypatch):
    private.check()
    monkeypatch.setattr(private, "PRIVATE_PARTS", [(private.PRIVATE_PARTS[0][0], "_gone_for_good", "to test")])
    with pytest.raises(SetupError, match="_gone_for_good"):
        private.check()
