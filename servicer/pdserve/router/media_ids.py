"""Finds the media that a request names by id, brings it to a worker that lacks it, and ends outdated ids."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Sequence

from pdserve.router.budget import Budget
from pdserve.router.pool import Pool
from pdserve.router.sizes import Ids
from pdserve.router.worker import Worker
from pdserve_engine import limits
from pdserve_engine.errors import ServeError, unknown_media
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb

_FIND_SECONDS, _COPY_SECONDS = 2, 30
# A file may be evicted between finding it and using it, while another worker still has it.
_MOST_MISSES = 3


class MediaIds:
    """One request's ids. Each keeps the file that it was first found to name, whatever it names later."""

    def __init__(self, pool: Pool, budget: Budget, caller: str, request: pb.GenerateRequest, ids: Ids) -> None:
        self.caller = caller
        self.holders: frozenset[str] = frozenset()
        """The workers that have all of the files."""
        self._pool = pool
        self._budget = budget
        self._request = request
        self._ids = ids
        self._wanted = {uuid: wb.NamedMedia(uuid=uuid) for uuid in ids.named}
        self._having: dict[str, list[Worker]] = {}
        self._announcements: list[asyncio.Task[None]] = []
        self._misses = 0

    def _workers(self) -> list[Worker]:
        return [member.worker for member in self._pool.members if member.worker]

    def _question(self, media: Sequence[wb.NamedMedia], with_data: bool = False) -> wb.FindMediaRequest:
        return wb.FindMediaRequest(
            caller=self.caller, cache_salt=self._ids.cache_salt, media=media, with_data=with_data
        )

    async def locate(self) -> None:
        """A worker that has fallen silent is waited for only if the others do not have it all."""
        if not self._wanted:
            return
        workers, now = self._workers(), time.monotonic()
        prompt = [worker for worker in workers if not worker.overdue(now)]
        if (missing := await self._ask(prompt)) and len(prompt) < len(workers):
            missing = await self._ask(workers)
        if missing:
            raise unknown_media(missing)

    async def _ask(self, workers: Sequence[Worker]) -> list[str]:
        """Returns the ids that none of them has, or on which they disagree."""
        question = self._question([*self._wanted.values()])
        replies = await asyncio.gather(*(worker.find_media(question, _FIND_SECONDS) for worker in workers))
        self._having = {uuid: [] for uuid in self._wanted}
        digests: dict[str, set[str]] = {uuid: set() for uuid in self._wanted}
        files = {}
        for worker, reply in zip(workers, replies, strict=True):
            for found in reply:
                digests[found.uuid].add(found.digest)
                if found.size:
                    self._having[found.uuid].append(worker)
                    files[found.uuid] = found
        if missing := [uuid for uuid in self._wanted if uuid not in files or len(digests[uuid]) > 1]:
            return missing
        self._wanted = files
        self.holders = frozenset(w.id for w in workers if all(w in having for having in self._having.values()))
        return []

    def missed(self, error: ServeError) -> None:
        """Returns if it is worth locating the files again."""
        self._misses += 1
        if self._misses >= _MOST_MISSES or not self._wanted:
            raise error

    async def for_worker(self, worker: Worker, holding: contextlib.ExitStack) -> Sequence[wb.NamedMedia]:
        """Each id's file, with a copy if the worker lacks it. Copies count in the budget until `holding` closes."""
        lacking = [uuid for uuid, having in self._having.items() if worker not in having]
        if not lacking:
            return [*self._wanted.values()]
        if (size := sum(self._wanted[uuid].size for uuid in lacking)) > limits.BODY_BYTES - self._request.ByteSize():
            raise unknown_media(lacking, "the request would be too large with a copy of")
        await holding.enter_context(self._budget.share()).grow(size, _COPY_SECONDS)
        copies = await asyncio.gather(*map(self._copy, lacking))
        return [*(self._wanted | dict(zip(lacking, copies, strict=True))).values()]

    async def _copy(self, uuid: str) -> wb.NamedMedia:
        for worker in self._having[uuid]:
            for found in await worker.find_media(self._question([self._wanted[uuid]], with_data=True), _COPY_SECONDS):
                if found.data:
                    return found
        raise unknown_media([uuid])

    @contextlib.contextmanager
    def giving(self, worker: Worker) -> Iterator[None]:
        """In the block, this worker may give ids new files. However it ends, the others then forget the old ones."""
        try:
            yield
        finally:
            if self._ids.brought:
                self._announcements.append(worker.clean_up.spawn(self._announce(worker)))

    async def _announce(self, giver: Worker) -> None:
        latest = {uuid: wb.NamedMedia(uuid=uuid) for uuid in self._ids.brought}
        found = await giver.find_media(self._question([*latest.values()]), _FIND_SECONDS)
        latest |= {each.uuid: each for each in found}
        request = wb.ForgetMediaRequest(caller=self.caller, cache_salt=self._ids.cache_salt, media=latest.values())
        told = {worker: worker.forget_media(request) for worker in self._workers() if worker is not giver}
        if prompt := [task for worker, task in told.items() if not worker.overdue(time.monotonic())]:
            await asyncio.wait(prompt, timeout=_FIND_SECONDS)

    async def announced(self) -> None:
        """Once this returns, the caller's next request finds the new files."""
        if self._announcements:
            await asyncio.wait(self._announcements)
