"""The flags of a host that follows its worker's leader."""

from types import SimpleNamespace

import pytest

from pdserve.cli import main
from pdserve.cli.servers import worker
from pdserve.transport.net import free_port
from pdserve_engine.config import Hosts
from pdserve_engine.errors import SetupError


@pytest.fixture
def preview(monkeypatch):
    settings = SimpleNamespace(hosts=Hosts(range(0), "127.0.0.1", follows=True), gpus=0, notes=[])
    monkeypatch.setattr(worker.launch, "resolve", lambda _: settings)
    monkeypatch.setattr(worker.launch, "preview", lambda _: {})
    return lambda role, *flags: worker.preview(main.parse([role, "m", f"--follower-port={free_port()}", *flags]))


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_follower_needs_no_flag_of_its_own(preview, role):
    assert "follows the leader" in preview(role).rows["hosts"]


@pytest.mark.parametrize("flag", ["--engine-timeout=9", "--progress-timeout=9", "--encoder-tls"])
def test_a_flag_that_only_the_leader_uses_is_refused(preview, flag):
    with pytest.raises(SetupError, match=f"{flag.partition('=')[0]} .*serves no requests"):
        preview("prefill", flag)
