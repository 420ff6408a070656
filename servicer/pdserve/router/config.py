"""A router's settings."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path

from pdserve.router.keys import Terms
from pdserve.transport.tls import Tls

LEAST_MAX_REQUESTS = 4096
WORKER_WAIT_SECONDS = 10

RELOADED = frozenset(
    {
        "prefill",
        "decode",
        "encode",
        "encode_from_pixels",
        "worker",
        "default_model",
        "dns_seconds",
        "max_requests",
        "max_queued",
        "max_attempts",
        "queue_timeout_seconds",
        "worker_wait_seconds",
        "caller_timeout_seconds",
        "grace_seconds",
        "keep_alive_seconds",
        "short_prompt_bytes",
        "token_gap_ms",
        "strict_fields",
    }
)
"""The settings that a running router can change."""


@dataclass(frozen=True, kw_only=True)
class RouterConfig:
    prefill: Sequence[str] = ()
    decode: Sequence[str] = ()
    encode: Sequence[str] = ()
    encode_from_pixels: int = 400_000
    worker: Sequence[str] = ()
    """Workers of whichever role they say they have."""
    default_model: str = ""
    host: str = "127.0.0.1"
    http_port: int = 8000
    grpc_port: int = 50051
    metrics_port: int | None = None
    tls: Tls | None = None
    worker_tls: Tls | None = None
    api_keys: Sequence[str] = field(default=(), repr=False)
    key_terms: Mapping[str, Terms] = field(default_factory=dict, repr=False)
    """The names and limits of those `api_keys` that have any."""
    api_key_file: Path | None = None
    share_caches: bool = False
    admin_key_file: Path | None = None
    access_log: bool = True
    unlogged_routes: Set[str] = frozenset()
    sidecar: bool = False
    decode_fallback: bool = False
    short_prompt_bytes: int = 0
    placement: str = "split"
    token_gap_ms: float = 250
    max_requests: int | None = None
    """None: as many as the workers run and the queue holds, and at least `LEAST_MAX_REQUESTS`."""
    max_queued: int = 2048
    queue_timeout_seconds: float = 300
    body_budget_mib: int = 192
    max_attempts: int = 4
    worker_wait_seconds: float | None = None
    """None: `queue_timeout_seconds` for a model that was being served, and otherwise `WORKER_WAIT_SECONDS`."""
    worker_timeout_seconds: float = 10
    caller_timeout_seconds: float = 60
    dns_seconds: float = 5
    grace_seconds: float = 120
    warm_up: bool = True
    strict_fields: bool = False
    keep_alive_seconds: float = 0
    allowed_origins: Sequence[str] = ()
    allowed_methods: Sequence[str] = ("*",)
    allowed_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False
