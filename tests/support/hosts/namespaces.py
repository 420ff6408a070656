"""Hosts on a private network. They live in a user namespace, so this needs no root and changes nothing outside."""

import contextlib
import json
import os
import shlex
import socket
import subprocess
import sys

from scripts.processes import wait_until

# Starting a process costs far more than a request does, so one makes many sockets.
_SOCKETS = 64
_SEND_SOCKETS = f"""
import socket
socket.send_fds(socket.socket(fileno=0), [b"."], [socket.socket().detach() for _ in range({_SOCKETS})])
"""


class Network:
    def __init__(self, exits):
        self._exits = exits
        self._hosts = {}
        self._sockets = {}
        self._switch = self._hold(["unshare", "--user", "--map-root-user", "--net"])
        self._run(self._switch, "ip link add bridge0 up type bridge")

    def _hold(self, command):
        holder = subprocess.Popen([*command, "cat"], stdin=subprocess.PIPE)
        self._exits.callback(holder.communicate)

        def entered():
            assert holder.poll() is None, "this test needs unprivileged user namespaces, util-linux and iproute2"
            return os.readlink(f"/proc/{holder.pid}/exe").endswith("cat")

        wait_until(entered, 10, "a namespace")
        return holder.pid

    @staticmethod
    def _enter(pid):
        return ["nsenter", f"--target={pid}", "--user", "--net", "--preserve-credentials"]

    def _run(self, pid, command):
        env = {**os.environ, "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
        return subprocess.check_output([*self._enter(pid), *command.split()], env=env)

    def add(self, name, address):
        self._hosts[name] = pid = self._hold([*self._enter(self._switch), "unshare", "--net"])
        self._run(self._switch, f"ip link add {name} up master bridge0 type veth peer name eth0 netns {pid}")
        for command in ("link set lo up", f"address add {address}/24 dev eth0", "link set eth0 up"):
            self._run(pid, f"ip {command}")

    def on(self, name, own_memory=False, names=None):
        """Put this before a command. vLLM takes processes that can share memory for those of one host.

        `names` is a file that stands in for /etc/hosts. A name may have several addresses in it.
        """
        steps = ["mount -t tmpfs tmpfs /dev/shm"] * own_memory
        if names:
            steps += [f"mount --bind {shlex.quote(str(names))} /etc/hosts", "export RESOLV_MULTI=on"]
        apart = ["unshare", "--mount", "sh", "-c", " && ".join([*steps, 'exec "$@"']), "sh"]
        return [*self._enter(self._hosts[name]), *apart * bool(steps)]

    def connect(self, name, address):
        """A connection from that host, for use in this process. A socket stays in the namespace that made it."""
        if not self._sockets.get(name):
            ours, theirs = socket.socketpair()
            with ours, theirs:
                subprocess.run([*self.on(name), sys.executable, "-ISc", _SEND_SOCKETS], stdin=theirs, check=True)
                numbers = socket.recv_fds(ours, 1, _SOCKETS)[1]
            self._sockets[name] = [self._exits.enter_context(socket.socket(fileno=number)) for number in numbers]
        connection = self._sockets[name].pop()
        try:
            connection.connect(address)
        except OSError:
            connection.close()
            raise
        return connection

    def received_bytes(self, name):
        return json.loads(self._run(self._hosts[name], "ip -json -stats link show eth0"))[0]["stats64"]["rx"]["bytes"]

    @contextlib.contextmanager
    def cut(self, *names):
        """Silently drops what these hosts send each other. They still reach the rest."""
        for name in names:
            self._run(self._switch, f"bridge link set dev {name} isolated on")
        try:
            yield
        finally:
            for name in names:
                self._run(self._switch, f"bridge link set dev {name} isolated off")
