"""The settings of one benchmark run."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pdserve.tools.bench.results import Limits
from pdserve.tools.bench.targets.target import Api, Body
from pdserve.tools.bench.workloads.dataset import Dataset
from pdserve.tools.bench.workloads.replay import Replay
from pdserve.tools.bench.workloads.synthetic import Synthetic
from pdserve.transport.tls import Tls


@dataclass(frozen=True)
class Step:
    """One step of a sweep. It has a concurrency, a rate or, for a trace, a speed."""

    requests: int
    """How many requests to send, or how many conversations if the workload has several turns."""
    concurrency: int | None = None
    rate: float | None = None
    speed: float | None = None


@dataclass(frozen=True, kw_only=True)
class BenchConfig:
    endpoint: str = "http://127.0.0.1:8000/v1"
    """An OpenAI base URL, or with `grpc` a router's HOST:PORT."""
    grpc: bool = False
    api: Api = "chat"
    api_key: str | None = field(default=None, repr=False)
    tls: Tls | None = None
    model: str | None = None
    workload: Synthetic | Dataset | Replay
    output_tokens: int = 128
    ignore_eos: bool = True
    extra_body: Body = field(default_factory=dict)
    seed: int
    steps: Sequence[Step]
    warm_up: int = 1
    timeout_seconds: float = 600
    limits: Limits | None = None
    max_failure_rate: float = 0
