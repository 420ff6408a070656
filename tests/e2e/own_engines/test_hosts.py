"""Router, prefill and decode on hosts of their own, with mutual TLS and real engines."""

import contextlib
import itertools
import subprocess
import sys
from types import SimpleNamespace

import pytest

from pdserve.cli.up.children import PDSERVE, Child
from pdserve_engine.process import device
from scripts import models
from scripts.processes import SMALL_ENGINE, wait_until
from scripts.samples import picture
from tests.support import certificates
from tests.support.hosts.namespaces import Network

# These exist only inside the test's own namespaces.
HOSTS = {"router": "10.77.0.1", "prefill": "10.77.0.2", "decode": "10.77.0.3", "caller": "10.77.0.4"}
HOSTS |= {"spare": "10.77.0.5", "router2": "10.77.0.6"}
# 768 picture tokens, each with keys and values of 64 floats in 2 layers.
KV_BYTES = 768 * 2 * 2 * 64 * 4

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("hosts"), models.qwen3_vl()
    files = certificates.issue(folder)
    (folder / "keys").write_text("secret-key\n")
    serve = ["--host=0.0.0.0", f"--tls-cert={files.cert}", f"--tls-key={files.key}", f"--tls-client-ca={files.ca}"]
    trust = [f"tls-ca={files.ca}", f"tls-server-name={certificates.NAME}"]
    identity = [f"tls-cert={files.cert}", f"tls-key={files.key}"]
    # Shared memory would get around the network.
    env = {"UCX_TLS": "tcp,self" if device.detect() == "cpu" else "tcp,self,cuda_copy"}
    with contextlib.ExitStack() as exits:
        network = Network(exits)
        for name, address in HOSTS.items():
            network.add(name, address)

        def start(name, *arguments):
            child = Child(name, [*network.on(name), *PDSERVE, *arguments, *serve], folder / f"{name}.log", env)
            exits.callback(child.kill)
            return child

        def logged(child, text):
            assert child.alive, "\n".join(child.tail()[-20:])
            return any(text in line for line in child.tail())

        started = {}
        for name, role in {"prefill": "prefill", "decode": "decode", "spare": "decode"}.items():
            started[name] = worker = start(name, role, str(model), *SMALL_ENGINE, "--port=9000", "--kv-lease=6")
            if device.detect() == "cuda":
                wait_until(lambda worker=worker: logged(worker, "worker ready"), 400, name)
        flags = [f"--{role}={HOSTS[role]}:9000" for role in ("prefill", "decode")]
        flags += [*(f"--worker-{flag}" for flag in (*trust, *identity)), f"--api-key-file={folder / 'keys'}"]
        start("router", "router", *flags, "--max-attempts=2")
        start("router2", "router", *flags, f"--decode={HOSTS['spare']}:9000")
        for worker in (started["decode"], started["spare"]):
            wait_until(lambda worker=worker: logged(worker, "NIXL compatibility check passed"), 400, "the handshake")

        def run(*command, router="router", certificate=True, key=True):
            command += (f"--router={HOSTS[router]}:50051", *(f"--{flag}" for flag in (*trust, *identity * certificate)))
            command += (f"--api-key-file={folder / 'keys'}",) * key
            return subprocess.run(
                [*network.on("caller"), *PDSERVE, *command], capture_output=True, text=True, timeout=90
            )

        def ask(seed, **how):
            (image := folder / "picture.png").write_bytes(picture(seed, 1024, 768))
            return run(
                "chat", "Describe this.", f"--image={image}", "--temperature=0", "--max-tokens=16", "--legs", **how
            )

        yield SimpleNamespace(network=network, ask=ask, run=run, files=files)


def test_a_picture_request_is_served_with_its_kv_crossing_the_network(site):
    before = site.network.received_bytes("decode")
    result = site.ask(1)
    assert result.returncode == 0, result.stderr
    assert [line.split()[::5] for line in result.stdout.splitlines()[-2:]] == [["prefill", "1"], ["decode", "0"]]
    assert site.network.received_bytes("decode") - before > KV_BYTES


def test_a_cut_link_gives_a_typed_failure_and_service_returns(site):
    with site.network.cut("prefill", "decode"):
        failed = site.ask(2)
    assert failed.returncode == 2
    assert "2 attempts failed, the last because the KV transfer failed" in failed.stderr
    wait_until(lambda: site.ask(3).returncode == 0, 120, "service to return")
    again = site.ask(2)
    assert again.returncode == 0 and failed.stdout and again.stdout.startswith(failed.stdout)


def test_a_pair_whose_link_is_cut_is_taken_out_and_comes_back_with_the_link(site):
    def is_out():
        rows = [line.split() for line in site.run("status", router="router2").stdout.splitlines()]
        return ["decode", f"{HOSTS['decode']}:9000", "out"] in [row[:3] for row in rows]

    def ask():
        """Returns the request's legs, and whether its KV went to the first decode worker."""
        before, result = site.network.received_bytes("decode"), site.ask(seed := next(seeds), router="router2")
        assert result.returncode == 0, result.stderr
        lines = result.stdout.splitlines()
        answers[seed] = [line for line in lines if "media processed" not in line]
        return len(lines) - len(answers[seed]), site.network.received_bytes("decode") - before > KV_BYTES

    answers, seeds = {}, itertools.count(10)
    with site.network.cut("prefill", "decode"):
        wait_until(lambda: ask() and is_out(), 120, "the pair to be taken out")
        assert [ask() for _ in range(3)] == [(2, False)] * 3
    during = dict(answers)
    wait_until(lambda: not is_out(), 180, "the pair to come back")
    wait_until(lambda: ask() == (2, True), 60, "the pair to get a request")
    for seed, answer in list(during.items())[:3]:
        assert site.ask(seed).stdout.splitlines()[:-2] == answer


def test_a_caller_with_no_certificate_or_no_key_is_refused(site):
    assert "cannot reach a router" in site.ask(1, certificate=False).stderr
    assert "the API key is missing or wrong" in site.ask(1, key=False).stderr


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_workers_refuse_a_caller_with_no_certificate(site, role):
    probe = (
        "import sys; from pdserve.client import Client, Tls\n"
        f"tls = Tls(*sys.argv[1:], ca={str(site.files.ca)!r}, server_name={certificates.NAME!r})\n"
        f"Client('{HOSTS[role]}:9000', tls=tls).workers()"
    )
    command = [*site.network.on("caller"), sys.executable, "-c", probe]
    without, with_one = (
        subprocess.run([*command, *own], capture_output=True, text=True).stderr
        for own in ([], [site.files.cert, site.files.key])
    )
    assert "failed to connect" in without
    assert "Method not found" in with_one
