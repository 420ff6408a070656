"""A worker's settings."""

from collections.abc import Sequence
from dataclasses import dataclass

from pdserve.tls import Tls
from pdserve_engine.config import EngineConfig


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """A worker's own flags."""

    engine: EngineConfig
    host: str = "127.0.0.1"
    port: int
    follower_port: int = 0
    metrics_port: int | None = None
    tls: Tls | None = None
    allowed_media_hosts: Sequence[str] = ()
    allowed_media_domains: Sequence[str] = ()
    media_redirects: bool = True
    max_requests: int = 1024
    grace_seconds: float = 30
