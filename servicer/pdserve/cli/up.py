"""`pdserve up`."""

import argparse
import http.client
import json
import re
import shlex
import signal
import tempfile
import time
from pathlib import Path

from rich.console import Console
from rich.text import Text

from pdserve import net
from pdserve.cli import children, layout, options
from pdserve.cli.children import PDSERVE, Child
from pdserve.cli.options import add
from pdserve.router.config import RouterConfig
from pdserve.text import printable
from pdserve_engine import device
from pdserve_engine.errors import SetupError

_DRAIN_SECONDS = 10
# Worker flags that `up` sets itself, or that would make sense only with a router's counterpart.
_NOT_PASSED_ON = re.compile(r"--(port|kv-port|kv-host|metrics-port|tls-[\w-]+)(=|$)")


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs="?",
        help=f"A Hugging Face name or a folder. Default: {layout.GPU_MODEL} on a GPU, {layout.CPU_MODEL} on a CPU.",
    )
    add(parser, "--host", "ADDRESS", "The router's address. Workers stay on loopback.", default=RouterConfig.host)
    add(parser, "--http-port", "N", "The port of the OpenAI front.", type=options.port, default=RouterConfig.http_port)
    add(parser, "--grpc-port", "N", "The router's gRPC port.", type=options.port, default=RouterConfig.grpc_port)
    add(parser, "--log-dir", "FOLDER", "Where the three logs go. A new temporary folder if not given.", type=Path)


def _dialled(host: str) -> str:
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def is_ready(host: str, port: int) -> bool:
    connection = http.client.HTTPConnection(host, port, timeout=2)
    try:
        connection.request("GET", "/ready")
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()


def _last_words(child: Child) -> str:
    lines = child.tail()
    refusal = next((line.removeprefix("pdserve: ") for line in reversed(lines) if line.startswith("pdserve: ")), "")
    first_error = next((found[0] for line in lines if (found := re.search(r"\b\w+Error: .+", line))), "")
    if refusal and "its log" not in refusal:
        return refusal
    cause = f": {first_error[:300]}" if first_error else ""
    return f"{child.name} exited with status {child.process.returncode}{cause} (log: {child.log})"


class _Stack:
    def __init__(self, log_dir: Path) -> None:
        self.children: list[Child] = []
        self.console = Console(markup=False, highlight=False, soft_wrap=True)
        self._log_dir = log_dir
        self._probes: dict[str, int] = {}

    def start(self, name: str, arguments: list[str], env: dict[str, str] | None = None) -> None:
        self._probes[name] = net.free_port()
        log = self._log_dir / f"{name}.log"
        log.unlink(missing_ok=True)
        self.children.append(
            Child(name, [*PDSERVE, name, *arguments, f"--metrics-port={self._probes[name]}"], log, env)
        )

    def check(self) -> None:
        for child in self.children:
            if not child.alive:
                raise SetupError(printable(_last_words(child)))

    def wait_for(self, name: str, host: str = "127.0.0.1") -> None:
        child, started = next(child for child in self.children if child.name == name), time.monotonic()
        with self.console.status("") as spinner:
            while not is_ready(host, self._probes[name]):
                self.check()
                doing = printable((child.tail() or ["starting"])[-1]).rpartition("] ")[2]
                line = f"{name}, {time.monotonic() - started:.0f} s: {doing}"
                spinner.update(Text(line[: self.console.width - 4]))
                time.sleep(0.25)
        self.console.print(f"{name} is ready")


def _instructions(args: argparse.Namespace, model: str) -> str:
    host = _dialled(args.host)
    http, grpc = f"http://{net.join(host, args.http_port)}/v1", net.join(host, args.grpc_port)
    body = json.dumps({"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32})
    router = "" if grpc == "127.0.0.1:50051" else f" --router {grpc}"
    return (
        f"\nServing {model}\n  OpenAI  {http}\n  gRPC    {grpc}\n\nTry:\n"
        f'  pdserve chat "What is in this picture?" --image FILE_OR_URL{router}\n'
        f"  curl {http}/chat/completions -H 'Content-Type: application/json' -d {shlex.quote(body)}\n\n"
        "Ctrl-C stops everything."
    )


def run(args: argparse.Namespace) -> int:
    if flag := next(filter(_NOT_PASSED_ON.match, args.engine_flags), None):
        raise SetupError(f"`up` takes no {flag}: use --http-port and --grpc-port, or start each process yourself")
    net.require_free(args.host, {"--http-port": args.http_port, "--grpc-port": args.grpc_port})
    on = "cpu" if {"scripted", "--engine=scripted"} & {*args.engine_flags} else device.detect()
    plan = layout.plan(args.model, args.engine_flags, on, device.visible_gpus() if on == "cuda" else ())
    log_dir = args.log_dir or Path(tempfile.mkdtemp(prefix="pdserve-"))
    try:
        log_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot make --log-dir {log_dir}: {error.strerror}") from None

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    stack = _Stack(log_dir)
    stack.console.print(f"Loading {plan.model} on {on}. Logs: {log_dir}")
    ports = {role: net.free_port() for role in plan.environments}
    try:
        stack.start(
            "router",
            [f"--host={args.host}", f"--http-port={args.http_port}", f"--grpc-port={args.grpc_port}"]
            + [f"--{role}=127.0.0.1:{port}" for role, port in ports.items()],
        )
        for role, port in ports.items():
            own = [f"--port={port}", f"--kv-port={net.free_port()}"]
            stack.start(role, [plan.model, *plan.flags, *own], dict(plan.environments[role]))
            if plan.in_turn and role == "prefill":
                stack.wait_for(role)
        for role in ("decode",) if plan.in_turn else ports:
            stack.wait_for(role)
        stack.wait_for("router", _dialled(args.host))
        stack.console.print(_instructions(args, plan.model))
        while True:
            stack.check()
            time.sleep(0.25)
    except KeyboardInterrupt:
        return 0
    finally:
        children.stop(stack.children, _DRAIN_SECONDS)
