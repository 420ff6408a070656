"""Addresses and ports."""

import contextlib
import ipaddress
import random
import resource
import socket
from pathlib import Path

import psutil

from pdserve_engine.errors import SetupError


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    well_formed = host and "/" not in host and (bracketed or ":" not in host)
    if not (well_formed and port.isascii() and port.isdigit() and len(port) <= 5 and 0 < int(port) < 65536):
        raise ValueError(f"{address!r} is not HOST:PORT")
    return host[1:-1] if bracketed else host, int(port)


def is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _bind(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def require_free(host: str, ports: dict[str, int | None]) -> None:
    """Fails now instead of after a model has loaded. The keys are the flags that set the ports."""
    with contextlib.ExitStack() as held:
        for flag, port in ports.items():
            if not port:
                continue
            try:
                held.enter_context(_bind(host, port))
            except OSError as error:
                reason = str(error.strerror).partition(" (")[0].lower()
                raise SetupError(f"cannot listen on {join(host, port)} ({reason}): change {flag} or --host") from None


_given_out: set[int] = set()


def free_port() -> int:
    """One below the kernel's own range, from which a connection could take it before its server has started."""
    while True:
        port = random.randrange(15000, 32000)
        with contextlib.suppress(OSError), _bind("127.0.0.1", port):
            if port not in _given_out:
                _given_out.add(port)
                return port


def allow_many_sockets() -> None:
    """The usual soft limit is 1,024 open files, and each stream needs one."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def reachable_host(bound: str) -> str:
    """The address at which other machines reach a process that is bound to `bound`."""
    if bound not in ("0.0.0.0", "::"):
        return bound if is_address(bound) else socket.gethostbyname(bound)
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    default = {route[0] for route in routes if route[1] == "00000000"}
    found = [
        (entry.family != socket.AF_INET, name not in default, entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
        and not ((ip := ipaddress.ip_address(entry.address)).is_loopback or ip.is_link_local)
    ]
    if not found:
        raise SetupError("this machine has no address that others can reach: give --kv-host")
    return min(found)[2]
