"""The files in shared memory that hold the RAM tier. vLLM would leave them behind when an engine is killed.

An engine removes its file's name once all of its processes have mapped it. So a name that is there while no worker is
starting was left by one that was killed as it started. Imports no vLLM.
"""

import contextlib
import fcntl
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

_SHARED_MEMORY = Path("/dev/shm")
_OURS = "pdserve-"


def new_engine_id() -> str:
    return f"{_OURS}{uuid.uuid4()}"


def unlink(engine_id: str) -> None:
    for path in _SHARED_MEMORY.glob(f"vllm_offload_{engine_id}*"):
        with contextlib.suppress(OSError):  # It may be another user's.
            path.unlink()


@contextlib.contextmanager
def starting() -> Iterator[None]:
    """Removes what earlier workers left, and keeps other workers from removing this one's file within the block."""
    folder = os.open(_SHARED_MEMORY, os.O_RDONLY)
    try:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            unlink(_OURS)
        fcntl.flock(folder, fcntl.LOCK_SH)
        yield
    finally:
        os.close(folder)
