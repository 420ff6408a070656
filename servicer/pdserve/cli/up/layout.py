"""How `pdserve up` shares one machine among its workers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pdserve_engine.errors import SetupError
from pdserve_engine.process.device import memory_bytes
from pdserve_engine.vllm.startup.demand import Demand

CPU_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# This model takes pictures and video, is openly licensed, and fits twice on one 24 GB card.
GPU_MODEL = "Qwen/Qwen3-VL-2B-Instruct"

# At the CPU model's default picture size, one picture takes minutes on a small CPU.
_CPU_MODEL_SETTINGS = {"mm_processor_kwargs": '{"size": {"longest_edge": 512}}'}
# The GPU model's whole context takes 28 GiB of KV beside its weights, and vLLM does not start where that does not fit.
_WHOLE_CONTEXT_BYTES, _SHORT_CONTEXT = 42 << 30, 16384
_PAIR = ("prefill", "decode")
_USUAL_SHARE, _LARGEST_SHARE = 0.45, 0.48


@dataclass(frozen=True)
class Layout:
    model: str
    flags: Sequence[str]
    """The engine flags that `up` adds. They go before the user's own."""
    environments: Mapping[str, Mapping[str, str]]
    """Each worker's variables, by its name."""
    in_turn: bool = False
    """Whether the workers start one after the other. Two that profile one GPU at once misjudge its free memory."""

    def place(self, name: str) -> dict[str, str]:
        """Where this worker runs, as rows of a dry run's report."""
        gpus = self.environments[name].get("CUDA_VISIBLE_DEVICES")
        return {"GPUs": gpus + ", beside the other worker" * self.in_turn} if gpus else {}


def _flags(settings: Mapping[str, str], demand: Demand) -> list[str]:
    """Turns default settings into flags, leaving out those that the user has set."""
    unset = [name for name in settings if name not in demand.given]
    return [word for name in unset for word in (f"--{name.replace('_', '-')}", settings[name])]


def worker_names(prefills: int, decodes: int, encoders: int = 0) -> list[str]:
    """Names the workers. A role's first has the role's name, and the others a number after it."""
    counts = {"prefill": prefills, "decode": decodes, "encode": encoders}
    return [f"{role}-{n}" if n > 1 else role for role, count in counts.items() for n in range(1, count + 1)]


def role_of(worker_name: str) -> str:
    return worker_name.partition("-")[0]


def default_model(device: str) -> str:
    return CPU_MODEL if device == "cpu" else GPU_MODEL


def plan(model: str, demand: Demand, device: str, gpus: Sequence[str], names: Sequence[str] = _PAIR) -> Layout:
    model = model or default_model(device)
    if device == "cpu":
        return Layout(
            model, _flags(_CPU_MODEL_SETTINGS if model == CPU_MODEL else {}, demand), {name: {} for name in names}
        )
    each = demand.gpus
    if len(gpus) < each:
        raise SetupError(f"a worker needs {each} GPUs and {len(gpus)} are visible: lower the parallel sizes")
    needed = len(names) * each
    if (shared := len(gpus) < needed) and len(names) > len(_PAIR):
        raise SetupError(
            f"{len(names)} workers need {needed} GPUs and {len(gpus)} are visible: "
            "lower --prefill-workers, --decode-workers or --encoders"
        )
    # Two workers that have to share GPUs take theirs from opposite ends, so that they share as few as they can.
    shares = {name: gpus[: number * each][-each:] for number, name in enumerate(names, 1)}
    settings = {}
    if model == GPU_MODEL and (shared or any(size < _WHOLE_CONTEXT_BYTES for size in memory_bytes(gpus[:needed]))):
        settings["max_model_len"] = str(_SHORT_CONTEXT)
    if shared:
        if (demand.memory_share or 0) > _LARGEST_SHARE:
            raise SetupError(
                f"both workers have to use GPU {shares['decode'][0]}, so each cannot have {demand.memory_share:.0%} "
                f"of it: lower --gpu-memory-utilization to {_LARGEST_SHARE} or less, or leave it out"
            )
        settings["gpu_memory_utilization"] = str(_USUAL_SHARE)
    environments = {name: {"CUDA_VISIBLE_DEVICES": ",".join(share)} for name, share in shares.items()}
    return Layout(model, _flags(settings, demand), environments, in_turn=shared)
