import os
import signal
import urllib.request

import pytest

# Workers honour a proxy that this machine names, and the tests' media hosts are on loopback.
if proxies := urllib.request.getproxies_environment():
    os.environ["no_proxy"] = ",".join(filter(None, [proxies.get("no"), "localhost,127.0.0.1,127.0.0.0/8,::1"]))

# A shell makes its background jobs ignore SIGINT, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def no_real_time_priority():
    """Later threads would inherit it. They spin on a lock of torch's as they end, and its holder never gets a core."""
    yield
    assert os.sched_getscheduler(0) not in (os.SCHED_FIFO, os.SCHED_RR), "a library has made the tests real-time"
