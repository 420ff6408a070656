"""The files that `--json` and `--plot` name."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from pdserve.tools.bench import extras
from pdserve.tools.bench.plot import SUFFIXES
from pdserve_engine.errors import SetupError


def check(json: Path | None, plot: Path | None, inputs: Iterable[Path | None]) -> None:
    """Refuses output files that cannot be written, or that would overwrite an input, before the run starts."""
    if plot and plot.suffix.lower() not in SUFFIXES:
        raise SetupError(f"--plot must end in one of {', '.join(SUFFIXES)}")
    taken = [path.resolve() for path in inputs if path]
    for path in filter(None, (json, plot)):
        writable = os.access(path, os.W_OK) if os.path.exists(path) else os.access(f"{path.parent}/.", os.W_OK)
        if os.path.isdir(path) or not writable:
            raise SetupError(f"cannot write {path}: give a file in a folder that exists and is writable")
        if path.resolve() in taken:
            raise SetupError(f"{path} is given twice, and would be overwritten")
        taken.append(path.resolve())
    if plot:
        extras.require("--plot", "matplotlib")


@contextlib.contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot write {error.filename or 'the results'}: {error.strerror}") from None
