"""What a worker's engine flags ask of a machine, for `pdserve up`. Imports vLLM only in a process of its own."""

import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

from pdserve_engine.errors import refusal, refuse_all


@dataclass(frozen=True)
class Demand:
    gpus: int = 1
    memory_share: float | None = None
    """The share of each GPU's memory that the worker takes, if the user has set it."""
    given: frozenset[str] = frozenset()
    """The settings that the user named."""
    notes: Sequence[str] = ()
    """What the workers will say of flags that do less than in `vllm serve`."""


def read(flags: Sequence[str]) -> Demand:
    """Reads the flags, and refuses at once all that either worker would refuse or that one machine cannot do."""
    from pdserve_engine.vllm.startup import flags as engine_flags

    parsed = engine_flags.read(flags)
    args, given = parsed.args, parsed.given
    on_one_machine = {
        "nnodes": 1,
        "headless": False,
        "data_parallel_rank": None,
        "data_parallel_start_rank": None,
        "data_parallel_size_local": args.data_parallel_size,
    }
    problems = engine_flags.refusals(parsed, "prefill") + engine_flags.refusals(parsed, "decode")
    for name, value in on_one_machine.items():
        if name in given and getattr(args, name) != value:
            problems.append(refusal(name, "`up` runs whole workers on one machine; start each process yourself"))
    if args.device_ids:
        problems.append(refusal("device_ids", "`up` shares out the GPUs itself; set CUDA_VISIBLE_DEVICES"))
    refuse_all(problems)
    gpus = args.tensor_parallel_size * args.pipeline_parallel_size * args.prefill_context_parallel_size
    share = args.gpu_memory_utilization if "gpu_memory_utilization" in given else None
    # Decode's notes include all of prefill's.
    return Demand(gpus * args.data_parallel_size, share, given, engine_flags.notes(parsed, "decode"))


def _silence() -> None:
    os.environ["VLLM_LOGGING_LEVEL"] = "CRITICAL"


def read_apart(flags: Sequence[str]) -> Demand:
    """Runs `read` in a short-lived process. vLLM's imports would hold a gigabyte for as long as `up` runs."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _silence) as process:
        return process.submit(read, flags).result()
