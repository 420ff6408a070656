"""Logs as text or JSON, one line per record, with request and trace ids."""

import atexit
import contextlib
import json
import logging
import os
import re
import select
import subprocess
import sys
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any, TextIO

from pdserve.telemetry import log_filter, tracing
from pdserve_engine.limits import REQUEST_ID_LENGTH

REQUEST_ID: ContextVar[str] = ContextVar("request_id", default="")

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "vllm_process_name"}
_BARE = re.compile(r"[\w.:/@+-]+", re.ASCII)
_FILTER_SECONDS = 1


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


def _filter_output() -> TextIO:
    """Sends all that this process and its children print through `log_filter`. Returns the real standard error."""
    real = os.fdopen(os.dup(2), "w")
    reading, writing = os.pipe()
    command = [sys.executable, "-I", "-S", log_filter.__file__]
    ended, held_by_filter = os.pipe()
    subprocess.run(command, stdin=reading, stdout=real, pass_fds=[held_by_filter], check=True)

    def point_at(target: int) -> None:
        for stream, number in ((sys.stdout, 1), (sys.stderr, 2)):
            with contextlib.suppress(OSError):
                stream.flush()
            os.dup2(target, number)

    def finish() -> None:
        """A container ends with its first process, so the filter has to be done before that."""
        point_at(os.open(os.devnull, os.O_WRONLY))
        select.select([ended], [], [], _FILTER_SECONDS)  # A child may keep the filter's input open for ever.

    point_at(writing)
    for number in (reading, writing, held_by_filter):
        os.close(number)
    atexit.register(finish)
    return real


def configure(log_format: str, level: str) -> None:
    handler = logging.StreamHandler(_filter_output() if log_format == "json" else None)
    if log_format == "json":
        logging.captureWarnings(True)
        sys.excepthook = lambda *error: logging.getLogger("pdserve").critical("crashed", exc_info=error)
    handler.setFormatter(Formatter(log_format == "json"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    set_level(level)


def set_level(level: str) -> None:
    for name in ("pdserve", "pdserve_engine"):
        logging.getLogger(name).setLevel(level.upper())
