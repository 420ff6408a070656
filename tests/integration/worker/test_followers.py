"""The link between a worker's hosts, and the ports of its ranks."""

import asyncio
import contextlib
import queue
import socket

import pytest

from pdserve.cli import main
from pdserve.cli.servers import worker
from pdserve.transport import net
from pdserve.worker.config import WorkerConfig
from pdserve.worker.multi_host import lead
from pdserve_engine.config import EngineConfig, Hosts
from pdserve_engine.errors import SetupError
from pdserve_engine.process import followers

HOST = "127.0.0.1"


@pytest.fixture
def leader():
    port, losses = net.free_port(), queue.Queue()
    with contextlib.closing(followers.Leader(net.listen(HOST, port), "decode worker", losses.put)):
        yield port, losses


def follower_by_hand(port):
    link = socket.create_connection((HOST, port))
    link.sendall(followers._greeting("decode worker"))
    assert link.recv(1)
    return link


def test_a_follower_waits_for_its_leader():
    assert not followers.try_to_join(HOST, net.free_port(), "decode worker", print)


def test_a_follower_of_another_worker_is_told_so_and_a_stranger_is_no_loss(leader):
    port, losses = leader
    with pytest.raises(SetupError, match="is not a prefill worker"):
        followers.try_to_join(HOST, port, "prefill worker", print)
    for noise in (b"", b"GET / HTTP/1.1\r\n\r\n"):
        with socket.create_connection((HOST, port)) as link:
            link.sendall(noise)
    follower_by_hand(port).close()
    assert losses.get(timeout=10) == f"the follower at {HOST} has exited"
    assert losses.empty()


def test_a_silent_follower_is_lost_and_one_that_beats_is_not(leader, monkeypatch):
    monkeypatch.setattr(followers, "_BEAT_SECONDS", 0.05)
    monkeypatch.setattr(followers, "_SILENCE_SECONDS", 2)
    port, losses = leader
    assert followers.try_to_join(HOST, port, "decode worker", losses.put)
    with follower_by_hand(port):
        assert "silent for 2 s" in losses.get(timeout=10)
    with pytest.raises(queue.Empty):
        losses.get(timeout=0.5)


@pytest.mark.parametrize(
    ("flag", "hosts"),
    [("--follower-port=1", Hosts(range(1))), ("--max-requests=1", Hosts(range(0), "leader", follows=True))],
)
def test_a_flag_that_this_host_has_no_use_for_is_refused(flag, hosts):
    worker._refuse_unused(main.parse(["decode", "m", flag]), Hosts(range(1), "leader"))
    with pytest.raises(SetupError, match=flag.partition("=")[0]):
        worker._refuse_unused(main.parse(["decode", "m", flag]), hosts)


async def test_a_leader_that_serves_on_loopback_takes_followers_on_its_kv_host():
    engine = EngineConfig(role="decode", model="m", kv_host="127.0.0.2", kv_port=1)
    config = WorkerConfig(engine=engine, port=1, follower_port=net.free_port())

    async def start():
        with pytest.raises(SetupError, match="is not a stranger"):
            await asyncio.to_thread(followers.try_to_join, "127.0.0.2", config.follower_port, "stranger", print)

    await lead(config, "decode worker", start())


def test_every_ranks_kv_port_is_checked():
    engine = EngineConfig(role="decode", model="m", kv_port=(first := net.free_port(4)))
    config = WorkerConfig(engine=engine, port=net.free_port())
    with net.listen(HOST, first + 2):
        worker._require_ports(config, Hosts(range(2)))
        with pytest.raises(SetupError, match=rf":{first + 2} .*--kv-port \(data-parallel rank 2"):
            worker._require_ports(config, Hosts(range(2, 4)))
