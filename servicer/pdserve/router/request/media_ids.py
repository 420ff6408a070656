"""Asks the workers which files a caller's media ids name, and tells them when an id has a new file.

Every worker is told, so a lookup asks only a few, however large the fleet is. A router cannot tell or report a worker
that its settings do not name yet, so more are asked unless two besides the holder know the id.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable, Sequence

from pdserve.router.fleet.pool import Pool
from pdserve.router.fleet.worker_client import WorkerClient
from pdserve.runtime import clock
from pdserve_engine.errors import unknown_media
from pdserve_proto.v1 import worker_pb2 as wb

# A worker that has not answered after this long is passed over, if the others know the ids.
_SECOND_OPINION_SECONDS = 1
_WITNESSES, _MOST_OTHERS = 2, 8

_Replies = dict[WorkerClient, wb.FindMediaResponse | None]
_Told = list[tuple[WorkerClient, wb.NamedMedia]]


def _told(replies: _Replies) -> _Told:
    return [(worker, each) for worker, reply in replies.items() if reply for each in reply.told]


class MediaIds:
    """The ids of one caller and salt."""

    def __init__(self, pool: Pool, caller: str, cache_salt: str) -> None:
        self.pool = pool
        self.caller = caller
        self._cache_salt = cache_salt
        config = pool.config
        # A sidecar's decode worker hears nothing from the other sidecars, which all tell the prefill workers.
        self._roles = ("prefill",) if config.sidecar and (config.prefill or config.worker) else ("prefill", "decode")

    def _best_informed(self, workers: Sequence[WorkerClient]) -> list[WorkerClient]:
        """Of each role, the worker that has been told of ids for the longest. It knows all that the others know."""
        by_role = ([worker for worker in workers if worker.role == role] for role in self._roles)
        return [min(each, key=lambda worker: worker.told_since) for each in by_role if each]

    async def ask(
        self,
        worker: WorkerClient,
        media: Iterable[wb.NamedMedia],
        with_data: bool = False,
        seconds: float | None = None,
    ) -> wb.FindMediaResponse | None:
        question = wb.FindMediaRequest(
            caller=self.caller, cache_salt=self._cache_salt, media=media, with_data=with_data
        )
        return await worker.find_media(question, seconds)

    async def locate(self, uuids: Sequence[str]) -> list[wb.NamedMedia]:
        """Each id's digest, size and holder. A silent worker is waited for only if the others do not know them all."""
        wanted, patient = [wb.NamedMedia(uuid=uuid) for uuid in uuids], False
        while True:
            if not await self.pool.holders.partition.rules_out_a_split():
                raise unknown_media(uuids, "silent workers may have replaced")
            workers, now = [each for each in self.pool.workers() if not each.is_reported], clock.now()
            asked = self._best_informed([worker for worker in workers if patient or not worker.overdue(now)])
            seconds = None if patient else _SECOND_OPINION_SECONDS
            replies = await asyncio.gather(*(self.ask(worker, wanted, seconds=seconds) for worker in asked))
            told = await self._with_witnesses(dict(zip(asked, replies, strict=True)), workers)
            if any(worker.is_reported for worker in workers):  # The report has come meanwhile.
                continue
            found = {each.uuid: each for worker, each in told if worker.was_watched_for(each)}
            disputed = {each.uuid for _, each in told if each.digest != found.get(each.uuid, each).digest}
            if not (missing := [uuid for uuid in uuids if uuid not in found or uuid in disputed]):
                return [found[uuid] for uuid in uuids]
            if all(replies) and asked == self._best_informed(workers):
                raise unknown_media(missing)
            patient = True

    async def _with_witnesses(self, replies: _Replies, workers: Sequence[WorkerClient]) -> _Told:
        """All that these replies tell, and what other workers know of the ids that too few of them have."""
        told, now = _told(replies), clock.now()
        witnesses = Counter(
            each.uuid for worker, each in told if each.holder != worker.id and worker.was_watched_for(each)
        )
        doubted = [wb.NamedMedia(uuid=uuid) for uuid in {each.uuid for _, each in told} if witnesses[uuid] < _WITNESSES]
        if not doubted:
            return told
        others = [
            each for each in workers if each not in replies and each.role in self._roles and not each.overdue(now)
        ]
        others = sorted(others, key=lambda worker: worker.told_since)[:_MOST_OTHERS]
        more = await asyncio.gather(*(self.ask(worker, doubted, seconds=_SECOND_OPINION_SECONDS) for worker in others))
        return [*_told(dict(zip(others, more, strict=True))), *told]

    def announce(self, media: Iterable[wb.NamedMedia]) -> asyncio.Task[bool]:
        request = wb.ForgetMediaRequest(caller=self.caller, cache_salt=self._cache_salt, media=media)
        return self.pool.holders.tell(request)
