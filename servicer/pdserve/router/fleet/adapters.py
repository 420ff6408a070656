"""Loads and unloads LoRA adapters on a whole fleet.

Each change is a record with a version. Workers keep the records and show them in their statuses, and every router gives
each worker those that it lacks. So a change outlasts any restarts that leave one router or one worker running.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterable

from pdserve.contract.adapters import KEPT_SECONDS, is_later
from pdserve.router.fleet.pool import Pool
from pdserve.router.fleet.worker_client import WorkerClient
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_engine.process.tasks import Background, together
from pdserve_proto.v1 import worker_pb2 as wb

logger = logging.getLogger(__name__)

# A worker is asked this often, within the time that it keeps unused weights, to keep those that are in use.
_ROUNDS = 6
_LONGEST_PAUSE_SECONDS = 600
_COMMITS = 3


class Adapters:
    def __init__(self, pool: Pool, in_use: Callable[[], set[tuple[str, str]]]) -> None:
        """`in_use` gives the name and the digest of the weights that open answers use."""
        self._pool = pool
        self._in_use = in_use
        self._changing = asyncio.Lock()
        self._coming: set[tuple[str, str]] = set()
        """The weights that some workers hold for a load that others have not finished."""

    async def load(self, record: wb.AdapterRecord, in_place: bool) -> None:
        """Every worker holds the weights before any request gets them. If one cannot, nothing changes."""
        async with self._changing:
            asked, name = record.model, record.name
            if (owner := self._base_of(name)) and not in_place:
                raise invalid(f"the adapter {name!r} is loaded already: set load_inplace to replace it", "lora_name")
            if any(name in worker.info.model_names for worker in self._pool.workers()):
                raise invalid(f"give the adapter a name of its own, not {name!r}", "lora_name")
            base = self._pool.own_name(asked or owner)
            record.model = self._base_of(base) or base
            if owner not in ("", record.model) and record.model:
                raise invalid(f"the adapter {name!r} belongs to {owner!r}: unload it first", "base_model_name")
            if not (workers := self._workers(record.model)):
                kind = Kind.MODEL_NOT_FOUND if asked else Kind.UNAVAILABLE
                raise ServeError(kind, f"no worker serves {asked or 'a model'!r}", "base_model_name")
            try:
                digests = set(await together([self._hold(worker, record) for worker in workers])) - {""}
            finally:
                self._coming.clear()
            if not digests:
                raise ServeError(Kind.UNAVAILABLE, "every worker was lost while it loaded the adapter")
            if len(digests) > 1:
                raise invalid(f"the workers have different files at {record.path!r}", "lora_path")
            record.weights = digests.pop()
            await self._commit(record)

    async def unload(self, name: str) -> None:
        async with self._changing:
            if not (model := self._base_of(name)):
                raise ServeError(Kind.MODEL_NOT_FOUND, f"the adapter {name!r} does not exist", "lora_name")
            await self._commit(wb.AdapterRecord(name=name, model=model))

    def _base_of(self, name: str) -> str:
        """The base model of the adapter with this name. Empty if there is no such adapter."""
        if record := self._pool.adapter_records.get(name):
            return record.model if record.weights else ""
        return next((each.info.model_names[0] for each in self._pool.workers() if each.weights(name)), "")

    def _workers(self, model: str) -> list[WorkerClient]:
        return [each for each in self._pool.workers() if each.serving and each.info.model_names[0] == model]

    async def _hold(self, worker: WorkerClient, record: wb.AdapterRecord) -> str:
        """A worker that is lost meanwhile gives no digest. It gets the adapter when it is back."""
        try:
            self._coming.add((record.name, weights := await self._call(worker, record, named=False)))
        except ServeError as error:
            if worker.lost.is_set():
                return ""
            raise ServeError(error.kind, f"{worker.address}: {error.message}", error.param) from None
        return weights

    async def _call(self, worker: WorkerClient, record: wb.AdapterRecord, named: bool) -> str:
        response = await worker.give_adapter(record, named)
        if worker.update_adapters(response.state):
            self._pool.regroup()
        return response.weights

    async def _commit(self, record: wb.AdapterRecord) -> None:
        """The workers' replies may show a later record from another router, which this one then has to follow."""
        records, name = self._pool.adapter_records, record.name
        for _ in range(_COMMITS):
            record.version = 1 + (records[name].version if name in records else 0)
            records[name] = record
            self._pool.regroup()
            await together([self._give(worker, [record]) for worker in self._workers(record.model)])
            if records[name].weights == record.weights:
                fields = {"adapter": name, "model": record.model, "path": record.path, "weights": record.weights}
                logger.info("an adapter was loaded" if record.weights else "an adapter was unloaded", extra=fields)
                return
        raise ServeError(Kind.UNAVAILABLE, f"other routers keep changing the adapter {name!r}")

    async def _give(self, worker: WorkerClient, records: Iterable[wb.AdapterRecord]) -> None:
        for record in records:
            try:
                await self._call(worker, record, named=True)
            except ServeError as error:
                if worker.failing_adapters.get(record.name) != error.message and not worker.lost.is_set():
                    fields = {"address": worker.address, "adapter": record.name, "cause": error.message}
                    logger.warning("a worker cannot load an adapter", extra=fields)
                worker.failing_adapters[record.name] = error.message

    def _lacking(self, worker: WorkerClient) -> list[wb.AdapterRecord]:
        own, model = {each.name: each for each in worker.adapter_state.records}, worker.info.model_names[0]
        return [r for r in self._pool.adapter_records.values() if r.model == model and is_later(r, own.get(r.name))]

    async def _catch_up(self, worker: WorkerClient) -> None:
        """A try reads all of an adapter's files, so failures are tried ever more rarely."""
        pause = KEPT_SECONDS / _ROUNDS
        while worker.serving and (records := self._lacking(worker)):
            await self._give(worker, records)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    while worker.serving and self._lacking(worker) == records:
                        await self._pool.next_change().wait()
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def run(self) -> None:
        """Brings each worker that joins up to date, and keeps the weights that a resume may need."""
        catching_up: dict[WorkerClient, asyncio.Task[None]] = {}
        async with Background() as tasks:
            tasks.spawn(self._keep_in_use(tasks))
            while True:
                catching_up = {worker: task for worker, task in catching_up.items() if not task.done()}
                for worker in self._pool.workers() if self._pool.adapter_records else ():
                    lacking = {record.name for record in self._lacking(worker)}
                    worker.failing_adapters = {n: why for n, why in worker.failing_adapters.items() if n in lacking}
                    if lacking and worker not in catching_up:
                        catching_up[worker] = tasks.spawn(self._catch_up(worker))
                await self._pool.next_change().wait()

    async def _keep_in_use(self, tasks: Background) -> None:
        async def keep(worker: WorkerClient, name: str, weights: str) -> None:
            with contextlib.suppress(ServeError):
                await self._call(worker, wb.AdapterRecord(name=name, weights=weights), named=False)

        while True:
            await asyncio.sleep(KEPT_SECONDS / _ROUNDS)
            needed = self._in_use() | self._coming
            for worker in self._pool.workers():
                for name, weights in (needed & worker.held_adapters) - worker.info.adapters.items():
                    tasks.spawn(keep(worker, name, weights))
