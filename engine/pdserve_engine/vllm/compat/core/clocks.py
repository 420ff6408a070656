"""Reads the clocks of prefill engines, so that decode knows by its own clock when a hand-off expires.

A prefill engine stamps a hand-off with its `perf_counter`, and its NIXL side channel tells anyone what that reads now.
No clock has to agree with another: they only have to run at nearly the same rate. Runs in the engine's process.
"""

import math
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import zmq
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import GET_META_MSG
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.utils import zmq_ctx
from vllm.utils.network_utils import make_zmq_path

# The most that two clocks' rates differ by. NTP slews each by half of this at most.
_DRIFT = 1e-3
# A reading is refreshed in the background after the first limit. After the second, it has drifted too far to use.
_REFRESH_SECONDS, _USABLE_SECONDS = 30, 300
_ANSWER_MILLISECONDS = 5000
_TRIES, _QUICK_SECONDS = 3, 0.05


@dataclass(frozen=True)
class ClockReading:
    """A prefill engine's clock read `theirs` after ours read `asked`, so the round trip only shortens a lease."""

    asked: float
    theirs: float

    def earliest(self, their_time: float) -> float:
        """The earliest that our clock can read when the prefill engine's clock reads `their_time`."""
        span = their_time - self.theirs
        return self.asked + span - _DRIFT * abs(span)


def read(host: str, port: int) -> ClockReading:
    with zmq_ctx(zmq.REQ, make_zmq_path("tcp", host, port)) as socket:
        socket.setsockopt(zmq.RCVTIMEO, _ANSWER_MILLISECONDS)
        for _ in range(_TRIES):
            asked = time.perf_counter()
            socket.send(msgspec.msgpack.encode((GET_META_MSG, 0, 0)))
            _, stamp = socket.recv_multipart()
            if time.perf_counter() - asked < _QUICK_SECONDS:
                break
    return ClockReading(asked, msgspec.msgpack.decode(stamp, type=float))


class Peer:
    """One prefill engine's clock. Asking never blocks the scheduler."""

    def __init__(self, host: str, port: int) -> None:
        self._address = (host, port)
        self._reading: ClockReading | None = None
        self._asking = False
        self.used_at = self.failed_at = -math.inf

    def reading(self, held_since: float, now: float) -> ClockReading | None:
        """A reading that can judge a hand-off stamped `held_since`, or None while one is being fetched."""
        self.used_at, reading = now, self._reading
        age = now - reading.asked if reading else math.inf
        # A stamp from the future shows that our clock stood still, as it does while a host is suspended.
        usable = reading and age < _USABLE_SECONDS and reading.earliest(held_since) <= now
        if (not usable or age > _REFRESH_SECONDS) and not self._asking:
            self._asking = True
            threading.Thread(target=self._ask, name="pdserve-clock", daemon=True).start()
        return reading if usable else None

    def _ask(self) -> None:
        try:
            self._reading = read(*self._address)
        except (zmq.ZMQError, ValueError):  # The loads that wait for this clock report the failure.
            self.failed_at = time.perf_counter()
        finally:
            self._asking = False


class Peers:
    """The prefill engines that this decode engine has met."""

    def __init__(self) -> None:
        self._peers: dict[str, Peer] = {}

    def holder(self, params: Mapping[str, Any], now: float) -> Peer:
        """The engine that holds the KV that these transfer parameters describe."""
        name = params["remote_engine_id"]
        if name not in self._peers:
            self._peers = {key: peer for key, peer in self._peers.items() if now - peer.used_at < _USABLE_SECONDS}
            self._peers[name] = Peer(params["remote_host"], params["remote_port"])
        return self._peers[name]
