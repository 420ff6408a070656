"""The media files that one request owns while it is open, and the ids that it gives new files."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence

from pdserve.router.fleet.worker_client import WorkerClient
from pdserve.router.request.media_copies import Copies, Copy
from pdserve.router.request.media_ids import MediaIds
from pdserve.router.scheduling.token_estimate import PromptMediaIds
from pdserve_engine import limits
from pdserve_engine.errors import unknown_media
from pdserve_engine.process.tasks import Background, together
from pdserve_proto.v1 import worker_pb2 as wb


class OwnedMedia:
    """Within `owned`, a request has a copy of each file that it names by id, and so cannot fail for an id."""

    def __init__(self, ids: PromptMediaIds, fleet: MediaIds, copies: Copies, streamed: bool) -> None:
        self.holders: frozenset[str] = frozenset()
        """The worker that has the most of the files, if there is one."""
        self._ids = ids
        self._fleet = fleet
        self._copies = copies
        self._streamed = streamed
        self._owning = contextlib.ExitStack()
        self._copying = Background()
        self._owned: dict[str, Copy] = {}
        self._named: Sequence[wb.NamedMedia] = ()
        self._fetched: list[wb.NamedMedia] = []
        self._was_evicted = self._reached_a_worker = False
        self._notice: asyncio.Task[bool] | None = None

    @contextlib.asynccontextmanager
    async def owned(self, wait_seconds: float) -> AsyncIterator[None]:
        """Once the block has ended, no router finds an older file for the ids that the request has brought."""
        task = asyncio.current_task()
        try:
            with self._owning:
                async with self._copying:
                    if self._ids.named:
                        await self._own_named(wait_seconds)
                    yield
        finally:
            self._owned.clear()
            if self._reached_a_worker:
                self._announce({})
            if self._notice and not (task and task.cancelling()):
                await asyncio.wait([self._notice])
        if self._notice and not await asyncio.shield(self._notice):
            await self._fleet.pool.holders.until_heard(wait_seconds)

    async def _own_named(self, wait_seconds: float) -> None:
        self._named = named = await self._fleet.locate(self._ids.named)
        held: Counter[str] = Counter()
        for each in named:
            held[each.holder] += each.size
        limits.at_most(held.total(), limits.MEDIA_BYTES, "the size in bytes of the media named by id", "messages")
        sizes = {each.digest: each.size for each in named}
        self._owned = await self._copies.wait_and_own(self._fleet.caller, sizes, self._owning, wait_seconds)
        holders = [worker for worker in self._fleet.pool.workers() if worker.id in held]
        found = await together([self._copy(w, [each for each in named if each.holder == w.id]) for w in holders])
        current = {each.uuid for media in found for each in media if each.current and self._owned[each.digest].file}
        if missing := [uuid for uuid in self._ids.named if uuid not in current]:
            raise unknown_media(missing)
        self._was_evicted = any(not each.size for media in found for each in media)
        self.holders = frozenset(holder for holder, _ in held.most_common(1))

    async def _copy(self, holder: WorkerClient, wanted: Sequence[wb.NamedMedia]) -> Sequence[wb.NamedMedia]:
        """Fetches the files that the router lacks, and returns what the holder says of them all.

        It waits for a silent worker until that is lost.
        """
        async with contextlib.AsyncExitStack() as turns:
            for digest in sorted({each.digest for each in wanted}):
                if not self._owned[digest].file:
                    await turns.enter_async_context(self._owned[digest].fetching)
            lacking = [each for each in wanted if not self._owned[each.digest].file]
            questions = [(lacking, True), ([each for each in wanted if self._owned[each.digest].file], False)]
            replies = await together([self._fleet.ask(holder, *question) for question in questions if question[0]])
            found = [each for reply in replies if reply for each in reply.media]
            for each in found:
                self._owned[each.digest].fill(each)
        return found

    def for_worker(self, worker: WorkerClient, all_copies: bool) -> list[wb.NamedMedia]:
        """The request's files, with a copy of each that the worker may lack, or with `all_copies` of every one."""
        self._reached_a_worker = True
        media = []
        for each in (*self._named, *self._fetched):
            if file := self._owned[each.digest].file:
                media.append(sent := wb.NamedMedia(uuid=each.uuid, digest=each.digest))
                if each.holder != worker.id or self._was_evicted or all_copies:
                    sent.MergeFrom(file)
        return media

    def rendered(self, worker: WorkerClient, media: Sequence[wb.NamedMedia]) -> None:
        """Takes a worker's report of the files that it has given ids, and of those that it has fetched."""
        if given := {each.uuid: each for each in media if each.uuid}:
            for each in given.values():
                each.holder = worker.id
            self._announce(given)
        # A URL may have changed or expired by the time of a resume. An answer that is not streamed then starts over.
        if self._streamed and (fetched := [wb.NamedMedia(digest=each.digest) for each in media if self._own(each)]):
            self._fetched += fetched
            self._copying.spawn(self._copy(worker, fetched))

    def _own(self, file: wb.NamedMedia) -> bool:
        room = min(self._copies.spare, limits.MEDIA_BYTES - sum(copy.size for copy in self._owned.values()))
        if taken := not file.uuid and file.digest not in self._owned and file.size <= room:
            copy = self._copies.own(self._fleet.caller, file.digest, file.size)
            self._owned[file.digest] = self._owning.enter_context(copy)
        return taken

    def _announce(self, given: Mapping[str, wb.NamedMedia]) -> None:
        """Only the first call counts: by a later attempt, another request may have given the ids newer files.

        An id that was brought and not given loses its old file, since the caller may take it for given.
        """
        if self._notice is None and (given or self._ids.brought):
            latest = {**{uuid: wb.NamedMedia(uuid=uuid) for uuid in self._ids.brought}, **given}
            self._notice = self._fleet.announce(latest.values())
