"""Client libraries at their defaults get from the router what they get from `vllm serve`."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from scripts import models, samples
from scripts.processes import SMALL_ENGINE, Fleet
from tests.support.engines import terse_model

PROGRAMS = Path(__file__).with_name("programs")
KEY = "client-key"
ENGINE = (
    *SMALL_ENGINE,
    "--enable-auto-tool-choice",
    "--tool-call-parser=hermes",
    '--override-generation-config={"temperature": 0}',  # Most clients set none.
)
NO_CALLS_HOME = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    model = terse_model.build(tmp_path_factory.mktemp("model") / "terse")
    with Fleet(tmp_path_factory.mktemp("logs"), {"VLLM_API_KEY": KEY}) as fleet:
        single = fleet.single_server(model, *ENGINE)
        prefill, decode = (fleet.worker(role, model, *ENGINE) for role in ("prefill", "decode"))
        router = fleet.router([prefill], [decode])
        for process in (single, prefill, decode, router):
            process.wait_ready()
        yield router, single


@pytest.mark.parametrize("program", sorted(PROGRAMS.glob("with_*.py")), ids=lambda path: path.stem)
def test_each_call_gets_what_one_server_gives(servers, program, tmp_path):
    env = NO_CALLS_HOME | {
        "HOME": str(tmp_path),
        "PATH": os.defpath,
        "TOKENIZER": str(models.qwen3_vl()),
        "PICTURE": samples.part("image", samples.picture(1), "image/png")["image_url"]["url"],
        **dict.fromkeys(("OPENAI_API_KEY", "HOSTED_VLLM_API_KEY", "ANTHROPIC_API_KEY"), KEY),
    }
    results = []
    for server in servers:
        urls = dict.fromkeys(("OPENAI_BASE_URL", "HOSTED_VLLM_API_BASE"), f"{server.url}/v1")
        command = [os.environ["CLIENTS_PYTHON"], program, report := tmp_path / "report.json"]
        subprocess.run(
            command, env=env | urls | {"ANTHROPIC_BASE_URL": server.url}, cwd=tmp_path, check=True, timeout=280
        )
        results.append(json.loads(report.read_text()))
    ours, theirs = results
    assert ours and all(ours.values())
    assert ours == theirs
