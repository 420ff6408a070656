"""How `pdserve up` shares one machine between two workers."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pdserve_engine.errors import SetupError

CPU_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Takes pictures and video, is openly licensed, and fits twice on one 24 GB card.
GPU_MODEL = "Qwen/Qwen3-VL-2B-Instruct"

_MODEL_FLAGS = {
    # At its own default size, one picture takes minutes on a small CPU.
    ("cpu", CPU_MODEL): ["--mm-processor-kwargs", '{"size": {"longest_edge": 512}}'],
    # Its own context length would not fit in half a card.
    ("cuda", GPU_MODEL): ["--max-model-len", "16384"],
}
_SHARED_MEMORY = 0.9


@dataclass(frozen=True)
class Layout:
    model: str
    flags: Sequence[str]
    environments: Mapping[str, Mapping[str, str]] = field(default_factory=lambda: {"prefill": {}, "decode": {}})
    in_turn: bool = False
    """Two engines that profile one GPU at once misjudge its free memory."""


def plan(model: str, flags: Sequence[str], device: str, gpus: Sequence[str]) -> Layout:
    """The user's flags come last, so they win."""
    model = model or (CPU_MODEL if device == "cpu" else GPU_MODEL)
    flags = [*_MODEL_FLAGS.get((device, model), ()), *flags]
    if device == "cpu":
        return Layout(model, flags)
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name, short in (("tensor", "-tp"), ("data", "-dp"), ("pipeline", "-pp")):
        parser.add_argument(f"--{name}-parallel-size", f"--{name}_parallel_size", short, type=int, default=1)
    try:
        sizes = parser.parse_known_args(flags)[0]
    except argparse.ArgumentError as error:
        raise SetupError(str(error)) from None
    each = sizes.tensor_parallel_size * sizes.data_parallel_size * sizes.pipeline_parallel_size
    if len(gpus) < each:
        raise SetupError(f"a worker needs {each} GPUs and {len(gpus)} are visible: lower the parallel sizes")
    shared = len(gpus) < 2 * each
    shares = {"prefill": gpus[:each], "decode": gpus[:each] if shared else gpus[each : 2 * each]}
    environments = {role: {"CUDA_VISIBLE_DEVICES": ",".join(share)} for role, share in shares.items()}
    if shared:
        flags = ["--gpu-memory-utilization", str(_SHARED_MEMORY / 2), *flags]
    return Layout(model, flags, environments, in_turn=shared)
