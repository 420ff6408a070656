"""`--dry-run` and a worker's addresses, as processes over the scripted engine."""

import os
import subprocess

import httpx
import pytest

from pdserve.cli.up.children import PDSERVE
from pdserve.transport import net
from scripts.processes import Fleet


def dry_run(*line, **env):
    command = [*PDSERVE, *line, "--engine=scripted", "--dry-run"]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, env=os.environ | env)


def test_up_prints_its_three_processes_and_starts_none(tmp_path):
    ports = [f"--port={net.free_port()}", f"--grpc-port={net.free_port()}"]
    done = dry_run("up", "m", *ports, f"--log-dir={tmp_path / 'logs'}")
    titles = [line for line in done.stdout.splitlines() if not line.startswith(" ")]
    assert (done.returncode, titles[:3]) == (0, ["router", "prefill worker", "decode worker"])
    assert not (tmp_path / "logs").exists()


@pytest.mark.parametrize("flagged", [False, True])
def test_vllms_variables_for_nixl_are_the_defaults_of_our_flags(flagged):
    variable, flag = net.free_port(), net.free_port()
    own = [f"--port={net.free_port()}", *["--kv-host=127.0.0.9", f"--kv-port={flag}"] * flagged]
    env = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.8", "VLLM_NIXL_SIDE_CHANNEL_PORT": str(variable)}
    expected = f"127.0.0.9, port {flag}" if flagged else f"127.0.0.8, port {variable}"
    assert expected in dry_run("decode", "m", *own, **env).stdout


def test_a_port_in_use_is_refused_beside_the_other_mistakes():
    with net.listen("127.0.0.1", port := net.free_port()):
        done = dry_run("prefill", "m", f"--port={port}", "--follower-port=1")
    assert (done.returncode, done.stdout) == (2, "")
    assert "change --port" in done.stderr and "--follower-port is not supported" in done.stderr


def test_a_worker_answers_the_probes_of_vllms_supervisor(tmp_path):
    port = net.free_port()
    with Fleet(tmp_path) as fleet:
        fleet.worker("decode", "m", "--engine=scripted", f"--data-parallel-supervisor-port={port}").wait_ready()
        for path in ("/health", "/readyz"):
            assert httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False).status_code == 200
