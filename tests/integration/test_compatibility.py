"""What was written against the first release keeps working."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.first_release import path_to, unpack
from scripts.processes import Fleet
from tests.support import http, surface
from tests.support.paths import ROOT

CLIENT = """
import sys
from tests.support.paths import DATA, ROOT
from pdserve.client import Client, chat
print(Client(sys.argv[1]).complete(chat("say: hi", images=[b"picture"])).text)
"""


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """The folder that has its files."""
    unpack(folder := tmp_path_factory.mktemp("first_release"))
    return folder


def python(tree, *arguments):
    done = subprocess.run(
        [sys.executable, "-P", *arguments], env=os.environ | path_to(tree), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_no_released_field_flag_route_metric_or_client_name_has_gone(old):
    (old_file, *released), (_, *current) = (python(tree, surface.__file__) for tree in (old, ROOT))
    assert Path(old_file).is_relative_to(old)
    assert {item.split()[0] for item in released} == {"field", "value", "call", "flag", "route", "metric", "client"}
    assert not set(released) - set(current)


def test_its_router_client_and_example_work_with_todays_processes(old, tmp_path):
    with Fleet(tmp_path, path_to(ROOT)) as today, Fleet(tmp_path, path_to(old)) as then:
        prefill, decode = (
            today.worker(role, "m", "--engine=scripted", "--max-num-seqs=2") for role in ("prefill", "decode")
        )
        routers = [fleet.router([prefill], [decode]) for fleet in (today, then)]
        for router in routers:
            reply = http.ask(router.wait_ready(), http.streamed({"prompt": [f"say: {n}" for n in range(8)]}))
            assert [choice["text"] for choice in reply["choices"]] == list("01234567")
        assert python(old, "-c", CLIENT, routers[0].address) == ["hi"]
        assert python(old, old / "examples/own_router.py", prefill.address, decode.address, "say: hi") == ["hi"]


def test_todays_router_serves_grpc_with_its_workers_and_says_why_it_cannot_serve_http(old, tmp_path):
    with Fleet(tmp_path, path_to(ROOT)) as today, Fleet(tmp_path, path_to(old)) as then:
        workers = [[then.worker(role, "m", "--engine=scripted")] for role in ("prefill", "decode")]
        router = today.router(*workers).wait_ready()
        assert python(ROOT, "-c", CLIENT, router.address) == ["hi"]
        response = http.post(router, {"prompt": "say: hi"})
        assert response.status_code == 503 and "upgrade workers before routers" in response.text
