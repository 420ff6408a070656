"""A worker's settings."""

from collections.abc import Sequence
from dataclasses import dataclass

from pdserve.transport.tls import Tls
from pdserve_engine.config import EngineConfig

LEAST_MAX_REQUESTS = 1024
# An item that would wait behind more than these on an encoder is sooner done on its prefill worker.
ENCODER_MAX_REQUESTS = 32


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    engine: EngineConfig
    host: str = "127.0.0.1"
    port: int
    follower_port: int = 0
    metrics_port: int | None = None
    supervisor_port: int | None = None
    tls: Tls | None = None
    encoder_tls: Tls | None = None
    """How a prefill worker calls encoders."""
    allowed_media_hosts: Sequence[str] = ()
    allowed_media_domains: Sequence[str] = ()
    media_redirects: bool = True
    max_requests: int | None = None
    """The most choices taken at once. None means all that the engine runs, and at least `LEAST_MAX_REQUESTS`."""
    grace_seconds: float = 30
    progress_timeout_seconds: float = 30
