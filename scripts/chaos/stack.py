"""The processes of a chaos run."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from scripts import models
from scripts.processes import SMALL_ENGINE, Addressed, Fleet, Process
from scripts.relay import Relay

# Both caches are far too small for the load, so blocks are recycled and decode preempts.
_REAL = {
    "prefill": (*SMALL_ENGINE, "--num-gpu-blocks-override=160", "--mm-processor-cache-gb=0.05"),
    "decode": (*SMALL_ENGINE, "--num-gpu-blocks-override=34", "--max-num-seqs=8"),
    "encode": SMALL_ENGINE,
}
# So are the tiers. All the workers share the folder.
_TIERS = ("--kv-offloading-size=0.04", "--kv-cache-dir-size=0.08")
_SCRIPTED = {
    "prefill": ("--engine=scripted", "--num-gpu-blocks-override=10000"),
    "decode": ("--engine=scripted", "--step-ms=4", "--num-gpu-blocks-override=300", "--max-num-seqs=24"),
    "encode": ("--engine=scripted",),
}
# How wrong each worker's clocks are, in seconds. Pairs differ by a lease or more, in both directions.
_SKEWS = {"prefill": (0, 25), "decode": (-15, 5, 50), "encode": (-20, 30)}
_ENCODED_PIXELS = 500
KEYS = ("steady", "loud")
_KEY_FLAGS = [f"--api-key={key}" for key in KEYS]


@dataclass
class Stack:
    """Two routers over two prefill workers, three decode workers and two encoders."""

    fleet: Fleet
    real: bool
    placements: Sequence[str]
    """The `--placement` of each router."""
    lease_seconds: int = 15
    worker_timeout_seconds: int = 4
    progress_timeout_seconds: int = 8

    def start_reference(self) -> list[Process]:
        """Starts the single engine that gives the expected answers. The last process returned is its HTTP server."""
        if self.real:
            return [self.fleet.single_server(models.qwen3_vl(), *SMALL_ENGINE).wait_ready()]
        worker = self.fleet.worker("decode", "tiny", "--engine=scripted")
        return [worker, self.fleet.router([], [worker], "--sidecar", *_KEY_FLAGS).wait_ready()]

    def start(self) -> None:
        """The second router reaches each role's first worker through a relay, which has yet to listen."""
        self.ailments: dict[Process, Path] = {}
        self.roles = {role: [self._worker(role, skew) for skew in skews] for role, skews in _SKEWS.items()}
        self.workers = [*self.roles["prefill"], *self.roles["decode"]]
        self.encoders = self.roles["encode"]
        self.relays = {role: Relay(workers[0].address) for role, workers in self.roles.items()}
        flags = (f"--worker-timeout={self.worker_timeout_seconds}", *_KEY_FLAGS, "--disable-access-log")
        direct: list[list[Addressed]] = [[*workers] for workers in self.roles.values()]
        relayed: list[list[Addressed]] = [[self.relays[role], *workers[1:]] for role, workers in self.roles.items()]
        self.routers = []
        for (prefill, decode, encoders), placement in zip((direct, relayed), self.placements, strict=True):
            encoding = (*(f"--encode={each.address}" for each in encoders), f"--encode-from-pixels={_ENCODED_PIXELS}")
            self.routers.append(self.fleet.router(prefill, decode, *flags, *encoding, f"--placement={placement}"))

    def _worker(self, role: str, skew: float) -> Process:
        model, flags = (models.qwen3_vl(), _REAL) if self.real else ("tiny", _SCRIPTED)
        (file := self.fleet.logs / f"ailment-{len(self.ailments)}").write_text("")
        program = (sys.executable, "-m", "scripts.chaos.sick_worker", str(file))
        own = [*flags[role], f"--progress-timeout={self.progress_timeout_seconds}", "--grace=1"]
        if role != "encode":
            own += [f"--kv-lease={self.lease_seconds}"]
            own += [*_TIERS, f"--kv-cache-dir={self.fleet.logs / 'kv'}"] * self.real
        worker = self.fleet.worker(role, model, *own, program=program, skew=skew)
        self.ailments[worker] = file
        return worker
