"""A program that copies its input to its output, and turns each line that is not a JSON object into one.

gRPC's core, NIXL and torch write to the standard streams from C, past Python's logging. This is a process and not a
thread so that it still delivers the last words of a server that has crashed. It imports nothing of pdserve.
"""

import json
import os
import re
import signal
import sys
from datetime import UTC, datetime

_ABSEIL = re.compile(r"([IWEF])\d{4} [\d:.]+ +\d+ ([^ \]]+)\] (.*)")
_LEVELS = {"I": "INFO", "W": "WARNING", "E": "ERROR", "F": "CRITICAL"}


def as_json(line: str) -> str:
    try:
        if isinstance(json.loads(line), dict):
            return line
    except (ValueError, RecursionError):
        pass
    time = datetime.now(UTC).isoformat(timespec="milliseconds")
    record = {"time": time, "level": "WARNING", "logger": "output", "message": line}
    if match := _ABSEIL.fullmatch(line):
        record |= {"level": _LEVELS[match[1]], "message": match[3], "source": match[2]}
    return json.dumps(record)


def main() -> None:
    # The filter ends when its last writer does, and so outlasts a drain.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    # The fork detaches the filter, since a worker takes all of its descendants for its engine and may kill them.
    if os.fork():
        return
    for data in sys.stdin.buffer:
        if line := data.decode(errors="replace").strip():
            sys.stdout.buffer.write(as_json(line).encode() + b"\n")
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
