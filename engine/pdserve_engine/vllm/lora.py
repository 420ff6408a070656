"""The LoRA adapters that a worker was started with."""

import argparse
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path

from pdserve_engine.envelope import digest
from pdserve_engine.errors import SetupError
from pdserve_engine.vllm.weights import file_digest

_CONFIG = "adapter_config.json"
_WEIGHTS = (".safetensors", ".bin", ".pt", ".tensors")


def _weights(request: LoRARequest) -> str:
    folder = Path(request.lora_path)
    if not (folder / _CONFIG).is_file():
        raise SetupError(f"--lora-modules: {request.lora_name} has no {_CONFIG} in {folder}")
    parts = [str(request.is_3d_lora_weight)]
    for path in sorted(folder.glob("adapter_*")):
        if path.name == _CONFIG or path.suffix in _WEIGHTS:
            parts.append(file_digest(path))
    return digest(" ".join(parts).encode())[:16]


class Adapters:
    """Reads `--lora-modules`. An adapter from the hub is downloaded here."""

    def __init__(self, args: argparse.Namespace) -> None:
        modules = args.lora_modules or []
        if modules and not args.enable_lora:
            raise SetupError("--lora-modules needs --enable-lora")
        names = Counter([*set(args.served_model_name or [args.model]), *(module.name for module in modules)])
        if taken := [name for name, count in names.items() if count > 1 or not name]:
            raise SetupError(f"--lora-modules: give each adapter a name of its own, not {taken[0]!r}")
        self.requests: Mapping[str, LoRARequest] = {
            module.name: LoRARequest(
                module.name, number, get_adapter_absolute_path(module.path), is_3d_lora_weight=module.is_3d_lora_weight
            )
            for number, module in enumerate(modules, 1)
        }
        self.weights: Mapping[str, str] = {name: _weights(request) for name, request in self.requests.items()}
