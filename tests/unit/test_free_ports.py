import subprocess
import sys

import pytest

from pdserve.transport import net
from pdserve_engine.errors import SetupError

DRAW = """
import sys
from pdserve.transport import net
print(*(net.free_port() for _ in range(500)), flush=True)
sys.stdin.read()
"""


def test_programs_that_run_at_once_get_different_ports_though_none_is_bound_yet():
    def start():
        return subprocess.Popen([sys.executable, "-c", DRAW], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    with start() as one, start() as other:
        ports = one.stdout.readline().split() + other.stdout.readline().split()
    assert len(set(ports)) == 1000


def test_spans_do_not_overlap():
    ports = [
        port for span in (64, 1, 64, 2, 64) for first in [net.free_port(span)] for port in range(first, first + span)
    ]
    assert len(set(ports)) == len(ports)


def test_a_port_in_use_is_passed_over_and_running_out_is_an_error(monkeypatch):
    first = net.free_port(3)
    ports = iter(range(first, first + 3))
    monkeypatch.setattr(net, "_own_ports", lambda: ports)
    with net.listen("127.0.0.1", first + 1):
        assert [net.free_port(), net.free_port()] == [first, first + 2]
        with pytest.raises(SetupError, match="no free port"):
            net.free_port()
