"""The disk tier, as one of vLLM's secondary tiers. vLLM's own has no limit on its size, and checks nothing."""

import dataclasses
import functools
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.kv_offload.base import LookupResult, Medium, OffloadPolicy, RequestOffloadingContext
from vllm.v1.kv_offload.tiering.base import JobResult, SecondaryTierManager

from pdserve_engine.folder import Folder
from pdserve_engine.process.threads import Threads
from pdserve_engine.vllm.compat import releases

# The key in kv_transfer_params under which a check names its prompt. Its files go by that name and not by their hashes,
# so that a second request with other hashes can find them only here.
ALIAS = "pdserve_alias"

_READERS, _WRITERS = 8, 4
# A chunk cannot leave RAM until it has been written, so only this share of the RAM may wait for the disk.
_WAITING_SHARE = 0.5
# A prompt's chunks are of no use without its first ones, so each token makes a chunk count as this much older.
_TOKEN_SECONDS = 1e-6
_GROUP_BYTES = 4


@dataclass
class _Request:
    began: float = field(default_factory=time.time)
    found: dict[bytes, bool | None] = field(default_factory=dict)
    """Whether each chunk is on disk. None while that is being looked up."""


@dataclass(eq=False)
class _Job:
    transfer: Any
    parts: Sequence[Future[list[bytes]]]
    """Each thread's part of the transfer, which gives the keys that it has loaded or written."""


class DiskTier(SecondaryTierManager):  # type: ignore[misc]
    medium = Medium.STORAGE

    def __init__(self, *, folder: Sequence[Any], **given: Any) -> None:
        super().__init__(**given)
        path, size, namespace = folder
        config = given["offloading_spec"].config
        sizes = (config.parallel.tp_size, config.parallel.pp_size, config.parallel.pcp_size, config.parallel.dcp_size)
        layout = (config.groups, config.cache, config.kv_cache_layout, config.replicated_layout, self.block_size_bytes)
        self.folder = Folder(path, size, repr((namespace, sizes, layout)))
        self.id = self.folder.prepare()
        self.__readers, self.__writers = Threads(_READERS, "kv-read"), Threads(_WRITERS, "kv-write")
        self.__requests: dict[str, _Request] = {}
        self.__wanted: dict[str, tuple[Any, list[bytes]]] = {}
        self.__jobs: list[_Job] = []
        self.__waiting_chunks = 0
        self.__used: deque[int] = deque([self.folder.used()], maxlen=1)

    def used_bytes(self) -> int:
        """The folder's bytes as of the previous call, since reading the count may block."""
        if not self.__readers.is_stuck():
            self.__readers.submit(lambda: self.__used.append(self.folder.used()))
        return self.__used[0]

    def clear(self) -> Future[bool]:
        """Empties this rank's folder. The worker's own process empties only the one on its first host."""
        return self.__writers.submit(self.folder.clear)

    def on_new_request(self, req_context: Any) -> Any:
        """Asks for all of a request's chunks and not only the new ones, so that those in use are never evicted."""
        self.__requests[req_context.req_id] = _Request()
        usual = super().on_new_request(req_context) or RequestOffloadingContext()
        return dataclasses.replace(usual, policy=OffloadPolicy.REQUEST_LEVEL)

    def on_request_finished(self, req_context: Any) -> None:
        self.__requests.pop(req_context.req_id, None)
        self.__wanted.pop(req_context.req_id, None)

    def lookup(self, key: bytes, req_context: Any) -> Any:
        found = self.__requests[req_context.req_id].found
        if key not in found:
            if self.__readers.is_stuck():
                return LookupResult.MISS
            found[key] = None
            self.__wanted.setdefault(req_context.req_id, (req_context, []))[1].append(key)
        return {None: LookupResult.RETRY, True: LookupResult.HIT, False: LookupResult.MISS}[found[key]]

    def on_schedule_end(self, context: Any) -> None:
        def look_up(found: dict[bytes, bool | None], names: dict[bytes, bytes]) -> None:
            found.update({key: self.folder.has(name) for key, name in names.items()})

        for request_id, (req_context, keys) in self.__wanted.items():
            names = {key: _name(key, req_context) for key in keys}
            self.__readers.submit(functools.partial(look_up, self.__requests[request_id].found, names))
        self.__wanted.clear()

    def submit_load(self, job_metadata: Any) -> None:
        if releases.installed().lazy_promotions and not job_metadata.materialize():
            self.__jobs.append(_Job(job_metadata, ()))
            return
        self.__start(job_metadata, self.__readers, lambda name, chunk, _: self.folder.read_into(name, chunk))

    def submit_store(self, job_metadata: Any) -> None:
        def store(name: bytes, chunk: memoryview, used_at: float) -> bool:
            return not self.folder.touch(name, used_at) and self.folder.write(name, chunk, used_at)

        if self.__writers.is_stuck() or self.__waiting_chunks > _WAITING_SHARE * len(self._primary_kv_view):
            self.__jobs.append(_Job(job_metadata, ()))
            return
        self.__waiting_chunks += len(job_metadata.keys)
        self.__start(job_metadata, self.__writers, store)

    def __start(self, transfer: Any, threads: Threads, move: Callable[[bytes, memoryview, float], bool]) -> None:
        context, size, memory = transfer.req_context, self.block_size_bytes, self._primary_kv_view
        began = self.__requests.get(context.req_id, _Request()).began
        chunks = [
            (context.get_offload_key_position(key) or 0, key, _name(key, context), int(row))
            for key, row in zip(transfer.keys, transfer.chunk_ids, strict=True)
        ]
        chunks.sort()

        def move_some(first: int) -> list[bytes]:
            moved = []
            with memory.cast("B") as flat:
                for position, key, name, row in chunks[first :: threads.count]:
                    if move(name, flat[row * size : (row + 1) * size], began - position * _TOKEN_SECONDS):
                        moved.append(key)
                    threads.note_progress()
            return moved

        firsts = range(max(1, min(threads.count, len(chunks))))
        self.__jobs.append(_Job(transfer, [threads.submit(functools.partial(move_some, first)) for first in firsts]))

    def get_finished_jobs(self) -> Iterator[Any]:
        ended = [job for job in self.__jobs if all(part.done() for part in job.parts)]
        self.__jobs = [job for job in self.__jobs if job not in ended]
        return iter(list(map(self.__result, ended)))

    def __result(self, job: _Job) -> Any:
        transfer, moved = job.transfer, [key for part in job.parts for key in part.result()]
        if not job.parts:
            return JobResult(transfer.job_id, False)
        figures = {
            "transfer_time": time.monotonic() - transfer.submit_time,
            "transfer_bytes": len(moved) * self.block_size_bytes,
        }
        if not transfer.is_promotion:
            self.__waiting_chunks -= len(transfer.keys)
            return JobResult(transfer.job_id, True, **figures)
        if failed := set(transfer.keys) - set(moved):
            for request in self.__requests.values():
                request.found.update(dict.fromkeys(failed & request.found.keys(), False))
        return JobResult(transfer.job_id, not failed, moved if failed else None, **figures)

    def drain_jobs(self) -> None:
        self.settle(None)

    def settle(self, seconds: float | None) -> bool:
        """Returns whether all transfers have ended within this time, so that `drain_jobs` will not block."""
        return not wait([part for job in self.__jobs for part in job.parts], seconds).not_done


def _name(key: bytes, context: Any) -> bytes:
    if alias := (context.kv_transfer_params or {}).get(ALIAS):
        return f"{alias} {context.get_offload_key_position(key)} ".encode() + key[-_GROUP_BYTES:]
    return key
