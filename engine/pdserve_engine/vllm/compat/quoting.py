"""Keeps callers' text and models' answers out of vLLM's log records. Imports no vLLM."""

import functools
import logging
from typing import Any

# These loggers' warnings quote an answer that could not be parsed, or a grammar that could not be compiled.
_LOGGERS = (
    *("vllm.parser", "vllm.reasoning", "vllm.tool_parsers", "vllm.v1.structured_output"),
    *("vllm.entrypoints.openai.parser", "vllm.entrypoints.openai.responses", "pdserve_engine.vllm.rendering.parsing"),
)
TEMPLATE_COMPLAINT = "Chat template rejected the request: %s"


@functools.cache
def withhold() -> None:
    """Cuts each log record that may quote a request down to its place in the code and its error's type.

    A parser may fail for every token, so only the first record from a place keeps its level. This replaces the record
    factory, since vLLM resets its loggers as it starts.
    """
    make, seen = logging.getLogRecordFactory(), set[tuple[str, int]]()

    def instead(*arguments: Any, **named: Any) -> logging.LogRecord:
        record = make(*arguments, **named)
        warns = (record.levelno or 0) >= logging.WARNING  # `makeLogRecord` first makes a record with no level.
        if warns and (record.name.startswith(_LOGGERS) or record.msg == TEMPLATE_COMPLAINT):
            error = record.exc_info[0].__name__ if record.exc_info and record.exc_info[0] else "a problem"
            record.msg = (
                f"{record.name}.{record.funcName} met {error}; the details may quote a request, and are left out"
            )
            record.args = record.exc_info = None
            if (place := (record.pathname, record.lineno)) in seen:
                record.levelno, record.levelname = logging.DEBUG, "DEBUG"
            seen.add(place)
        return record

    logging.setLogRecordFactory(instead)
