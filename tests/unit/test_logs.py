"""Callers' text stays text in logs, and JSON logs hold nothing else."""

import json
import logging
import subprocess
import sys

from pdserve.telemetry.logs import Formatter

FORGED = 'x\n2030-01-01 ERROR forged kind=ok \x1b[2J"'


def record():
    return logging.makeLogRecord({"msg": "request failed", "levelname": "INFO", "request_id": FORGED, "kind": "a_b"})


def test_text_logs_quote_it():
    line = Formatter(as_json=False).format(record())
    assert line.endswith(f"INFO request failed request_id={json.dumps(FORGED)} kind=a_b") and line.isprintable()


def test_json_logs_keep_it_whole():
    line = Formatter(as_json=True).format(record())
    assert json.loads(line)["request_id"] == FORGED and line.isprintable()


def test_under_json_stray_output_and_a_crash_are_json_too():
    program = r"""
import os, psutil, warnings
from pdserve.telemetry import logs
logs.configure("json", "info")
assert not psutil.Process().children()
print("printed")
os.write(2, b"from C \xff\n[1]\n")
warnings.warn("warned")
raise KeyError("crash")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    records = {each["message"]: each for each in map(json.loads, done.stderr.splitlines())}
    assert (done.returncode, done.stdout, len(records)) == (1, "", 5)
    assert {"printed", "from C \ufffd", "[1]"} <= records.keys() and "KeyError" in records["crashed"]["exception"]
