"""Runs the `gpu_*.py` tests on vLLM's official CUDA wheels. Each release needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from pdserve_engine.vllm.compat.releases import SUPPORTED
from scripts import releases

HERE = Path(__file__).parent
# CI takes the oldest and the newest.
WANTED = SUPPORTED if os.environ.get("EVERY_RELEASE") else (SUPPORTED[0], SUPPORTED[-1])


@pytest.mark.parametrize("release", WANTED, ids=str)
def test_on_a_simulated_gpu(release, tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("VLLM_", "UCX_", "CUDA_"))}
    # No toolkit, and an environment that was never activated.
    env |= {"CUDA_HOME": str(tmp_path), "PATH": os.defpath}
    paths = [releases.official(f"{release}.0"), *filter(None, env.get("PYTHONPATH", "").split(os.pathsep))]
    env |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "EXPECTED_RELEASE": str(release)}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", "-p", "tests.simulated.host"]
    command += HERE.glob("gpu_*.py")
    done = subprocess.run(command, env=env, cwd=HERE.parents[1], stdout=subprocess.PIPE, text=True)
    assert done.returncode == 0, done.stdout[-20000:]
