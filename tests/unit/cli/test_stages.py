"""The progress lines of `pdserve up`."""

from pdserve.cli.up import stages

LOG = {
    "WARNING Triton is installed, but doesn't include CPU backend.": "starting",
    "(EngineCore pid=3) INFO [cpu_model_runner.py:68] Starting to load model m...": "fetching and loading the weights",
    '  wrapper = lookup(vars(value).get("kernel"))': "fetching and loading the weights",
    "(EngineCore pid=3) INFO [kv_cache_utils.py:2327] CPU KV cache size: 360,000 tokens": "setting up the KV cache",
    '{"level": "INFO", "message": "Warming up model for the compilation..."}': "compiling the model",
}


def test_the_stage_is_named_whatever_the_last_line_says():
    lines = list(LOG)
    assert [stages.latest(lines[: end + 1], stages.FIRST) for end in range(len(lines))] == list(LOG.values())
    assert stages.latest(lines[:1], "compiling the model") == "compiling the model"
