"""vLLM's flags, and the checks at start."""

import json
from dataclasses import replace

import pytest

from pdserve.cli import main
from pdserve_engine.config import EngineConfig
from pdserve_engine.errors import SetupError
from pdserve_engine.process import device
from pdserve_engine.vllm import launch
from pdserve_engine.vllm.compat import releases
from pdserve_engine.vllm.startup import connector_flags, flags


def config(role, *given):
    return EngineConfig(role=role, model="m", kv_port=1, flags=given)


@pytest.mark.parametrize(
    ("role", "flag"),
    [
        ("prefill", '--default-mm-loras={"image":"a"}'),
        ("prefill", "--video-pruning-rate=0.5"),
        ("prefill", "--kv-transfer-config={"),
        ("prefill", "--kv-transfer-config=[1]"),
        ("prefill", "--enable-return-routed-experts"),
        ("prefill", "--enable-elastic-ep"),
        ("prefill", "--mm-encoder-only"),
        ("prefill", "--api-key=x"),
        ("prefill", "--allowed-media-do=x"),
        ("prefill", "--node-rank=1"),
        ("prefill", "--max-modle-len=1"),
        ("prefill", "--dtype=float7"),
        ("decode", "--pipeline-parallel-size=2"),
        ("decode", "--prefill-context-parallel-size=2"),
        ("decode", "--mm-processor-cache-gb=-1"),
        ("prefill", "--api-server-count=0"),
        ("decode", "--scheduling-policy=fcfs"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_by_name_in_one_line(role, flag):
    with pytest.raises(SetupError, match=flag.partition("=")[0]) as caught:
        flags.parse(config(role, flag), "cuda")
    assert "\n" not in str(caught.value)


def test_all_refusals_come_at_once():
    with pytest.raises(SetupError) as caught:
        flags.parse(
            config("decode", "--root-path=/a", "--nope=SECRET", "--api-key=SECRET", "--scheduling-policy=fcfs"), "cuda"
        )
    assert [problem.split()[0] for problem in caught.value.args] == [
        "--nope",
        "--api-key",
        "--root-path",
        "--scheduling-policy",
    ]
    assert "pdserve router" in caught.value.args[1] and "SECRET" not in str(caught.value)


@pytest.mark.parametrize(
    "flag",
    ["--mm-processor-cache-type=shm", "--api-server-count=4", "--allowed-local-media-path=/", "--enable-sleep-mode"],
)
def test_a_flag_for_something_that_we_replace_gets_one_line(flag):
    (note,) = flags.notes(flags.parse(config("decode", flag, "--max-model-len=9"), "cuda"), "decode")
    assert note.startswith(flag.partition("=")[0]) and "\n" not in note


def test_what_vllm_serve_takes_is_taken():
    args = parsed("decode", "--tensor-parallel=2", "--no-disable-log-stats", "--no-headless", "--api-server-count=1")
    assert (args.tensor_parallel_size, args.disable_log_stats, args.headless) == (2, False, False)


def test_a_log_level_may_be_written_as_vllm_writes_it():
    assert main.parse(["decode", "m", "--log-level=WARNING"]).log_level == "warning"


def test_an_unknown_parser_is_refused():
    with pytest.raises(SetupError, match="nope"):
        flags.parse(config("prefill", "--tool-call-parser=nope"), "cpu")


def parsed(role, *given, on="cuda"):
    return flags.parse(config(role, *given), on).args


def test_cpu_defaults_apply_only_on_a_cpu_and_yield_to_the_user():
    on_cpu, on_gpu = (parsed("decode", "--kv-cache-memory-bytes=5", "-tp", "2", on=on) for on in ("cpu", "cuda"))
    assert (on_cpu.dtype, on_cpu.kv_cache_memory_bytes, on_cpu.enforce_eager) == ("float32", 5, True)
    assert (on_gpu.dtype, on_gpu.enforce_eager, on_gpu.tensor_parallel_size) == ("auto", False, 2)
    assert on_gpu.scheduling_policy == "priority"
    assert parsed("decode", "--dtype=auto", on="cpu").dtype == "auto"


def test_workers_draw_different_random_numbers_but_one_workers_hosts_the_same():
    assert len({parsed(role).seed for role in ("prefill", "decode")}) == 2
    assert parsed("decode", "--seed=0").seed == 0
    hosts = [parsed(role, "--nnodes=2", f"--node-rank={n}").seed for role in ("prefill", "decode") for n in (0, 1)]
    assert hosts[0] == hosts[1] != hosts[2] == hosts[3]


def test_a_config_file_counts_as_given_and_yields_to_flags(tmp_path):
    (file := tmp_path / "engine.yaml").write_text("dtype: bfloat16\nmax_model_len: 99\n")
    line = main.parse(["decode", "m", f"--config={file}", "--max-model-len=7"])
    found = flags.parse(config("decode", *line.engine_flags), "cpu")
    assert (found.args.dtype, found.args.max_model_len, found.given) == ("bfloat16", 7, {"dtype", "max_model_len"})


def connector(role, **given):
    return parsed(role, f"--kv-transfer-config={json.dumps(given)}").kv_transfer_config


def test_nixls_own_options_are_added_to_what_the_role_needs():
    extra = {"backends": ["LIBFABRIC"], "num_threads": 8}
    found = connector("decode", kv_connector_extra_config=extra, kv_buffer_device="cpu", enable_permute_local_kv=True)
    assert extra.items() < found.kv_connector_extra_config.items()
    assert found.kv_connector_extra_config["kv_lease_duration"] == 30
    assert (found.kv_role, found.kv_buffer_device, found.enable_permute_local_kv) == ("kv_consumer", "cpu", True)
    assert connector("prefill", kv_connector="NixlConnector", kv_role="kv_both").kv_role == "kv_producer"
    assert connector("prefill").kv_buffer_device == "cuda"
    dotted = parsed("prefill", "--kv-transfer-config.kv_connector_extra_config.num_threads=2").kv_transfer_config
    assert dotted.kv_connector_extra_config["num_threads"] == 2


@pytest.mark.parametrize("settings", [{}, {"kv_connector_extra_config": {"cpu_bytes_to_use": 1}}])
def test_an_offloading_connector_from_the_users_own_module_is_not_taken_for_the_tiers(settings):
    theirs = {"kv_connector": "OffloadingConnector", "kv_connector_module_path": "mine", **settings}
    given = {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": [theirs]}}
    assert connector_flags.offloading(connector("prefill", **given)) is None
    with_folder = replace(config("prefill", f"--kv-transfer-config={json.dumps(given)}"), kv_cache_dir="folder")
    tiers = connector_flags.offloading(flags.parse(with_folder, "cuda").args.kv_transfer_config)
    assert tiers["secondary_tiers"][0]["type"] == "DiskTier"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("kv_role", "kv_producer"),
        ("kv_connector", "NixlPushConnector"),
        ("kv_connector_module_path", "mine"),
        ("kv_load_failure_policy", "recompute"),
        ("engine_id", "fixed"),
        ("kv_port", 1234),
        ("kv_buffer_device", "xpu"),
        ("kv_rol", "kv_consumer"),
        ("bidirectional_kv_xfer", True),
        ("kv_buffer_device", "kv_both"),
        ("mamba_checkpoint_backoff", True),
        ("kv_lease_duration", 99),
        ("enforce_handshake_compat", False),
    ],
)
def test_a_connector_setting_that_contradicts_the_role_is_refused_by_name(name, value):
    extra = name in (
        "bidirectional_kv_xfer",
        "mamba_checkpoint_backoff",
        "kv_lease_duration",
        "enforce_handshake_compat",
    )
    with pytest.raises(SetupError, match=f"--kv-transfer-config.*{name}"):
        connector("decode", **({"kv_connector_extra_config": {name: value}} if extra else {name: value}))


@pytest.mark.parametrize("version", ["0.31.2", "0.37.0rc1", "1.32.0"])
def test_another_vllm_release_is_refused(monkeypatch, version):
    monkeypatch.setattr(device, "vllm_version", lambda: version)
    with pytest.raises(SetupError, match=r"install 0.32 to 0.36, or pass --any-vllm-version"):
        launch.resolve(config("decode"))


@pytest.mark.parametrize(("version", "taken"), [("0.31.0", "0.32"), ("0.33.1+cpu", "0.33"), ("0.40.0", "0.36")])
def test_a_release_is_treated_as_the_nearest_that_is_supported(monkeypatch, version, taken):
    monkeypatch.setattr(device, "vllm_version", lambda: version)
    assert str(releases.installed.__wrapped__()) == taken
