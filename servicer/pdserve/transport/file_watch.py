"""Reloads keys and certificates when their files change."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from pdserve_engine.errors import SetupError

logger = logging.getLogger(__name__)

# Polling needs no events, which Kubernetes' swapped links and network file systems do not give reliably.
POLL_SECONDS = 1.0

T = TypeVar("T")


class Watched(Generic[T]):
    """A value that is loaded from files. It stays as it is while they cannot be used."""

    def __init__(
        self,
        what: str,
        files: Sequence[Path],
        load: Callable[[], T],
        reload: Callable[[Sequence[bytes | None]], T] | None = None,
    ) -> None:
        """`load` reads the files, and raises `SetupError` if they cannot be used.

        After a change, `reload` takes its place. It is given each file's bytes, or None for one that cannot be read.
        """
        self._what = what
        self._files = files
        self._load = load
        self._reload = reload or self._load_again
        self._seen = self._last_tried = self._contents()
        self.value = load()

    def _contents(self) -> list[bytes | None]:
        return [_read_if_regular(file) for file in self._files]

    def _load_again(self, contents: Sequence[bytes | None]) -> T:
        if None in contents:
            raise SetupError("a file is missing or cannot be read")
        return self._load()

    def poll(self) -> bool:
        """Returns whether there is a new value. A change has to last two polls, so that its writer has finished."""
        before, self._seen = self._seen, self._contents()
        if self._seen != before or self._seen == self._last_tried:
            return False
        files = ", ".join(map(str, self._files))
        try:
            value = self._reload(self._seen)
        except SetupError as error:
            self._last_tried = self._seen
            logger.error("keeping the old %s", self._what, extra={"files": files, "cause": str(error)})
            return False
        if self._contents() != self._seen:
            return False
        self.value, self._last_tried = value, self._seen
        logger.info("reloaded the %s", self._what, extra={"files": files})
        return True

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await asyncio.to_thread(self.poll)


def _read_if_regular(file: Path) -> bytes | None:
    """None for anything but a regular file: a pipe can be read only once, which is left to the first load."""
    try:
        return file.read_bytes() if file.is_file() else None
    except OSError:
        return None
