"""Gets the bytes of a request's media, within the limits and only from hosts that are allowed."""

import asyncio
import binascii
import contextlib
import hashlib
import ipaddress
import socket
from collections.abc import AsyncIterator, Sequence
from urllib.parse import unquote_to_bytes

import aiohttp
from yarl import URL

from pdserve_engine import limits
from pdserve_engine.errors import Kind, ServeError, SetupError, invalid
from pdserve_engine.tasks import together
from pdserve_engine.types import LoadedMedia, Media

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_IPV4_COMPATIBLE = ipaddress.ip_network("::/96")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_NOT_ALLOWED = "address not allowed"


def _unwrap(address: Address) -> Address:
    """The IPv4 address that an IPv6 address leads to, if any."""
    if isinstance(address, ipaddress.IPv4Address):
        return address
    if address in _NAT64:
        return ipaddress.IPv4Address(int(address) & 0xFFFFFFFF)
    return address.ipv4_mapped or address.sixtofour or address


class HostPolicy:
    """Public addresses, and the names and networks of `--allow-media-host`."""

    def __init__(self, allowed: Sequence[str] = ()) -> None:
        self._names: set[str] = set()
        self._networks = []
        for entry in allowed:
            try:
                self._networks.append(ipaddress.ip_network(entry, strict=False))
            except ValueError:
                if not entry or any(mark in entry for mark in "/:*, "):
                    raise SetupError(
                        f"--allow-media-host {entry!r}: give one host name, address or network, with no port"
                    ) from None
                self._names.add(entry.lower().rstrip("."))

    def names(self, host: str) -> bool:
        return host.lower().rstrip(".") in self._names

    def allows(self, address: str) -> bool:
        ip = _unwrap(ipaddress.ip_address(address))
        if any(ip in network for network in self._networks):
            return True
        site_local = isinstance(ip, ipaddress.IPv6Address) and ip.is_site_local
        return ip.is_global and not (ip.is_multicast or site_local or ip in _IPV4_COMPATIBLE)


class _Budget:
    """One request's fetched bytes, which also count against the whole worker's."""

    def __init__(self, fetcher: "Fetcher") -> None:
        self.used = 0
        self._fetcher = fetcher

    def spend(self, size: int) -> None:
        self.used += size
        self._fetcher.held_bytes += size
        if self.used > limits.MEDIA_BYTES:
            raise invalid(f"the request's media is over the limit of {limits.MEDIA_BYTES:,} bytes")
        if self._fetcher.held_bytes > limits.WORKER_MEDIA_BYTES:
            raise ServeError(
                Kind.OVERLOADED, f"the worker holds its limit of {limits.WORKER_MEDIA_BYTES:,} media bytes"
            )


class Fetcher:
    def __init__(self, policy: HostPolicy) -> None:
        self.held_bytes = 0
        self._policy = policy
        self._named = self._session(aiohttp.TCPConnector(limit=0))
        self._checked = self._session(aiohttp.TCPConnector(limit=0, socket_factory=self._checked_socket))

    @staticmethod
    def _session(connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())

    def _checked_socket(self, info: aiohttp.AddrInfoType) -> socket.socket:
        # Checked here, on the very address about to be connected to, so that no DNS answer gets around it.
        family, kind, protocol, _, address = info
        if not self._policy.allows(str(address[0])):
            raise OSError(_NOT_ALLOWED)
        return socket.socket(family, kind, protocol)

    async def close(self) -> None:
        await self._named.close()
        await self._checked.close()

    @contextlib.asynccontextmanager
    async def load(self, media: Sequence[Media]) -> AsyncIterator[list[LoadedMedia]]:
        """The bytes count as held until the block ends. A source that a request names twice is read once."""
        budget, unique = _Budget(self), list(dict.fromkeys(media))
        try:
            loaded = await together([self._load(item, media.index(item) + 1, budget) for item in unique])
            yield [loaded[unique.index(item)] for item in media]
        finally:
            self.held_bytes -= budget.used

    async def _load(self, item: Media, number: int, budget: _Budget) -> LoadedMedia:
        try:
            source = item.source
            if isinstance(source, str) and source[:5].lower() != "data:":
                source = await self._download(source, budget)
            return await asyncio.to_thread(_inline, Media(item.modality, source))
        except ServeError as error:
            raise ServeError(
                error.kind, f"media item {number} ({item.modality}): {error.message}", "messages"
            ) from None

    async def _download(self, address: str, budget: _Budget) -> bytes:
        # Messages name the host alone: the rest of a URL may hold a secret.
        host = "the host"
        try:
            async with asyncio.timeout(limits.FETCH_SECONDS):
                url = URL(address)
                for _ in range(limits.REDIRECTS + 1):
                    if url.scheme not in ("http", "https") or not url.host:
                        raise invalid("the URL must start with http://, https:// or data:")
                    host = url.host
                    session = self._named if self._policy.names(host) else self._checked
                    async with session.get(url, allow_redirects=False) as response:
                        if response.status not in (301, 302, 303, 307, 308):
                            return await _read(response, host, budget)
                        url = url.join(URL(response.headers.get("Location", "")))
                raise invalid(f"{host} redirects more than the limit of {limits.REDIRECTS} times")
        except TimeoutError:
            raise invalid(f"fetching from {host} took over the limit of {limits.FETCH_SECONDS} s") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise invalid(_explain(error, host)) from None


def _explain(error: Exception, host: str) -> str:
    if isinstance(error, aiohttp.ClientConnectorError) and _NOT_ALLOWED in str(error.os_error):
        return f"{host} is not a public address; start the workers with --allow-media-host to allow it"
    if isinstance(error, ValueError):
        return "the URL is malformed"
    return f"could not fetch from {host} ({type(error).__name__})"


async def _read(response: aiohttp.ClientResponse, host: str, budget: _Budget) -> bytes:
    if response.status != 200:
        raise invalid(f"{host} answered with HTTP {response.status}")
    limits.at_most(response.content_length or 0, limits.MEDIA_BYTES, "its size in bytes")
    chunks = []
    async for chunk in response.content.iter_any():
        budget.spend(len(chunk))
        chunks.append(chunk)
    return b"".join(chunks)


def _inline(item: Media) -> LoadedMedia:
    data, frame_list = item.source, False
    if isinstance(data, str):
        header, comma, payload = data.partition(",")
        if not comma:
            raise invalid("the data URL has no comma")
        header = header.lower()
        frame_list = item.modality == "video" and header.startswith("data:video/jpeg")
        data = unquote_to_bytes(payload) if "%" in payload else payload.encode()
        if header.endswith(";base64") and not frame_list:
            data = _from_base64(data)
    if not data:
        raise invalid("it is empty")
    digest = hashlib.sha256(f"{item.modality} {frame_list} ".encode())
    digest.update(data)
    return LoadedMedia(item.modality, data, digest.hexdigest(), frame_list)


def _from_base64(text: bytes) -> bytes:
    try:
        return binascii.a2b_base64(text, strict_mode=True)
    except binascii.Error:
        # Wrapped lines, the URL-safe alphabet and missing padding are all common.
        text = text.translate(_URL_SAFE, b" \t\r\n=")
    try:
        return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except binascii.Error:
        raise invalid("the data URL is not valid base64") from None
