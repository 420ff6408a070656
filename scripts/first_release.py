"""The first release's code, out of the repository's history, to run beside this checkout's."""

import io
import os
import subprocess
import tarfile
from pathlib import Path

from pdserve_engine.errors import SetupError

COMMIT = "9c83ae80590a5bf6c624d5a77ef81dd908f3227f"
_PACKAGES = ("proto", "engine", "servicer")
_ROOT = Path(__file__).parents[1]


def unpack(folder: Path) -> None:
    archive = subprocess.run(["git", "archive", COMMIT, *_PACKAGES, "examples"], cwd=_ROOT, capture_output=True)
    if archive.returncode:
        raise SetupError(f"this checkout lacks the first release: {archive.stderr.decode().strip()}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")


def path_to(tree: Path) -> dict[str, str]:
    """The environment in which Python imports pdserve from that tree."""
    return {"PYTHONPATH": os.pathsep.join(str(tree.absolute() / package) for package in _PACKAGES)}
