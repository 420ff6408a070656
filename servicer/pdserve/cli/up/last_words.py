"""Works out from a child's status and log why it has died."""

import contextlib
import json
import math
import re
import signal
import time
from pathlib import Path

from pdserve.cli.up.children import Child

_KERNEL_COUNTS = Path("/proc/vmstat")
# A worker outlives its engine by the time that it takes to notice and to drain.
_RECENT_SECONDS = 30
_MORE_MEMORY = "give it more memory, or choose a smaller model or KV cache"


class MemoryKills:
    """Watches the kernel's count of out-of-memory kills, which covers containers' limits too and needs no rights."""

    def __init__(self) -> None:
        self._count = self._read()
        self._rose_at = -math.inf

    def _read(self) -> int | None:
        with contextlib.suppress(OSError):
            if found := re.search(r"^oom_kill (\d+)$", _KERNEL_COUNTS.read_text(), re.MULTILINE):
                return int(found[1])
        return None

    def lately(self) -> bool | None:
        """Whether the count has just risen, or None if it cannot be read. A rise is dated by the call that sees it."""
        before, self._count = self._count, self._read()
        if before is None or self._count is None:
            return None
        if self._count > before:
            self._rose_at = time.monotonic()
        return time.monotonic() - self._rose_at < _RECENT_SECONDS


def _plain(line: str) -> list[str]:
    """Turns a text or JSON log line into plain lines. The access log holds callers' words, so it is left out."""
    with contextlib.suppress(ValueError, TypeError, KeyError):
        record = json.loads(line)
        if record["message"] == "cannot start":
            return [f"pdserve: {record['cause']}"]
        if record["message"] == "request":
            return []
        return f"{record['message']}\n{record.get('exception', '')}".strip().splitlines()
    return [] if re.match(r"\S+ INFO request ", line) else [line]


def why_dead(child: Child, out_of_memory: bool | None) -> str:
    """Explains a child's exit from its status and its log. `out_of_memory` comes from `MemoryKills.lately`."""
    status, lines = child.process.returncode, [plain for line in child.tail() for plain in _plain(line)]
    refusal = next((line.removeprefix("pdserve: ") for line in reversed(lines) if line.startswith("pdserve: ")), "")
    if refusal and "its log" not in refusal and not out_of_memory:
        return refusal
    errors = [found[0][:300] for line in lines if (found := re.search(r"\b\w+Error: .+", line))]
    cause = next((error for error in errors if "out of memory" in error.lower()), errors[0] if errors else "")
    if status == -signal.SIGKILL:
        cause = {
            True: f"the kernel killed it for lack of memory; {_MORE_MEMORY}",
            False: "another process sent it SIGKILL",
            None: "it got SIGKILL, which often means a lack of memory",
        }[out_of_memory]
    elif status < 0:
        cause = "; ".join(filter(None, [signal.strsignal(-status), cause]))
    elif out_of_memory:
        cause = f"the kernel has just killed a process for lack of memory, probably its engine; {_MORE_MEMORY}"
    return f"{child.name} exited with status {status}{f': {cause}' * bool(cause)} (log: {child.log})"
