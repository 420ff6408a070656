"""A decode worker that spans two hosts, on real engines."""

import contextlib
import json
import signal
import subprocess
import sys

from pdserve.cli.up.children import PDSERVE, Child
from scripts import models
from scripts.processes import wait_until
from tests.support.engines import families
from tests.support.engines.families import ON_CPU
from tests.support.hosts.namespaces import Network

# These exist only inside the test's own namespaces.
HOSTS = {"prefill": "10.78.0.1", "leader": "10.78.0.2", "follower": "10.78.0.3"}
GET = "import sys, urllib.request as u; print(u.build_opener(u.ProxyHandler({})).open(sys.argv[1]).read().decode())"


@contextlib.contextmanager
def _started(folder, layout):
    (model,), children = models.built("llama"), {}
    # Shared memory would get around the network.
    env = {"UCX_TLS": "tcp,self" if ON_CPU else "tcp,self,cuda_copy"}
    engine = [str(model), *families.SMALL, "--host=0.0.0.0", "--metrics-port=9090"]
    decode = ["decode", *engine, layout, "--nnodes=2", f"--master-addr={HOSTS['leader']}"]
    commands = {
        "follower": [*decode, "--node-rank=1", "--headless"],
        "leader": decode,
        "prefill": ["prefill", *engine],
        "router": ["router", "--prefill=127.0.0.1:50061", f"--decode={HOSTS['leader']}:50071"],
    }
    with contextlib.ExitStack() as exits:
        network = Network(exits)
        for name, address in HOSTS.items():
            network.add(name, address)
        for number, (name, arguments) in enumerate(commands.items()):
            gpu = {} if ON_CPU else {"CUDA_VISIBLE_DEVICES": str(number % 2)}
            command = [*network.on(name if name in HOSTS else "prefill", own_memory=True), *PDSERVE, *arguments]
            children[name] = Child(name, command, folder / f"{name}.log", env | gpu)
            exits.callback(children[name].kill)

        def get(url):
            done = subprocess.run([*network.on("prefill"), sys.executable, "-c", GET, url], capture_output=True)
            return done.stdout.decode()

        def ready():
            for child in children.values():
                assert child.alive, "\n".join(child.tail()[-30:])
            logged = "worker ready" in children["leader"].log.read_text()
            return logged and get("http://127.0.0.1:8000/ready")

        wait_until(ready, 500, "the workers")
        yield network, children, get


def serves_until_its_follower_is_lost(folder, layout, loss):
    """`loss` is "killed" or "cut off"."""
    with _started(folder, layout) as (network, children, get):
        assert get(f"http://{HOSTS['follower']}:9090/ready").strip() == "ok"
        before = network.received_bytes("follower")
        done = subprocess.run([*network.on("prefill"), *PDSERVE, "check", "--json"], capture_output=True, text=True)
        report = json.loads(done.stdout)
        assert report["passed"], families.faults(report)
        assert network.received_bytes("follower") - before > report["pairs"][0]["transfer"]["kv_bytes"]

        with network.cut("leader", "follower") if loss == "cut off" else contextlib.nullcontext():
            if loss == "killed":
                children["follower"].process.send_signal(signal.SIGKILL)
            assert children["leader"].process.wait(90) == 1
            assert children["follower"].process.wait(90) != 0
        assert f"the follower at {HOSTS['follower']}" in children["leader"].log.read_text()
        assert not get("http://127.0.0.1:8000/ready")
