"""The environment's settings for fetching media: vLLM's variables, and the usual ones that name a proxy."""

import contextlib
import ipaddress
import logging
import math
import os
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from yarl import URL

from pdserve_engine import limits
from pdserve_engine.errors import SetupError, invalid
from pdserve_engine.types import Modality

logger = logging.getLogger(__name__)


def _number(variable: str, default: float, least: int) -> float:
    if not (text := os.environ.get(variable, "").strip()):
        return default
    with contextlib.suppress(ValueError):
        if least <= float(text) < math.inf:
            return float(text)
    raise SetupError(f"${variable} has to be a number, {least} or more")


def _size(variable: str) -> int:
    """A variable's MiB, in bytes. vLLM takes 0 for no limit, which here means the whole worker's limit."""
    size = int(_number(variable, limits.MEDIA_BYTES / limits.MIB, 0) * limits.MIB)
    return min(size or limits.WORKER_MEDIA_BYTES, limits.WORKER_MEDIA_BYTES)


def _is_in(host: str, network: str) -> bool:
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(network.strip(" []"), strict=False)
    except ValueError:
        return False


@dataclass(frozen=True)
class FetchSettings:
    seconds: Mapping[Modality, float]
    attempts: int
    item_bytes: int
    request_bytes: int
    proxies: dict[str, str]
    """The proxy for each URL scheme. The hosts that are exempt are under `no`."""

    @classmethod
    def from_environment(cls) -> Self:
        if os.environ.get("VLLM_MEDIA_CACHE"):
            logger.warning(
                "$VLLM_MEDIA_CACHE is not used: fetched files stay in memory for as long as their host allows"
            )
        return cls(
            seconds={
                "image": _number("VLLM_IMAGE_FETCH_TIMEOUT", limits.FETCH_SECONDS, 1),
                "audio": _number("VLLM_AUDIO_FETCH_TIMEOUT", limits.LONG_FETCH_SECONDS, 1),
                "video": _number("VLLM_VIDEO_FETCH_TIMEOUT", limits.LONG_FETCH_SECONDS, 1),
            },
            # In spite of its name, vLLM counts the first attempt too.
            attempts=max(1, int(_number("VLLM_MEDIA_FETCH_MAX_RETRIES", limits.FETCH_ATTEMPTS, 0))),
            item_bytes=_size("VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB"),
            request_bytes=_size("VLLM_MAX_MEDIA_REQUEST_DOWNLOAD_SIZE_MB"),
            proxies=urllib.request.getproxies_environment(),
        )

    def proxy(self, url: URL) -> str | None:
        if not (proxy := self.proxies.get(url.scheme)):
            return None
        host = url.raw_host or ""
        # The standard library matches names alone, and clusters list their networks too.
        by_name = urllib.request.proxy_bypass_environment(f"{host}:{url.port}", self.proxies)  # type: ignore[attr-defined]
        if by_name or any(_is_in(host, entry) for entry in self.proxies.get("no", "").split(",")):
            return None
        scheme, marked, _ = proxy.partition("://")
        if marked and scheme.lower() not in ("http", "https"):
            raise invalid(f"the workers' {url.scheme.upper()}_PROXY has to start with http:// or https://")
        return proxy if marked else f"http://{proxy}"
