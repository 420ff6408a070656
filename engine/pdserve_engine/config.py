"""What a worker tells its engine at start."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pdserve_engine import limits

Role = Literal["prefill", "decode", "encode"]

KV_CACHE_DIR_BYTES = 64 << 30


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class Hosts:
    """This host's place in its worker."""

    ranks: range
    """The data-parallel ranks that listen here. Each has the KV port plus its number."""
    leader: str | None = None
    """The host that serves the worker's requests, if the worker spans several."""
    follows: bool = False


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """A worker's own flags, as far as its engine needs them."""

    role: Role
    model: str
    kv_host: str = "127.0.0.1"
    kv_port: int
    lease_seconds: int = 30
    stall_seconds: float = 120
    pixel_budget: int = limits.WORKER_PIXELS
    kv_cache_dir: str | None = None
    kv_cache_dir_bytes: int = KV_CACHE_DIR_BYTES
    flags: Sequence[str] = ()
    """The engine's own command-line flags."""
    any_vllm_version: bool = False
    json_logs: bool = False
    otlp_endpoint: str | None = None
    dry_run: bool = False
    """Whether this is a dry run. No engine will start in one, so a refused flag does not end the checks."""

    @property
    def handoff_seconds(self) -> float:
        """How long a hand-off is good for. The rest of the lease is a margin of safety."""
        return self.lease_seconds * 2 / 3
