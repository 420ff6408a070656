"""A worker's LoRA adapters: the weights that each name stands for, and the others that answers may still need."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from pdserve.contract.adapters import KEPT_SECONDS, is_later
from pdserve.runtime import clock
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_engine.protocol import Generator
from pdserve_engine.types import Adapter, AdapterFiles
from pdserve_proto.v1 import worker_pb2 as wb

logger = logging.getLogger(__name__)

_LOOKS = 6


class Adapters:
    def __init__(self, engine: Generator, on_change: Callable[[], None]) -> None:
        self.current = dict(engine.facts.adapters)
        """The digest of the weights that each name stands for."""
        self.changes = 1
        self._engine = engine
        self._on_change = on_change
        self._used_at = {Adapter(*each): clock.now() for each in self.current.items()}
        """When each adapter that the engine has was last used."""
        self._records: dict[str, wb.AdapterRecord] = {}
        self._changing = asyncio.Lock()

    def state(self) -> wb.AdapterState:
        held = [wb.AdapterRecord(name=each.name, weights=each.weights) for each in self._used_at]
        return wb.AdapterState(changes=self.changes, adapters=self.current, held=held, records=self._records.values())

    def resolve(self, model: str, weights: str = "") -> Adapter | None:
        """The one place where a worker resolves a model's name. None stands for the base model."""
        if weights := weights or self.current.get(model, ""):
            if self.use(adapter := Adapter(model, weights)):
                return adapter
        elif not model or model in self._engine.facts.model_names:
            return None
        raise ServeError(Kind.MODEL_NOT_FOUND, f"the model {model!r} does not exist", "model")

    def use(self, adapter: Adapter) -> bool:
        """Returns whether the engine has these weights, which it then keeps for a while."""
        if has := adapter in self._used_at:
            self._used_at[adapter] = clock.now()
        return has

    async def hold(self, record: wb.AdapterRecord) -> str:
        """Loads the record's weights unless the engine has them, and returns their digest."""
        if self.use(Adapter(record.name, record.weights)):
            return record.weights
        if not record.name or record.name in self._engine.facts.model_names:
            raise invalid(f"give the adapter a name of its own, not {record.name!r}", "lora_name")
        if not record.path:
            raise invalid("this worker does not have those weights", "lora_path")
        # A load that its caller gave up half way would leave the engine with weights that nobody drops.
        loaded = await asyncio.shield(self._load(AdapterFiles(record.name, record.path, record.is_3d_lora_weight)))
        if record.weights not in ("", loaded.weights):
            raise invalid(f"{record.path!r} no longer holds the weights that were loaded from it", "lora_path")
        return loaded.weights

    async def _load(self, files: AdapterFiles) -> Adapter:
        async with self._changing:
            adapter = await self._engine.load_adapter(files)
            self._used_at[adapter] = clock.now()
        self._changed()
        return adapter

    async def set(self, record: wb.AdapterRecord) -> None:
        if record.weights and is_later(record, self._records.get(record.name)):
            await self.hold(record)
        if is_later(record, self._records.get(record.name)):
            self._records[record.name] = record
            self.use(Adapter(record.name, self.current.pop(record.name, "")))
            if record.weights:
                self.current[record.name] = record.weights
            logger.info("adapter set", extra={"adapter": record.name, "weights": record.weights or "none"})
            self._changed()

    def _changed(self) -> None:
        self.changes += 1
        self._on_change()

    async def drop_unused(self) -> None:
        """Keeps dropping the weights that no name stands for, once no answer has used them for a while."""
        while True:
            await asyncio.sleep(KEPT_SECONDS / _LOOKS)
            with contextlib.suppress(ServeError):  # The engine has died, and the worker is about to exit.
                async with self._changing:
                    for adapter in list(self._used_at):
                        await self._drop_if_unused(adapter)

    async def _drop_if_unused(self, adapter: Adapter) -> None:
        if self.current.get(adapter.name) != adapter.weights and clock.now() - self._used_at[adapter] > KEPT_SECONDS:
            del self._used_at[adapter]
            if await self._engine.drop_adapter(adapter):
                self._changed()
            else:
                self._used_at[adapter] = clock.now()
