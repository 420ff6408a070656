"""The processes of a chaos run."""

from collections.abc import Sequence
from dataclasses import dataclass

from scripts import models
from scripts.processes import SMALL_ENGINE, Fleet, Process

# Both caches are far too small for the load, so blocks are recycled and decode preempts.
_REAL = {
    "prefill": (*SMALL_ENGINE, "--num-gpu-blocks-override=160", "--mm-processor-cache-gb=0.05"),
    "decode": (*SMALL_ENGINE, "--num-gpu-blocks-override=34", "--max-num-seqs=8"),
}
_SCRIPTED = {
    "prefill": ("--engine=scripted", "--num-gpu-blocks-override=10000"),
    "decode": ("--engine=scripted", "--step-ms=1", "--num-gpu-blocks-override=300", "--max-num-seqs=24"),
}
# How wrong each worker's clocks are, in seconds. Pairs differ by a lease or more, in both directions.
_SKEWS = {"prefill": (0, 25), "decode": (-15, 5, 50)}


@dataclass
class Stack:
    """Two routers over two prefill workers and three decode workers."""

    fleet: Fleet
    real: bool
    placements: Sequence[str]
    """The `--placement` of each router."""
    lease_seconds: int = 15
    worker_timeout_seconds: int = 4

    def start_reference(self) -> list[Process]:
        """Starts the single engine that gives the expected answers. The last process returned is its HTTP server."""
        if self.real:
            return [self.fleet.single_server(models.qwen3_vl(), *SMALL_ENGINE).wait_ready()]
        worker = self.fleet.worker("decode", "tiny", "--engine=scripted")
        return [worker, self.fleet.router([], [worker], "--sidecar").wait_ready()]

    def start(self) -> None:
        model, flags = (models.qwen3_vl(), _REAL) if self.real else ("tiny", _SCRIPTED)
        common = (f"--kv-lease={self.lease_seconds}", "--grace=1")
        self.roles = {
            role: [self.fleet.worker(role, model, *common, *flags[role], skew=skew) for skew in skews]
            for role, skews in _SKEWS.items()
        }
        self.workers = [*self.roles["prefill"], *self.roles["decode"]]
        timeout = f"--worker-timeout={self.worker_timeout_seconds}"
        self.routers = [
            self.fleet.router(self.roles["prefill"], self.roles["decode"], timeout, f"--placement={placement}")
            for placement in self.placements
        ]
        for process in (*self.workers, *self.routers):
            process.wait_ready()
