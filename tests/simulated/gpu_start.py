"""What a worker's flags and environment resolve to on a GPU host with no toolkit. Each answer is vLLM's own."""

import json
import os
import shutil
import sysconfig

import pytest
import torch
import vllm
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from pdserve_engine.config import Hosts
from pdserve_engine.errors import SetupError
from pdserve_engine.vllm.compat import releases
from pdserve_engine.vllm.compat.core import connector, guard
from tests.simulated.engine import resolve


@pytest.fixture(scope="module")
def decode():
    return resolve("decode")


def test_it_is_the_official_release_with_its_production_defaults(decode):
    config = decode.resolved
    assert vllm.__version__ == f"{os.environ['EXPECTED_RELEASE']}.0" == f"{releases.installed()}.0"
    assert (decode.on, config.device_config.device_type) == ("cuda", "cuda")
    assert config.scheduler_config.enable_chunked_prefill and config.compilation_config.cudagraph_mode
    assert config.scheduler_config.get_scheduler_cls() is guard.GuardedAsyncScheduler
    assert KVConnectorFactory.get_connector_class(config.kv_transfer_config) is connector.NixlConnector
    assert not config.scheduler_config.disable_hybrid_kv_cache_manager


def test_the_sampler_needs_no_nvcc(decode):
    from vllm.v1.sample.ops.topk_topp_sampler import flashinfer_sampler_supported

    assert not flashinfer_sampler_supported()


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_attention_needs_no_nvcc(decode, kv_cache_dtype):
    from vllm.v1.attention.selector import get_attn_backend

    with set_current_vllm_config(decode.resolved):
        assert get_attn_backend(128, torch.bfloat16, kv_cache_dtype).get_name() in ("FLASH_ATTN", "TRITON_ATTN")


@pytest.mark.parametrize("variable", ["VLLM_USE_DEEP_GEMM", "VLLM_ALLREDUCE_USE_FLASHINFER"])
def test_other_kernels_that_need_nvcc_are_off(decode, variable):
    assert not getattr(vllm.envs, variable)


def test_ninja_is_on_the_path(decode):
    assert sysconfig.get_path("scripts") in os.get_exec_path() and shutil.which("ninja")


def test_gpus_with_no_nvlink_read_each_other(decode):
    assert os.environ["UCX_CUDA_IPC_ENABLE_GET_ZCOPY"] == "on"


def test_a_host_with_no_c_compiler_is_told_so(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(SetupError, match="install gcc"):
        resolve("decode")


def test_a_hybrid_gets_the_state_layout_that_nixl_needs_and_keeps_its_prefix_cache(monkeypatch):
    config = resolve("prefill", model="qwen3_5").resolved
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import _resolve_gdn_prefill_backend
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    assert is_conv_state_dim_first() and config.cache_config.enable_prefix_caching
    assert _resolve_gdn_prefill_backend(config)[1] == "triton"
    with pytest.raises(SetupError, match="--pipeline-parallel-size"):
        resolve("prefill", "-pp=2", model="qwen3_5")
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", "SD")
    with pytest.raises(SetupError, match="unset VLLM_SSM_CONV_STATE_LAYOUT"):
        resolve("prefill", model="qwen3_5")


def test_pipeline_parallel_prefill_is_allowed_from_0_35():
    if vllm.__version__ >= "0.35":
        assert resolve("prefill", "-pp=2").resolved.parallel_config.pipeline_parallel_size == 2
    else:
        with pytest.raises(SetupError, match="--pipeline-parallel-size"):
            resolve("prefill", "-pp=2")


def test_nixls_own_options_reach_the_connector():
    given = {"kv_buffer_device": "cpu", "kv_connector_extra_config": {"backends": ["LIBFABRIC"]}}
    found = resolve("decode", f"--kv-transfer-config={json.dumps(given)}").resolved.kv_transfer_config
    assert (found.kv_buffer_device, found.get_from_extra_config("backends", None)) == ("cpu", ["LIBFABRIC"])


LEADER = "127.0.0.9"
NODES = f"--nnodes=2 --master-addr={LEADER}"
RANKS = f"-dp=4 --data-parallel-size-local=2 --data-parallel-address={LEADER}"


@pytest.mark.parametrize(
    ("flags", "hosts"),
    [
        ("-dp=2", Hosts(range(2))),
        (f"-tp=2 {NODES}", Hosts(range(1), LEADER)),
        (f"-tp=2 {NODES} --node-rank=1 --headless", Hosts(range(0), LEADER, follows=True)),
        (f"-dp=4 {NODES}", Hosts(range(2), LEADER)),
        (f"-dp=4 {NODES} --node-rank=1 --headless", Hosts(range(2, 4), LEADER, follows=True)),
        (RANKS, Hosts(range(2), LEADER)),
        (f"{RANKS} --data-parallel-start-rank=2 --headless", Hosts(range(2, 4), LEADER, follows=True)),
        (f"{RANKS} --data-parallel-start-rank=2 --data-parallel-hybrid-lb", Hosts(range(2, 4))),
        (f"{RANKS} --data-parallel-start-rank=2 --data-parallel-multi-port-external-lb", Hosts(range(2, 4))),
        (f"-dp=4 -dpl=2 {NODES} --node-rank=1 --data-parallel-multi-port-external-lb", Hosts(range(2, 4))),
        ("-dp=4 --data-parallel-rank=3", Hosts(range(3, 4))),
    ],
)
def test_each_host_knows_its_place_and_its_kv_ports(flags, hosts):
    assert resolve("decode", *flags.split(), model="deepseek_v3").hosts == hosts


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--headless", "needs a worker that spans hosts"),
        (f"-tp=2 {NODES} --node-rank=1", "add --headless"),
        (f"-dp=2 {NODES} --node-rank=1", "add --headless"),
        (f"-tp=2 {NODES} --headless", "drop --headless"),
        ("-tp=2 --nnodes=2 --master-addr=leader.invalid", "give --host or --kv-host"),
        ("-dp=2 --data-parallel-rank=1 --data-parallel-address=leader.invalid", "give --host or --kv-host"),
    ],
)
def test_a_host_that_cannot_take_its_place_is_told_why(flags, advice):
    with pytest.raises(SetupError, match=advice):
        resolve("decode", *flags.split(), model="deepseek_v3")
