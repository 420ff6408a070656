"""Real workers, routers and `vllm serve` as child processes, for the end-to-end tests and the chaos run."""

import contextlib
import os
import re
import signal
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol, Self

import psutil
from prometheus_client.parser import text_string_to_metric_families

from pdserve.cli.up.children import PDSERVE, Child
from pdserve.transport import net
from pdserve_engine.process import device
from pdserve_engine.vllm.startup import environment

# These flags are the same on a CPU and on a GPU, so that several engines fit and their answers compare.
SMALL_ENGINE = (
    "--served-model-name=tiny",
    "--enable-prompt-tokens-details",
    "--dtype=float32",
    "--enforce-eager",
    "--skip-mm-profiling",
    "--max-model-len=4096",
    "--block-size=128",
    "--kv-cache-memory-bytes=128M",
    "--gpu-memory-utilization=0.1",
)
_START_SECONDS = 400
_MOST_RANKS = 2
_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_until(condition: Callable[[], object], seconds: float, what: str) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds:g} s for {what}")
        time.sleep(0.05)


def sum_of_samples(exposed: str, name: str, labels: Mapping[str, str]) -> float:
    """Sums a metric's samples that have these labels. A metric or a label that does not exist is an error, not 0."""
    family = re.sub(r"_(sum|count|bucket)$", "", name)
    if f"# TYPE {name} " not in exposed and f"# TYPE {family} histogram" not in exposed:
        raise LookupError(f"the server has no metric {name}")
    # Parsing all of vLLM's metrics would cost more than most tests do.
    lines = "\n".join(line for line in exposed.splitlines() if line.startswith(name))
    samples = [each for found in text_string_to_metric_families(lines) for each in found.samples if each.name == name]
    if samples and (unknown := labels.keys() - samples[0].labels.keys()):
        raise LookupError(f"{name} has no label {unknown.pop()}")
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


class Addressed(Protocol):
    address: str


class Process:
    """A server that can be started again on the same ports."""

    def __init__(
        self, name: str, command: Sequence[str], logs: Path, env: Mapping[str, str], port: int, http_port: int
    ) -> None:
        self.address = f"127.0.0.1:{port}"
        self.url = f"http://127.0.0.1:{http_port}"
        self.ready_path = "/ready"
        self._make: Callable[[], Child] = lambda: Child(name, command, logs / f"{name}.log", env)
        self.child = self._make()

    def restart(self) -> None:
        self.child.kill()
        self.child = self._make()

    def get(self, path: str) -> str | None:
        """Returns the body at `path`, or None for an error status. Raises `OSError` if the server does not answer."""
        try:
            with _NO_PROXY.open(self.url + path, timeout=5) as response:
                return str(response.read().decode())
        except urllib.error.HTTPError:
            return None

    def wait_ready(self) -> Self:
        def ready() -> bool:
            if not self.child.alive:
                raise RuntimeError(f"{self.child.name} exited:\n" + "\n".join(self.child.tail()[-30:]))
            with contextlib.suppress(OSError):  # It does not listen yet.
                return self.get(self.ready_path) is not None
            return False

        wait_until(ready, _START_SECONDS, self.child.name)
        return self

    def metric(self, name: str, **labels: str) -> float:
        return sum_of_samples(self.get("/metrics") or "", name, labels)

    def family(self) -> list[psutil.Process]:
        own = psutil.Process(self.child.process.pid)
        return [own, *own.children(recursive=True)]

    def signal(self, number: signal.Signals, target: str = "all") -> None:
        """`target` is "all", "worker" for the front process alone, or "engine" for what it started."""
        family = self.family()
        for process in {"all": family, "worker": family[:1], "engine": family[1:]}[target]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, number)


class Fleet:
    """Starts servers, and kills them all on the way out."""

    def __init__(self, logs: Path, env: Mapping[str, str] | None = None) -> None:
        logs.mkdir(parents=True, exist_ok=True)
        self.logs = logs
        self._env = dict(env or {})
        self._processes: list[Process] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.child.kill()

    def _add(self, kind: str, command: Sequence[str], env: Mapping[str, str], port: int, http_port: int) -> Process:
        process = Process(f"{kind}-{port}", command, self.logs, {**self._env, **env}, port, http_port)
        self._processes.append(process)
        return process

    def worker(
        self, role: str, model: Path | str, *flags: str, program: Sequence[str] = PDSERVE, skew: float | None = None
    ) -> Process:
        """Starts a worker. `skew` sets its clocks wrong by that many seconds."""
        port, http_port = net.free_port(), net.free_port()
        ports = [f"--port={port}", f"--metrics-port={http_port}"]
        ports += [f"--kv-port={net.free_port(_MOST_RANKS)}"] if role != "encode" else []
        return _in_turn(self._add(role, [*program, role, str(model), *ports, *flags], _skewed(skew), port, http_port))

    def router(
        self, prefill: Sequence[Addressed], decode: Sequence[Addressed], *flags: str, program: Sequence[str] = PDSERVE
    ) -> Process:
        port, http_port = net.free_port(), net.free_port()
        workers = [f"--prefill={each.address}" for each in prefill] + [f"--decode={each.address}" for each in decode]
        command = [*program, "router", *workers, f"--grpc-port={port}", f"--http-port={http_port}", *flags]
        return self._add("router", command, {}, port, http_port)

    def single_server(self, model: Path, *flags: str) -> Process:
        """Plain `vllm serve`: the reference for every answer."""
        port, on_cpu = net.free_port(), device.detect() == "cpu"
        command = [PDSERVE[0], "-m", "vllm.entrypoints.openai.api_server", f"--model={model}", "--host=127.0.0.1"]
        command += [f"--port={port}", "--enable-prompt-tokens-details", "--enable-scale-out", *flags]
        env = environment.LOOPBACK | environment.for_device(device.detect())
        process = self._add("vllm", [*command, *["--no-enable-chunked-prefill"] * on_cpu], env, port, port)
        process.ready_path = "/health"
        return _in_turn(process)


def _skewed(seconds: float | None) -> dict[str, str]:
    if seconds is None:
        return {}
    folders = [str(Path(__file__).with_name("skew")), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"CLOCK_SKEW_SECONDS": str(seconds), "PYTHONPATH": os.pathsep.join(folders)}


def _in_turn(process: Process) -> Process:
    """On a GPU, waits until the process is ready, since engines that start at once misjudge its free memory."""
    return process.wait_ready() if device.detect() == "cuda" else process
