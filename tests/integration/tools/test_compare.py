"""`make bench` as a process, on a measure that needs no engine."""

import json
import subprocess
import sys


def test_a_trace_is_simulated_and_reported(tmp_path):
    lines = (
        {"timestamp": 100 * n, "input_length": 1536, "output_length": 4, "hash_ids": [0, 1, n + 2]} for n in range(40)
    )
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    command = [sys.executable, "-m", "scripts.compare", "--measures=trace", f"--trace={trace}", f"--out={tmp_path}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "trace_cost_mean_ms" in done.stdout
