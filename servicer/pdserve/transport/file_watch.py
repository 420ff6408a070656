"""Keys and certificates that follow their files while a server runs."""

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
    """What some files held when they were last usable."""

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
        self._seen = self._judged = self._contents()
        self.value = load()

    def _contents(self) -> list[bytes | None]:
        return [_regular(file) for file in self._files]

    def _load_again(self, contents: Sequence[bytes | None]) -> T:
        if None in contents:
            raise SetupError("a file is missing or cannot be read")
        return self._load()

    def look(self) -> bool:
        """Returns whether there is a new value. A change counts at its second look, when its writer has finished."""
        before, self._seen = self._seen, self._contents()
        if self._seen != before or self._seen == self._judged:
            return False
        files = ", ".join(map(str, self._files))
        try:
            value = self._reload(self._seen)
        except SetupError as error:
            self._judged = self._seen
            logger.error("keeping the old %s", self._what, extra={"files": files, "cause": str(error)})
            return False
        if self._contents() != self._seen:
            return False
        self.value, self._judged = value, self._seen
        logger.info("reloaded the %s", self._what, extra={"files": files})
        return True

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await asyncio.to_thread(self.look)


def _regular(file: Path) -> bytes | None:
    """A pipe can be read only once, and that is left to the first load."""
    try:
        return file.read_bytes() if file.is_file() else None
    except OSError:
        return None
