"""Callers' text stays text in logs."""

import json
import logging

from pdserve.logs import Formatter

FORGED = 'x\n2030-01-01 ERROR forged kind=ok \x1b[2J"'


def record():
    return logging.makeLogRecord({"msg": "request failed", "levelname": "INFO", "request_id": FORGED, "kind": "a_b"})


def test_text_logs_quote_it():
    line = Formatter(as_json=False).format(record())
    assert line.endswith(f"INFO request failed request_id={json.dumps(FORGED)} kind=a_b") and line.isprintable()


def test_json_logs_keep_it_whole():
    line = Formatter(as_json=True).format(record())
    assert json.loads(line)["request_id"] == FORGED and line.isprintable()
