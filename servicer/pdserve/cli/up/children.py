"""Child processes that log to files and never outlive their parent."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

# Asks for SIGTERM when the parent dies, and then becomes the command. Doing that between fork and exec would run gRPC's
# fork handlers, which can crash the child.
_TIED = "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 15); os.execvp(sys.argv[1], sys.argv[1:])"
_TAIL_BYTES = 1 << 16

PDSERVE = (sys.executable, "-m", "pdserve")


class Child:
    def __init__(self, name: str, command: Sequence[str], log: Path, env: Mapping[str, str] | None = None) -> None:
        self.name = name
        self.log = log
        with log.open("ab") as file:
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _TIED, *command],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **(env or {})},
                # A separate session keeps Ctrl-C from reaching the engine before the worker has drained.
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def tail(self) -> list[str]:
        with self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - _TAIL_BYTES))
            return [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]

    def kill(self) -> None:
        """Kills the process and everything that it started."""
        family = []
        with contextlib.suppress(psutil.Error):
            family = psutil.Process(self.process.pid).children(recursive=True) if self.alive else []
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        psutil.wait_procs(family, timeout=0.5)


def stop(children: Sequence[Child], seconds: float) -> None:
    """Asks the children to drain, and kills those that are left after `seconds`."""
    try:
        for child in children:
            child.process.terminate()
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and any(child.alive for child in children):
            time.sleep(0.05)
    finally:
        for child in children:
            child.kill()
