"""Reloads keys, certificates and settings when their files change."""

import asyncio
import contextlib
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
        self.problem = ""
        """Why the files could not be used at the last try, if so."""
        self._hurried = asyncio.Event()

    def _contents(self) -> list[bytes | None]:
        return [_read_if_regular(file) for file in self._files]

    def _load_again(self, contents: Sequence[bytes | None]) -> T:
        if None in contents:
            raise SetupError("a file is missing or cannot be read")
        return self._load()

    def poll(self, at_once: bool = False) -> bool:
        """Returns whether there is a new value. A change has to last two polls, so that its writer has finished."""
        before, self._seen = self._seen, self._contents()
        at_once &= None not in self._seen
        if not at_once and (self._seen != before or self._seen == self._last_tried):
            return False
        files = ", ".join(map(str, self._files))
        try:
            value = self._reload(self._seen)
        except SetupError as error:
            self._last_tried, self.problem = self._seen, str(error)
            logger.error("keeping the old %s", self._what, extra={"files": files, "cause": str(error)})
            return False
        if self._contents() != self._seen:
            return False
        self.value, self._last_tried, self.problem = value, self._seen, ""
        logger.info("reloaded the %s", self._what, extra={"files": files})
        return True

    def reload_now(self) -> None:
        """Has `follow` load the files at once, changed or not, if they can all be read."""
        self._hurried.set()

    async def follow(self, after_poll: Callable[[bool], None] = lambda _: None) -> None:
        """`after_poll` is told whether there is a new value."""
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._hurried.wait(), POLL_SECONDS)
            at_once = self._hurried.is_set()
            self._hurried.clear()
            after_poll(await asyncio.to_thread(self.poll, at_once))


def _read_if_regular(file: Path) -> bytes | None:
    """None for anything but a regular file: a pipe can be read only once, which is left to the first load."""
    try:
        return file.read_bytes() if file.is_file() else None
    except OSError:
        return None
