"""Moves a run into a network namespace that has only loopback. Dynamo would listen on the host's own address."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

import psutil

from pdserve_engine.errors import SetupError

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def _only_loopback() -> bool:
    others = (entries for name, entries in psutil.net_if_addrs().items() if name != "lo")
    return not any(entry.family in (socket.AF_INET, socket.AF_INET6) for entries in others for entry in entries)


def enter() -> None:
    """Returns in such a namespace. Outside one, it starts this program again inside a new one."""
    if not _only_loopback():
        unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        if not shutil.which("unshare") or subprocess.run([*unshare, "true"], check=False).returncode:
            raise SetupError(
                "Dynamo needs a network namespace, and `unshare` cannot make one: leave it out of --stacks"
            )
        os.execvp("unshare", [*unshare, sys.executable, *sys.orig_argv[1:]])
    if not psutil.net_if_stats()["lo"].isup:
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
