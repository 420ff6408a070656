"""Each flag of this release is used, refused or named as replaced, and none of ours costs a start or KV in silence."""

import os
import re
from pathlib import Path
from unittest import mock

import pytest
import vllm
from vllm.engine.arg_utils import AsyncEngineArgs

from pdserve_engine.config import EngineConfig
from pdserve_engine.errors import SetupError
from pdserve_engine.vllm import launch
from pdserve_engine.vllm.compat import releases
from pdserve_engine.vllm.startup import flags, refused
from scripts import models
from tests.simulated.engine import Engine, resolve

SERIES = releases.installed().series
ENGINE_FLAGS = AsyncEngineArgs.__dataclass_fields__.keys()
SORTED = {*flags.HONOURED, *refused.ALWAYS_SO, *refused.TAKEN_EARLIER, *refused.REASONS, *refused.REPLACED}


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


def test_every_flag_of_the_front_end_is_accounted_for():
    assert vars(flags.read([]).args).keys() - ENGINE_FLAGS - SORTED == {"model_tag"}


def test_every_engine_flag_that_only_the_front_end_reads_is_accounted_for():
    root, names = Path(vllm.__file__).parent, set(vars(flags.read([]).args)) & ENGINE_FLAGS
    front, rest = set(), set()
    for file in root.rglob("*.py"):
        place = file.relative_to(root).as_posix()
        # These two define the flags, and the benchmarks only pass them on.
        if not place.startswith(("config/", "engine/arg_utils.py", "benchmarks/", "third_party/")):
            words = names.intersection(re.findall(r"\w+", file.read_text()))
            (front if place.startswith(("entrypoints/", "plugins/io_processors/")) else rest).update(words)
    # vLLM turns these into other settings of the engine.
    converted = {"data_parallel_start_rank", "spec_method", "spec_model"}
    assert front - rest - SORTED - refused.PARTLY.keys() - converted == set()


def test_a_replaced_flag_does_not_reach_the_engine():
    settings = resolve("prefill", "--mm-processor-cache-type=shm", "--mm-shm-cache-max-object-size-mb=9")
    assert settings.resolved.model_config.multimodal_config.mm_processor_cache_type == "lru"
    assert sum("memory of media" in note for note in settings.notes) == 2


def test_cache_aware_admission_works_on_prefill_and_is_named_on_decode():
    window = "--cache-aware-admission-window=8"
    if SERIES < (0, 34):
        with pytest.raises(SetupError, match="is not a flag"):
            resolve("prefill", window)
        return
    assert Engine(resolve("prefill", window)).scheduler.cache_aware_window == 8
    decode = resolve("decode", window)
    assert decode.resolved.scheduler_config.policy == "priority"
    assert decode.notes[0].startswith("--cache-aware-admission-window has no effect")
    for other in ("--scheduling-policy=priority", "--no-enable-prefix-caching"):
        with pytest.raises(SetupError, match="--cache-aware-admission-window is not supported"):
            resolve("prefill", window, other)


def test_a_cohere_format_that_no_renderer_would_get_is_refused():
    if SERIES < (0, 35):  # These releases give it to any template.
        assert resolve("prefill", "--cohere-format=cmd3").args.cohere_format == "cmd3"
        return
    with pytest.raises(SetupError, match="only --tokenizer-mode cohere"):
        resolve("prefill", "--cohere-format=cmd3")


def compile_key(**own):
    from vllm.compilation import caching

    config = launch.resolve(EngineConfig(model=str(models.qwen3_vl()), flags=["--dtype=bfloat16"], **own)).resolved
    if hasattr(caching, "compute_env_and_config_hashes"):
        return caching.compute_env_and_config_hashes(config)[:2]
    return caching.aot_compile_hash_factors(config)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_the_key_of_torch_compiles_cache_is_the_same_for_every_start(role):
    first = compile_key(role=role, kv_port=5600)
    os.environ["VLLM_NIXL_SIDE_CHANNEL_PORT"] = "5557"
    own = {"kv_host": "127.0.0.8", "lease_seconds": 60, "json_logs": True}
    assert compile_key(role=role, kv_port=23456, **own) == first


def test_a_rank_listens_on_the_kv_port_plus_its_number():
    settings = resolve("prefill")
    settings.resolved.kv_transfer_config.kv_port, settings.resolved.parallel_config.data_parallel_index = 7000, 3
    assert Engine(settings).scheduler.connector.connector_scheduler.side_channel_port == 7003


def costs(*given):
    return [note for note in resolve("decode", *given).notes if "connector costs" in note]


def test_a_worker_says_how_much_kv_the_connector_costs_and_the_advice_wins_it_back():
    if SERIES < (0, 34):  # These releases use the same share with and without a connector.
        assert not costs()
        return
    (note,) = costs()
    assert "up to 14.4 GiB" in note and "--enable-extensible-kv-cache" in note
    assert resolve("decode", "--enable-extensible-kv-cache").resolved.cache_config.resolved_gpu_memory_utilization == 1
    for own_choice in ("--enable-extensible-kv-cache", "--gpu-memory-utilization=0.5", "--kv-cache-memory-bytes=1G"):
        assert not costs(own_choice)
    with mock.patch("vllm.utils.vmm_driver.imex_channel_available", return_value=True):
        assert not costs()
