"""Downloads one media URL, as its sender wrote it and only from hosts that are allowed."""

import asyncio
import random
import re
import socket
import string
import time
from collections.abc import Callable
from importlib import metadata
from typing import NamedTuple
from urllib.parse import quote, urlsplit

import aiohttp
from yarl import URL

from pdserve.transport import net
from pdserve.worker.media import http_cache
from pdserve.worker.media.fetch_settings import FetchSettings
from pdserve.worker.media.url_policy import HostPolicy
from pdserve_engine import limits
from pdserve_engine.errors import invalid
from pdserve_engine.types import LoadedMedia, Modality

_REDIRECTS = (301, 302, 303, 307, 308)
# The statuses from 520 on are a CDN's, for an origin that it could not reach.
_TRANSIENT_STATUSES = (408, 425, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524)
_FIRST_PAUSE_SECONDS = 0.2
_WHOLE_RANGE = re.compile(r"bytes[ =]0-(\d+)/(\d+)", re.IGNORECASE)


class Fetched(NamedTuple):
    """A URL's content, and for how long it may be used again."""

    url: str
    """The URL at the end of any redirects."""
    data: bytes
    freshness: http_cache.Freshness | None
    file: LoadedMedia | None = None
    """The cached file, if the content did not have to be downloaded."""


CacheLookup = Callable[[str], Fetched | None]
"""Looks up what a URL gave the last time."""
CountBytes = Callable[[int], None]
"""Counts bytes as they arrive, and raises when there are too many."""


class _NotPublic(OSError):
    pass


class _Transient(Exception):
    """A failure that another attempt may not meet."""

    def __init__(self, message: str, pause_seconds: float = 0) -> None:
        super().__init__(message)
        self.pause_seconds = pause_seconds


def _verbatim(address: str) -> URL:
    """Escapes only what cannot be sent. A signature covers the path and the query as they are spelled."""
    tidy, parts = URL(address), urlsplit(address)
    path, query = (
        quote(re.sub("%(?![0-9A-Fa-f]{2})", "%25", part), string.punctuation, errors="surrogateescape")
        for part in (parts.path, parts.query)
    )
    return URL.build(scheme=tidy.scheme, authority=tidy.raw_authority, path=path, query_string=query, encoded=True)


def _retry_after(header: str) -> float:
    if header.isascii() and header.isdigit():
        return float(header)
    return (http_cache.timestamp(header) or 0) - time.time()


def _failure(error: Exception, host: str) -> Exception:
    cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
    if isinstance(cause, _NotPublic):
        return invalid(f"{host} is not a public address; start the workers with --allow-media-host to allow it")
    if isinstance(error, aiohttp.ClientHttpProxyError):
        message = f"the proxy answered with HTTP {error.status} for {host}"
        return _Transient(message) if error.status in _TRANSIENT_STATUSES else invalid(message)
    message = f"could not fetch from {host} ({type(error).__name__})"
    no_such_name = isinstance(cause, socket.gaierror) and cause.errno != socket.EAI_AGAIN
    if no_such_name or isinstance(error, aiohttp.ClientSSLError | aiohttp.ClientResponseError):
        return invalid(message)
    return invalid("the URL is malformed") if isinstance(error, ValueError) else _Transient(message)


class Downloader:
    """Downloads URLs, with retries. An error names only the host, since the rest of a URL may hold a secret."""

    def __init__(self, policy: HostPolicy, settings: FetchSettings) -> None:
        self._policy = policy
        self._settings = settings
        self._unchecked = self._session(aiohttp.TCPConnector(limit=0))
        self._checked = self._session(aiohttp.TCPConnector(limit=0, socket_factory=self._checked_socket))

    @staticmethod
    def _session(connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
        # Many hosts refuse the default name of an HTTP library.
        headers = {"User-Agent": f"pdserve/{metadata.version('pdserve')}"}
        # A fetch has a deadline of its own, which aiohttp's default would cut short.
        timeout = aiohttp.ClientTimeout()
        return aiohttp.ClientSession(
            connector=connector, cookie_jar=aiohttp.DummyCookieJar(), headers=headers, timeout=timeout
        )

    def _checked_socket(self, info: aiohttp.AddrInfoType) -> socket.socket:
        # The policy is checked on the very address about to be connected to, so that no DNS answer gets around it.
        family, kind, protocol, _, address = info
        if not self._policy.allows_address(str(address[0])):
            raise _NotPublic("address not allowed")
        return socket.socket(family, kind, protocol)

    async def close(self) -> None:
        await self._unchecked.close()
        await self._checked.close()

    async def get(self, address: str, modality: Modality, count: CountBytes, cached: CacheLookup) -> Fetched:
        deadline, attempts = time.monotonic() + self._settings.seconds[modality], 0
        while True:
            try:
                return await self._attempt(address, modality, count, cached, deadline)
            except _Transient as failure:
                pause = max(failure.pause_seconds, _FIRST_PAUSE_SECONDS * 2**attempts * random.uniform(1, 1.25))
                attempts += 1
                if attempts == self._settings.attempts or time.monotonic() + pause >= deadline:
                    raise invalid(f"{failure}, on attempt {attempts}") from None
            await asyncio.sleep(pause)

    async def _attempt(
        self, address: str, modality: Modality, count: CountBytes, cached: CacheLookup, deadline: float
    ) -> Fetched:
        host = "the host"
        try:
            async with asyncio.timeout(deadline - time.monotonic()) as timeout:
                url = _verbatim(address)
                for _ in range(limits.REDIRECTS + 1):
                    if url.scheme not in ("http", "https") or not url.raw_host:
                        raise invalid("the URL must start with http://, https:// or data:")
                    host = url.raw_host
                    if self._policy.excludes(host):
                        raise invalid(f"{host} is not among the workers' --allowed-media-domains")
                    if isinstance(result := await self._visit(url, host, count, cached(str(url))), Fetched):
                        return result
                    if not self._policy.redirects:
                        raise invalid(f"{host} redirects, and the workers have VLLM_MEDIA_URL_ALLOW_REDIRECTS=0")
                    url = url.join(_verbatim(result))
                raise invalid(f"{host} redirects more than the limit of {limits.REDIRECTS} times")
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if timeout.expired():
                seconds = self._settings.seconds[modality]
                raise invalid(f"fetching from {host} took over the limit of {seconds:g} s") from None
            raise _failure(error, host) from None

    async def _visit(self, url: URL, host: str, count: CountBytes, earlier: Fetched | None) -> Fetched | str:
        """The file, or where the URL redirects to."""
        freshness = earlier.freshness if earlier else None
        if not (freshness and freshness.fresh):
            asked_at = time.monotonic()
            async with await self._request(url, host, freshness.conditional_headers() if freshness else {}) as response:
                if response.status in _REDIRECTS:
                    return response.headers.get("Location", "")
                if not (response.status == 304 and freshness and freshness.conditional_headers()):
                    data = await _read(response, host, count, self._settings.item_bytes)
                    return Fetched(str(url), data, http_cache.freshness_of(response.headers, asked_at))
                freshness = http_cache.freshness_of(response.headers, asked_at, freshness)
        assert earlier
        count(len(earlier.data))
        return earlier._replace(freshness=freshness)

    async def _request(self, url: URL, host: str, headers: dict[str, str]) -> aiohttp.ClientResponse:
        proxy, named = self._settings.proxy(url), self._policy.allows_name(host)
        if proxy and not (named or (self._policy.allows_all and not net.is_address(host))):
            address = await self._allowed_address(host)
            # The proxy's own look-up could give another address. With TLS, such a host would fail the handshake.
            if url.scheme == "http":
                url, headers = url.with_host(address), {**headers, "Host": url.host_port_subcomponent or host}
        # The proxy is the operator's choice, so its own address needs no check.
        session = self._unchecked if proxy or named else self._checked
        return await session.get(url, allow_redirects=False, headers=headers, proxy=proxy)

    async def _allowed_address(self, host: str) -> str:
        try:
            found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        except socket.gaierror as error:
            message = f"{host} cannot be looked up; start the workers with --allow-media-host to leave it to the proxy"
            raise (_Transient(message) if error.errno == socket.EAI_AGAIN else invalid(message)) from None
        # IPv4 comes first, since not every proxy has IPv6.
        addresses = [str(address[0]) for *_, address in sorted(found, key=lambda each: each[0] != socket.AF_INET)]
        if not all(map(self._policy.allows_address, addresses)):
            raise _NotPublic("address not allowed")
        return addresses[0]


def _is_partial(response: aiohttp.ClientResponse, size: int) -> bool:
    """A 206 is the whole file only if its range says so, and the body has that length."""
    if response.status != 206:
        return False
    found = _WHOLE_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    sent = response.content_length if "Content-Encoding" in response.headers else size
    return not (found and int(found[1]) + 1 == int(found[2]) == sent)


async def _read(response: aiohttp.ClientResponse, host: str, count: CountBytes, most_bytes: int) -> bytes:
    if not 200 <= response.status < 300:
        message = f"{host} answered with HTTP {response.status}"
        if response.status in _TRANSIENT_STATUSES:
            raise _Transient(message, _retry_after(response.headers.get("Retry-After", "")))
        raise invalid(message)
    limits.at_most(response.content_length or 0, most_bytes, "its size in bytes")
    chunks, size = [], 0
    try:
        async for chunk in response.content.iter_any():
            count(len(chunk))
            chunks.append(chunk)
            if (size := size + len(chunk)) > most_bytes:
                raise invalid(f"its size is over the limit of {most_bytes:,} bytes")
    except (aiohttp.ClientError, OSError):
        count(-size)  # The next attempt starts over.
        raise
    if _is_partial(response, size):
        raise invalid(f"{host} answered with HTTP 206, and sent only a part of the file")
    return b"".join(chunks)
