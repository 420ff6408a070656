"""Keeps an open request's prompts for a resume: in memory, or in a file once they would hold back new requests."""

import asyncio
import contextlib
import itertools
import logging
import os
import tempfile
from collections.abc import Sequence
from typing import IO

from pdserve.router.request.body_budget import Share, is_counted
from pdserve_engine.errors import ServeError
from pdserve_engine.process.tasks import Background
from pdserve_proto.v1 import inference_pb2 as pb

logger = logging.getLogger(__name__)

# The files may take this many times `--body-budget`.
_DISK_FACTOR = 32


class Disk:
    """The room for all of a router's files. They have no name, so they are gone when the router is."""

    def __init__(self, budget_bytes: int) -> None:
        self.used = 0
        self._size = _DISK_FACTOR * budget_bytes
        self._failing = False

    async def write(self, requests: Sequence[pb.GenerateRequest], owning: contextlib.ExitStack) -> "_File | None":
        """The file lasts until `owning` is closed. Returns None if there is no room for it."""
        ends = list(itertools.accumulate(request.ByteSize() for request in requests))
        if self.used + ends[-1] > self._size:
            return None
        try:
            with contextlib.ExitStack() as writing:
                self._take(ends[-1])
                writing.callback(self._take, -ends[-1])
                file = writing.enter_context(tempfile.TemporaryFile())
                await asyncio.to_thread(_write, file, requests)
                owning.push(writing.pop_all())
        except OSError as error:
            if not self._failing:
                logger.warning("requests stay in memory, since $TMPDIR cannot take them", extra={"cause": str(error)})
            self._failing = True
            return None
        self._failing = False
        return _File(file, [0, *ends])

    def _take(self, size: int) -> None:
        self.used += size


def _write(file: IO[bytes], requests: Sequence[pb.GenerateRequest]) -> None:
    file.writelines(request.SerializeToString() for request in requests)
    file.flush()


class _File:
    def __init__(self, file: IO[bytes], offsets: Sequence[int]) -> None:
        self._file = file
        self._offsets = offsets

    async def read(self, number: int) -> pb.GenerateRequest:
        start, end = self._offsets[number : number + 2]
        return pb.GenerateRequest.FromString(await asyncio.to_thread(os.pread, self._file.fileno(), end - start, start))


async def wait_for_budget(requests: list[pb.GenerateRequest], share: Share, disk: Disk, seconds: float) -> None:
    """Keeps a request in a file until the budget has room for it. Nothing but the list may refer to the request."""
    if not is_counted(size := requests[0].ByteSize()):
        return
    with contextlib.suppress(ServeError):
        return await share.grow(size, seconds=0)
    with contextlib.ExitStack() as owning:
        if not (file := await disk.write(requests, owning)):
            return await share.grow(size, seconds=0)
        requests.clear()
        await share.grow(size, seconds)
        requests.append(await file.read(0))


def _head(request: pb.GenerateRequest) -> pb.GenerateRequest:
    head = pb.GenerateRequest(request_id=request.request_id, model=request.model, priority=request.priority)
    head.whole, head.prompt_cache_key = request.whole, request.prompt_cache_key
    if request.sampling.HasField("n"):
        head.sampling.n = request.sampling.n
    return head


class Bodies:
    """One request's prompts. Only a call to a worker needs one whole, and nothing else may keep it."""

    def __init__(self, requests: list[pb.GenerateRequest], share: Share | None, disk: Disk) -> None:
        """Takes the requests out of the list, so that the list does not keep them in memory."""
        self._whole, self._share = requests[:], share if share and share.size else None
        requests.clear()
        self.heads = [*map(_head, self._whole)] if self._share else self._whole
        """Of each prompt, at least the fields that the router goes by."""
        self._unsent = set(range(len(self.heads)))
        self._disk = disk
        self._file: _File | None = None
        self._owning = contextlib.ExitStack()
        self._writing = Background()

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, *_: object) -> None:
        with self._owning:
            await self._writing.close()

    async def whole(self, number: int) -> pb.GenerateRequest:
        return await self._file.read(number) if self._file else self._whole[number]

    def sent(self, number: int) -> None:
        """That prompt's answer is under way or over, so only a resume would need it."""
        if self._share and number in self._unsent:
            self._unsent.remove(number)
            if not (self._unsent or self._share.keep()):
                self._writing.spawn(self._put_away(self._share))

    async def _put_away(self, share: Share) -> None:
        if file := await self._disk.write(self._whole, self._owning):
            self._file, self._whole = file, []
            share.shrink(0)
