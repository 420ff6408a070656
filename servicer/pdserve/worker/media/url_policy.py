"""Which hosts a media URL may reach."""

import ipaddress
from collections.abc import Sequence

from yarl import URL

from pdserve.transport import net
from pdserve_engine.errors import SetupError

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_IPV4_COMPATIBLE = ipaddress.ip_network("::/96")


def _unwrap(address: Address) -> Address:
    """The IPv4 address that an IPv6 address leads to, if any."""
    if isinstance(address, ipaddress.IPv4Address):
        return address
    if address in _NAT64:
        return ipaddress.IPv4Address(int(address) & 0xFFFFFFFF)
    return address.ipv4_mapped or address.sixtofour or address


def _normalized(host: str) -> str:
    """One spelling for a name in any case, in Unicode or not, and with or without its last dot."""
    return (URL.build(host=host).raw_host or "").rstrip(".")


def _one_host(entry: str, complaint: str) -> str:
    host = entry.removeprefix("[").removesuffix("]")
    if net.is_address(host) or (host and not any(mark in host for mark in "/:*, ")):
        try:
            return _normalized(host)
        except ValueError:
            pass
    raise SetupError(f"{complaint}, with no port, in place of {entry!r}")


class HostPolicy:
    """Allows public addresses, and the names and networks of `--allow-media-host`.

    `--allowed-media-domains` narrows that to its `only` hosts, and opens nothing.
    """

    def __init__(self, allowed: Sequence[str] = (), only: Sequence[str] = (), redirects: bool = True) -> None:
        self.redirects = redirects
        self._only = {_one_host(entry, "--allowed-media-domains: give each host by its whole name") for entry in only}
        self._names: set[str] = set()
        self._networks = []
        for entry in allowed:
            try:
                self._networks.append(ipaddress.ip_network(entry, strict=False))
            except ValueError:
                self._names.add(_one_host(entry, "--allow-media-host: give a host name, an address or a network"))

    def excludes(self, host: str) -> bool:
        return bool(self._only) and _normalized(host) not in self._only

    def allows_name(self, host: str) -> bool:
        return _normalized(host) in self._names

    @property
    def allows_all(self) -> bool:
        return any(network.prefixlen == 0 for network in self._networks)

    def allows_address(self, address: str) -> bool:
        ip = _unwrap(ipaddress.ip_address(address))
        if any(ip in network for network in self._networks):
            return True
        site_local = isinstance(ip, ipaddress.IPv6Address) and ip.is_site_local
        return ip.is_global and not (ip.is_multicast or site_local or ip in _IPV4_COMPATIBLE)
