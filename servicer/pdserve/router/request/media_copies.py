"""The copies of media files that a router's open requests own, so that a resume needs no worker's cache."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from cachetools import LRUCache

from pdserve.router.request.body_budget import Budget
from pdserve_proto.v1 import worker_pb2 as wb

# What Python spends on a copy besides its bytes.
_ENTRY_BYTES = 1024


@dataclass
class Copy:
    """One file, which all the open requests of a tenant share."""

    size: int
    owners: int = 0
    file: wb.NamedMedia | None = None
    """None until one of its owners has fetched it."""
    fetching: asyncio.Lock = field(default_factory=asyncio.Lock)

    def fill(self, found: wb.NamedMedia) -> None:
        """A part of a message would keep all of that message in memory, so the file is copied out of it."""
        if found.size and found.modality and not self.file:
            self.file = wb.NamedMedia(modality=found.modality, frame_list=found.frame_list, data=found.data)


class Copies:
    """A router's copies. They have their own budget: in the bodies', requests that wait for more could deadlock."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._owned: dict[tuple[str, str], Copy] = {}
        self._unowned = LRUCache[tuple[str, str], Copy](budget.size // 2, lambda copy: copy.size + _ENTRY_BYTES)
        """A conversation's next turn finds its files here, and need not fetch them from their worker again."""

    @property
    def spare(self) -> int:
        """The room for files that a request can do without. They leave half of the budget to those that it cannot."""
        return 0 if self.budget.lines else max(0, self.budget.size // 2 - self.budget.held)

    async def wait_and_own(
        self, caller: str, sizes: Mapping[str, int], owning: contextlib.ExitStack, seconds: float
    ) -> dict[str, Copy]:
        """Takes all the files, by their digests, in one step: a request that waits owns none."""
        with self.budget.share(caller) as share:
            await share.grow(
                sum(size for digest, size in sizes.items() if (caller, digest) not in self._owned), seconds
            )
            return {digest: owning.enter_context(self.own(caller, digest, size)) for digest, size in sizes.items()}

    @contextlib.contextmanager
    def own(self, caller: str, digest: str, size: int) -> Iterator[Copy]:
        if (key := (caller, digest)) not in self._owned:
            self._owned[key] = self._unowned.pop(key, Copy(size))
            self.budget.shares.add(caller, self._owned[key].size)
        copy = self._owned[key]
        copy.owners += 1
        try:
            yield copy
        finally:
            copy.owners -= 1
            if not copy.owners:
                del self._owned[key]
                if copy.file and self._unowned.getsizeof(copy) <= self._unowned.maxsize:
                    self._unowned[key] = copy
                self.budget.shares.add(caller, -copy.size)
                self.budget.grant_waiting()
