"""The link between the hosts of one worker: its leader, which serves requests, and its followers.

vLLM notices a lost host only when a step times out, and never while it is idle. So each follower keeps a connection to
the leader, with heartbeats both ways. The link runs on threads, since loading a model blocks the event loop.
"""

import contextlib
import socket
import threading
import time
from collections.abc import Callable

from pdserve_engine.errors import SetupError

_BEAT_SECONDS = 1
_SILENCE_SECONDS = 15
_BEAT, _REFUSAL = b".", b"!"
_MARK = b"pdserve follower: "
_MOST_GREETING_BYTES = 8192

OnLoss = Callable[[str], None]
"""A callback that is told, on another thread, which host was lost and how."""


def _watch(link: socket.socket, peer: str, on_loss: OnLoss) -> None:
    link.settimeout(_SILENCE_SECONDS)
    try:
        link.sendall(_BEAT)
        while link.recv(4096):
            time.sleep(_BEAT_SECONDS)
            link.sendall(_BEAT)
        how = "has exited"
    except TimeoutError:
        how = f"has been silent for {_SILENCE_SECONDS} s"
    except OSError:
        how = "has exited"
    link.close()
    on_loss(f"{peer} {how}")


def _start(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _greeting(worker: str) -> bytes:
    return _MARK + worker.encode(errors="replace") + b"\n"


class Leader:
    """Takes followers until `close`. Call that once the engine has started, as every follower has joined by then."""

    def __init__(self, listener: socket.socket, worker: str, on_loss: OnLoss) -> None:
        """`worker` describes the worker. A follower has to give the same description."""
        self._listener = listener
        self._greeting = _greeting(worker)
        self._on_loss = on_loss
        _start(self._accept)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                link, (host, *_) = self._listener.accept()
                _start(self._serve, link, host)

    def _serve(self, link: socket.socket, host: str) -> None:
        """A connection that does not greet us, such as a port scan's, is no follower and no loss."""
        link.settimeout(_SILENCE_SECONDS)
        with link, contextlib.suppress(OSError):
            with link.makefile("rb") as lines:
                greeting = lines.readline(_MOST_GREETING_BYTES)
            if greeting == self._greeting:
                _watch(link, f"the follower at {host}", self._on_loss)
            elif greeting.startswith(_MARK):
                link.sendall(_REFUSAL)

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)  # Wakes the thread that waits in `accept`.
        self._listener.close()


def try_to_join(host: str, port: int, worker: str, on_loss: OnLoss) -> bool:
    """Connects a follower to its leader. Returns false if the leader is not taking followers yet."""
    try:
        with socket.create_connection((host, port), _SILENCE_SECONDS) as link:
            link.sendall(_greeting(worker))
            if (answer := link.recv(1)) == _BEAT:
                _start(_watch, link.dup(), f"the leader at {host}", on_loss)
    except OSError:
        return False
    if answer == _REFUSAL:
        raise SetupError(f"the leader at {host} is not a {worker}: give every host the same role, model and release")
    return answer == _BEAT
