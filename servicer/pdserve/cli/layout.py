"""How `pdserve up` shares one machine between two workers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pdserve_engine.errors import SetupError
from pdserve_engine.vllm.demand import Demand

CPU_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Takes pictures and video, is openly licensed, and fits twice on one 24 GB card.
GPU_MODEL = "Qwen/Qwen3-VL-2B-Instruct"

_MODEL_SETTINGS = {
    # At its own default size, one picture takes minutes on a small CPU.
    ("cpu", CPU_MODEL): {"mm_processor_kwargs": '{"size": {"longest_edge": 512}}'},
    # Its own context length would not fit in half a card.
    ("cuda", GPU_MODEL): {"max_model_len": "16384"},
}
_USUAL_SHARE, _LARGEST_SHARE = 0.45, 0.48


@dataclass(frozen=True)
class Layout:
    """What `up` gives its workers."""

    model: str
    flags: Sequence[str]
    """They go before the user's own."""
    environments: Mapping[str, Mapping[str, str]] = field(default_factory=lambda: {"prefill": {}, "decode": {}})
    in_turn: bool = False
    """Two engines that profile one GPU at once misjudge its free memory."""


def _flags(settings: Mapping[str, str], demand: Demand) -> list[str]:
    """Only what the user has not set becomes a flag."""
    unset = [name for name in settings if name not in demand.given]
    return [word for name in unset for word in (f"--{name.replace('_', '-')}", settings[name])]


def plan(model: str, demand: Demand, device: str, gpus: Sequence[str]) -> Layout:
    model = model or (CPU_MODEL if device == "cpu" else GPU_MODEL)
    settings = _MODEL_SETTINGS.get((device, model), {})
    if device == "cpu":
        return Layout(model, _flags(settings, demand))
    each = demand.gpus
    if len(gpus) < each:
        raise SetupError(f"a worker needs {each} GPUs and {len(gpus)} are visible: lower the parallel sizes")
    # From opposite ends, the two overlap as little as they can.
    shares = {"prefill": gpus[:each], "decode": gpus[: 2 * each][-each:]}
    shared = len(gpus) < 2 * each
    if shared:
        if (demand.memory_share or 0) > _LARGEST_SHARE:
            raise SetupError(
                f"both workers have to use GPU {shares['decode'][0]}, so each cannot have {demand.memory_share:.0%} "
                f"of it: lower --gpu-memory-utilization to {_LARGEST_SHARE} or less, or leave it out"
            )
        settings = {**settings, "gpu_memory_utilization": str(_USUAL_SHARE)}
    environments = {role: {"CUDA_VISIBLE_DEVICES": ",".join(share)} for role, share in shares.items()}
    return Layout(model, _flags(settings, demand), environments, in_turn=shared)
