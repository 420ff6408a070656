"""Logs as text or JSON, one line per record, with request and trace ids."""

import json
import logging
import re
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from pdserve import tracing
from pdserve_engine.limits import REQUEST_ID_LENGTH

REQUEST_ID: ContextVar[str] = ContextVar("request_id", default="")

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "vllm_process_name"}
_BARE = re.compile(r"[\w.:/@+-]+", re.ASCII)


def _quoted(text: str) -> str:
    return text if _BARE.fullmatch(text) else json.dumps(text)


class Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields: dict[str, Any] = {"request_id": REQUEST_ID.get()[:REQUEST_ID_LENGTH], "trace_id": tracing.trace_id()}
        fields |= {name: value for name, value in vars(record).items() if name not in _STANDARD}
        fields = {name: value for name, value in fields.items() if value != ""}
        traceback = self.formatException(record.exc_info) if record.exc_info else ""
        if self._as_json:
            head = {"time": time, "level": record.levelname, "logger": record.name, "message": record.getMessage()}
            return json.dumps(head | fields | ({"exception": traceback} if traceback else {}), default=str)
        # Quoting and indenting keep a caller's text from posing as a field or a record.
        pairs = [f"{name}={_quoted(str(value))}" for name, value in fields.items()]
        line = " ".join([time, record.levelname, record.getMessage(), *pairs])
        return "\n  ".join([*line.splitlines(), *traceback.splitlines()])


def configure(log_format: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(log_format == "json"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for name in ("pdserve", "pdserve_engine"):
        logging.getLogger(name).setLevel(level.upper())
