"""A router's settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pdserve.tls import Tls


@dataclass(frozen=True, kw_only=True)
class RouterConfig:
    prefill: Sequence[str] = ()
    decode: Sequence[str] = ()
    host: str = "127.0.0.1"
    http_port: int = 8000
    grpc_port: int = 50051
    metrics_port: int | None = None
    tls: Tls | None = None
    worker_tls: Tls | None = None
    api_keys: Sequence[str] = field(default=(), repr=False)
    sidecar: bool = False
    decode_fallback: bool = False
    short_prompt_bytes: int = 0
    max_requests: int = 4096
    max_attempts: int = 4
    worker_wait_seconds: float = 10
    worker_timeout_seconds: float = 10
    caller_timeout_seconds: float = 60
    dns_seconds: float = 5
    grace_seconds: float = 120
    warm_up: bool = True
