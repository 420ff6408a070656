"""Keeps a batch's results as they come, and writes the output file once all are there.

Results are appended to OUTPUT.partial. The output itself appears by a rename, so it is never seen half written.
"""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec

from pdserve_engine.errors import SetupError

_ADVICE = "delete that file to start over, or choose another --output-file"


class Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: Any


class Result(msgspec.Struct):
    """One line of the output."""

    id: str
    custom_id: str
    response: Response | None
    error: Any


class _Place(NamedTuple):
    file: BinaryIO
    offset: int
    failed: bool


class Output:
    def __init__(self, path: Path, ids: Sequence[str], files: contextlib.ExitStack) -> None:
        """Takes up the results of earlier runs. `files` closes what it opens."""
        self._path, self._ids = path, ids
        self._partial_path = path.with_name(f"{path.name}.partial")
        self._partial = files.enter_context(self._partial_path.open("a+b"))
        self._places: dict[str, _Place] = {}
        try:
            fcntl.flock(self._partial, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"another `pdserve batch` is writing {path}") from None
        files.callback(self._remove_if_empty)
        if path.exists():
            self._take_up(files.enter_context(path.open("rb")))
        self._partial.seek(0)
        self._take_up(self._partial)

    def _take_up(self, file: BinaryIO) -> None:
        wanted, end = set(self._ids), 0
        for number, line in enumerate(file, 1):
            offset, end = end, end + len(line)
            try:
                result = msgspec.json.decode(line, type=Result)
            except (ValueError, RecursionError):
                # A kill, a full disk or a power cut may tear a line. Its request is sent again.
                if file is self._partial or not line.strip():
                    continue
                raise SetupError(f"{file.name}, line {number}: this is not a batch's result; {_ADVICE}") from None
            if result.id in wanted:
                self._places[result.id] = _Place(file, offset, result.error is not None)
            elif result.error is None:  # A failed request may have been mended or removed since.
                problem = f"the input does not have the request that {result.custom_id[:200]!r} was answered for"
                raise SetupError(f"{file.name}, line {number}: {problem}; remove that line, {_ADVICE}")
        if end and file is self._partial and not line.endswith(b"\n"):
            file.write(b"\n")

    def _remove_if_empty(self) -> None:
        if not os.fstat(self._partial.fileno()).st_size:
            self._partial_path.unlink(missing_ok=True)

    def missing(self) -> set[str]:
        return set(self._ids) - self._places.keys()

    def failed(self) -> list[str]:
        return [each for each in self._ids if each in self._places and self._places[each].failed]

    def add(self, result: Result) -> None:
        self._places[result.id] = _Place(self._partial, self._partial.seek(0, os.SEEK_END), result.error is not None)
        self._partial.write(msgspec.json.encode(result) + b"\n")
        self._partial.flush()

    def _line(self, request_id: str) -> bytes:
        place = self._places[request_id]
        place.file.seek(place.offset)
        return place.file.readline().rstrip() + b"\n"

    def result(self, request_id: str) -> Result:
        return msgspec.json.decode(self._line(request_id), type=Result)

    def finish(self) -> None:
        """Writes every result, in the input's order."""
        with (draft := self._path.with_name(f"{self._path.name}.partial.sorted")).open("wb") as file:
            if self._path.exists():
                shutil.copymode(self._path, draft)
            file.writelines(map(self._line, self._ids))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._path)
        self._partial_path.unlink(missing_ok=True)


@contextlib.contextmanager
def opened(path: Path, ids: Sequence[str]) -> Iterator[Output]:
    try:
        with contextlib.ExitStack() as files:
            yield Output(path.resolve() if path.is_symlink() else path, ids, files)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None
