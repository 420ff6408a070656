"""What a newcomer types."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from pdserve.cli.up.children import PDSERVE
from pdserve.transport.net import free_port
from scripts import models
from scripts.processes import Fleet
from tests.support import http
from tests.support.paths import ROOT


def _processes_writing_to(folder):
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            found += [pid] * os.readlink(f"/proc/{pid}/fd/1").startswith(folder)
    return found


def _refusal(model, **env):
    command = [*PDSERVE, "prefill", model, f"--port={free_port()}", f"--kv-port={free_port()}"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | env, timeout=120)
    assert result.returncode == 2
    return result.stderr.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_the_demo_names_the_colour_passes_the_check_and_leaves_no_process():
    demo = subprocess.run([sys.executable, "-m", "scripts.demo"], cwd=ROOT, stdout=subprocess.PIPE, text=True)
    print(printed := demo.stdout)
    assert demo.returncode == 0
    assert printed.endswith("Every pair answers as its decode worker does alone.\n")
    answer = printed.partition("--legs\n")[2]
    assert re.search(r"(?is)\bred\b.*\nprefill +\d+ ms +media processed: 1\ndecode +\d+ ms +media processed: 0", answer)
    assert not _processes_writing_to(re.search(r"Logs: (\S+)", printed)[1])


def test_an_unknown_model_gives_one_line(tmp_path):
    ports = [f"--http-port={free_port()}", f"--grpc-port={free_port()}"]
    result = subprocess.run([*PDSERVE, "up", str(tmp_path / "nothing"), *ports], capture_output=True, text=True)
    assert result.returncode == 2
    assert re.fullmatch(r"pdserve: cannot load \S+nothing; check the model's name or folder.*\n", result.stderr)


@pytest.mark.slow
def test_a_hub_that_cannot_list_the_model_gives_one_line(tmp_path):
    with http.file_server(lambda *_: 403) as (url, _):
        refusal = _refusal("some/model", HF_ENDPOINT=url, HF_HOME=str(tmp_path))
    assert re.fullmatch(rf"pdserve: cannot download some/model from {url}; try again.*403.*", refusal)


@pytest.mark.slow
def test_a_broken_tokenizer_gives_one_line(tmp_path):
    model = shutil.copytree(models.qwen3_vl(), tmp_path / "model")
    (model / "tokenizer.json").write_text("{")
    assert re.fullmatch(rf"pdserve: cannot load {model}: Expecting.*", _refusal(model))


@pytest.mark.slow
def test_a_failed_warm_up_gives_one_line(tmp_path):
    model = shutil.copytree(models.qwen3_vl(), tmp_path / "model")
    (model / "tokenizer.json").unlink()
    assert _refusal(model).startswith(f"pdserve: cannot load {model}; check its tokenizer and settings: ")


def test_the_base_wheel_has_no_torch_and_runs_the_router(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)  # It may hold another vLLM release.
    uv, python = Path(sys.executable).with_name("uv"), tmp_path / "env" / "bin" / "python"
    subprocess.run([uv, "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT], check=True)
    subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, tmp_path / "env"], check=True)
    subprocess.run([uv, "pip", "install", "--quiet", "--python", python, *tmp_path.glob("*.whl")], check=True)
    assert not re.search("torch|vllm|numpy", subprocess.check_output([uv, "pip", "freeze", "-p", python], text=True))

    pdserve = [str(python.with_name("pdserve"))]
    refused = subprocess.run(
        [*pdserve, "prefill", "m", f"--port={free_port()}", f"--kv-port={free_port()}"],
        capture_output=True,
        text=True,
        cwd=tmp_path,
    )
    assert re.fullmatch(r"pdserve: .*\[cuda\] or \[cpu\] extra\n", refused.stderr)
    with Fleet(tmp_path) as fleet:
        workers = [[fleet.worker(role, "m", "--engine=scripted", program=pdserve)] for role in ("prefill", "decode")]
        router = fleet.router(*workers, program=pdserve).wait_ready()
        command = [*pdserve, "chat", "say: hello", f"--router={router.address}"]
        assert subprocess.check_output(command, text=True, cwd=tmp_path) == "hello\n"
