"""A worker's LoRA adapters, as vLLM's requests for them."""

import argparse
import asyncio
import contextlib
import itertools
import os
import shutil
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from pdserve_engine.envelope import digest
from pdserve_engine.errors import Kind, ServeError, SetupError, invalid
from pdserve_engine.types import Adapter, AdapterFiles
from pdserve_engine.vllm.weights import file_digest

_CONFIG = "adapter_config.json"
_WEIGHTS = (".safetensors", ".bin", ".pt", ".tensors")


def _folder(files: AdapterFiles) -> Path:
    """The folder with an adapter's files. An adapter from the hub is downloaded first."""
    if not ((folder := Path(get_adapter_absolute_path(files.path))) / _CONFIG).is_file():
        raise invalid(f"{files.name} has no {_CONFIG} in {folder}", "lora_path")
    return folder


def _parts(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("adapter_*")) if path.name == _CONFIG or path.suffix in _WEIGHTS]


def listed(args: argparse.Namespace) -> list[AdapterFiles]:
    """Reads and checks `--lora-modules`."""
    modules = args.lora_modules or []
    if modules and not args.enable_lora:
        raise SetupError("--lora-modules needs --enable-lora")
    names = Counter([*set(args.served_model_name or [args.model]), *(module.name for module in modules)])
    if taken := [name for name, count in names.items() if count > 1 or not name]:
        raise SetupError(f"--lora-modules: give each adapter a name of its own, not {taken[0]!r}")
    found = [AdapterFiles(module.name, module.path, module.is_3d_lora_weight) for module in modules]
    try:
        return [AdapterFiles(each.name, str(_folder(each)), each.is_3d) for each in found]
    except ServeError as error:
        raise SetupError(f"--lora-modules: {error.message}") from None


def _copy(folder: Path, owning: contextlib.ExitStack) -> Path:
    """The copies have no names but links in the new folder, so their space is freed even if the worker is killed."""
    links = Path(owning.enter_context(tempfile.TemporaryDirectory(prefix="pdserve-adapter-")))
    for path in _parts(folder):
        with path.open("rb") as original:
            shutil.copyfileobj(original, copy := owning.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
        copy.flush()
        (links / path.name).symlink_to(f"/proc/{os.getpid()}/fd/{copy.fileno()}")
    return links


@dataclass
class _Held:
    request: LoRARequest
    copies: contextlib.ExitStack


class Adapters:
    """vLLM reads an adapter's files again whenever it has evicted it. So it reads our copies, which never change."""

    def __init__(self, llm: AsyncLLM) -> None:
        self.jobs: Counter[Adapter | None] = Counter()
        """The jobs that are using each adapter."""
        parallel = llm.vllm_config.parallel_config
        self._llm = llm
        # The ranks on other hosts could not read this host's copies.
        self._on_one_host = (
            parallel.nnodes == 1
            and parallel.data_parallel_size_local == parallel.data_parallel_size
            and "ray" not in (parallel.distributed_executor_backend, parallel.data_parallel_backend)
        )
        self._held: dict[Adapter, _Held] = {}
        self._names: set[str] = set()
        self._numbers = itertools.count(1)

    def request(self, adapter: Adapter | None) -> LoRARequest | None:
        if adapter and adapter not in self._held:
            raise ServeError(Kind.MODEL_NOT_FOUND, f"the adapter {adapter.name!r} was replaced or unloaded", "model")
        return self._held[adapter].request if adapter else None

    async def load(self, files: AdapterFiles) -> Adapter:
        if not self._llm.vllm_config.lora_config:
            raise invalid("the worker was started without --enable-lora")
        with contextlib.ExitStack() as copies:
            adapter, folder = await asyncio.to_thread(self._read, files, copies)
            if adapter not in self._held:
                self._held[adapter] = _Held(await self._add(adapter, folder, files.is_3d), copies.pop_all())
        return adapter

    def _read(self, files: AdapterFiles, copies: contextlib.ExitStack) -> tuple[Adapter, Path]:
        try:
            folder = _copy(_folder(files), copies) if self._on_one_host else _folder(files)
            parts = [str(files.is_3d), *map(file_digest, _parts(folder))]
        except (OSError, ValueError) as error:
            raise invalid(f"cannot read or copy {files.name}: {error}", "lora_path") from None
        return Adapter(files.name, digest(" ".join(parts).encode())[:16]), folder

    async def _add(self, adapter: Adapter, folder: Path, is_3d: bool) -> LoRARequest:
        if any(
            held.request.lora_path == str(folder) and each.name == adapter.name for each, held in self._held.items()
        ):
            raise invalid("a worker that spans hosts needs new weights in a new folder", "lora_path")
        # vLLM tells adapters apart by their names, in a batch and in its prefix cache.
        name = f"{adapter.name}@{adapter.weights}" if adapter.name in self._names else adapter.name
        request = LoRARequest(name, next(self._numbers), str(folder), is_3d_lora_weight=is_3d)
        try:
            await self._llm.add_lora(request)
        except EngineDeadError:
            raise
        except Exception as error:  # The engine's failures arrive as plain exceptions.
            raise invalid(f"cannot load the adapter {adapter.name}: {error}", "lora_path") from error
        self._names.add(adapter.name)
        return request

    async def drop(self, adapter: Adapter) -> bool:
        if self.jobs[adapter]:
            return False
        del self.jobs[adapter]
        with (held := self._held.pop(adapter)).copies:
            await self._llm.remove_lora(held.request.lora_int_id)
        return True

    def close(self) -> None:
        for held in self._held.values():
            held.copies.close()
