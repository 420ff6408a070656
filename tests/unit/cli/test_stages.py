"""The progress lines of `pdserve up`."""

import asyncio
from types import SimpleNamespace

from pdserve.cli.up import command, stages
from pdserve.telemetry import probes
from pdserve.transport.net import free_port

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


async def test_a_router_that_is_not_ready_says_why(tmp_path, capsys):
    reasons, stack = iter(["no pair of workers can move KV", ""]), command._Stack(tmp_path)
    stack.children.append(SimpleNamespace(name="router", alive=True, tail=list))
    stack.probes["router"] = port = free_port()
    server = await probes.listen_alone([probes.probe("/ready", lambda: next(reasons))], "127.0.0.1", port)
    try:
        await asyncio.to_thread(stack.wait_for, "router")
    finally:
        await server.cleanup()
    assert "trying the workers (no pair of workers can move KV)\nrouter is ready" in capsys.readouterr().out
