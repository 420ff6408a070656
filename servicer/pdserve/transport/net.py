"""Addresses and ports."""

import asyncio
import contextlib
import functools
import ipaddress
import random
import resource
import socket
import threading
from collections.abc import Iterator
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


async def refuses(address: str, seconds: float) -> bool:
    """Whether a new connection is refused within this time."""
    try:
        async with asyncio.timeout(seconds):
            _, writer = await asyncio.open_connection(*split(address))
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    writer.close()
    return False


def listen(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def require_free(host: str, ports: dict[str, int | None]) -> None:
    """Fails for a taken port now, instead of after a model has loaded. `ports` has each port under its flag."""
    with contextlib.ExitStack() as held:
        for flag, port in ports.items():
            if not port:
                continue
            try:
                held.enter_context(listen(host, port))
            except (OSError, OverflowError) as error:
                reason = str(getattr(error, "strerror", error)).partition(" (")[0].lower()
                raise SetupError(f"cannot listen on {join(host, port)} ({reason}): change {flag} or --host") from None


# These ports lie below the kernel's own range, from which a connection could take a port before its server has started.
_PORTS, _BLOCK = range(10000, 32000), 100
_MOST_RANKS = 64
_choosing = threading.Lock()


@functools.cache
def _own_ports() -> Iterator[int]:
    """An engine binds its ports minutes after they were chosen. So that no other pdserve program chooses them
    meanwhile, each takes whole blocks, and marks a block by holding its first port until it exits."""
    with contextlib.ExitStack() as marks:
        for first in random.sample(firsts := _PORTS[::_BLOCK], len(firsts)):
            mark = marks.enter_context(socket.socket())
            try:
                mark.bind(("127.0.0.1", first))
            except OSError:
                mark.close()
            else:
                yield from range(first + 1, first + _BLOCK)


def free_port(span: int = 1) -> int:
    """The first of `span` free ports in a row."""
    found: list[int] = []
    with _choosing:
        for port in _own_ports():
            with contextlib.suppress(OSError), listen("127.0.0.1", port):
                found = [*found, port] if port - 1 in found else [port]
            if len(found) == span:
                return found[0]
    raise SetupError(f"there is no free port left between {_PORTS.start} and {_PORTS.stop}")


def free_kv_port() -> int:
    """A free port with more after it, since each data-parallel rank takes the next one."""
    return free_port(_MOST_RANKS)


def raise_limit(kind: int = resource.RLIMIT_NOFILE) -> None:
    """Raises a soft limit to its hard one. That on open files is usually 1,024, and each stream needs one."""
    most = resource.getrlimit(kind)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(kind, (most, most))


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
