"""`pdserve up`: checks the flags, starts a router and its workers, and stops them all when one dies or at Ctrl-C."""

import argparse
import contextlib
import http.client
import json
import shlex
import signal
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import grpc
from rich.console import Console
from rich.text import Text

from pdserve.cli import main, options
from pdserve.cli.servers import dry_run, worker
from pdserve.cli.up import children, flag_sharing, last_words, layout, stages
from pdserve.cli.up.children import PDSERVE, Child
from pdserve.router.config import RouterConfig
from pdserve.runtime.text import line, printable
from pdserve.transport import net, rpc
from pdserve.worker.media.url_policy import HostPolicy
from pdserve_engine.errors import SetupError, gathering, refuse_all
from pdserve_engine.process import device
from pdserve_engine.vllm.startup import demand, environment
from pdserve_proto.v1 import worker_pb2, worker_pb2_grpc

_DRAIN_SECONDS = 10
_PROGRESS_SECONDS = 10
_ROLES = ("prefill", "decode")


def add_arguments(parser: options.CommandParser, command: str) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs="?",
        help=f"A Hugging Face name or a folder. Default: {layout.GPU_MODEL} on a GPU, {layout.CPU_MODEL} on a CPU.",
    )
    parser.add("--host", "ADDRESS", "The router's address. Workers stay on loopback.", default=RouterConfig.host)
    text = "The port of the HTTP front. --port is the same."
    parser.add("--http-port", "N", text, options.port, RouterConfig.http_port)
    parser.add("--port", "N", argparse.SUPPRESS, options.port, argparse.SUPPRESS, dest="http_port")
    parser.add("--grpc-port", "N", "The router's gRPC port.", options.port, RouterConfig.grpc_port)
    for role in _ROLES:
        parser.add(f"--{role}-workers", "N", f"How many {role} workers to start.", options.number(int, 1, 64), 1)
        text = (
            f"Where {role} serves /metrics, on loopback. Further workers take the next ports. Free ports if not given."
        )
        parser.add(f"--{role}-metrics-port", "N", text, options.port)
    text = "How many encoders to start. Each takes as many GPUs as another worker."
    parser.add("--encoders", "N", text, options.number(int, 0, 64), 0)
    parser.add("--log-dir", "FOLDER", "Where the logs go. A new temporary folder if not given.", Path)
    dry_run.add_flag(parser)
    options.add_config(parser)


def _dialled(host: str) -> str:
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def _why_unready(host: str, port: int) -> str | None:
    """Returns None for a server that is ready. Otherwise it returns the server's reason, or "" if none answers."""
    try:
        with contextlib.closing(http.client.HTTPConnection(host, port, timeout=2)) as connection:
            connection.request("GET", "/ready")
            response = connection.getresponse()
            return None if response.status == 200 else line(response.read().decode(errors="replace").strip())
    except (OSError, http.client.HTTPException):
        return ""


def is_ready(host: str, port: int) -> bool:
    return _why_unready(host, port) is None


class _Stack:
    def __init__(self, log_dir: Path) -> None:
        self.children: list[Child] = []
        self.console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._log_dir = log_dir
        self.probes: dict[str, int] = {}
        self._memory_kills = last_words.MemoryKills()

    def start(
        self, name: str, arguments: list[str], env: dict[str, str] | None = None, probe: int | None = None
    ) -> None:
        self.probes[name] = probe or net.free_port()
        log = self._log_dir / f"{name}.log"
        log.unlink(missing_ok=True)
        self.children.append(
            Child(name, [*PDSERVE, layout.role_of(name), *arguments, f"--metrics-port={self.probes[name]}"], log, env)
        )

    def check(self) -> None:
        dead = next((child for child in self.children if not child.alive), None)
        out_of_memory = self._memory_kills.lately()
        if dead:
            raise SetupError(printable(last_words.why_dead(dead, out_of_memory)))

    def wait_for(self, name: str, host: str = "127.0.0.1") -> None:
        child, started = next(child for child in self.children if child.name == name), time.monotonic()
        due, stage = 0, "trying the workers" if name == "router" else stages.FIRST
        with self.console.status("") as spinner:
            while (reason := _why_unready(host, self.probes[name])) is not None:
                self.check()
                seconds = time.monotonic() - started
                stage = stages.latest(child.tail(), stage)
                spinner.update(Text(progress := f"{name}, {seconds:.0f} s: {stage}" + f" ({reason})" * bool(reason)))
                # A pipe or a file shows no spinner.
                if not self.console.is_interactive and seconds >= due:
                    self.console.print(progress)
                    due += _PROGRESS_SECONDS
                time.sleep(0.25)
        self.console.print(f"{name} is ready")


@dataclass(frozen=True)
class _Launch:
    """A command line of `up` that has been checked, with the settings that it gives each process."""

    shares: flag_sharing.Shares
    router: argparse.Namespace
    on: str
    layout: layout.Layout
    notes: Sequence[str]


def _served_names(port: int) -> str:
    """Asks the decode worker for the names that it serves, which depend on its flags and its model."""
    with grpc.insecure_channel(f"127.0.0.1:{port}", rpc.channel_options(None)) as channel:
        try:
            stub = worker_pb2_grpc.WorkerServiceStub(channel)
            info: worker_pb2.WorkerInfo = stub.GetInfo(worker_pb2.GetInfoRequest(), timeout=60)
        except grpc.RpcError as error:
            raise SetupError(f"decode was ready, and then did not answer: {error.details()}") from None
    own, *others = list(info.model_names) + sorted(info.adapters)
    return line(f"{own} (also {', '.join(others)})" if others else own)


def _instructions(args: argparse.Namespace, launch: _Launch, names: str, probes: Mapping[str, int]) -> str:
    host, front = _dialled(args.host), launch.router
    secure = bool(front.tls_cert or front.ssl_certfile)
    url, target = f"http{'s' * secure}://{net.join(host, args.http_port)}/v1", net.join(host, args.grpc_port)
    body = json.dumps({"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32, "temperature": 0})
    router = ("" if target == "127.0.0.1:50051" else f" --router {target}") + " --tls" * secure
    keyed = bool(options.api_keys(front, front.api_key))
    header = f' -H "Authorization: Bearer ${options.API_KEY_VARIABLE}"' * keyed
    hosts = {"router": host, **dict.fromkeys(launch.layout.environments, "127.0.0.1")}
    width = max(map(len, hosts))
    metrics = "".join(f"  {name:<{width}} http://{net.join(at, probes[name])}/metrics\n" for name, at in hosts.items())
    return (
        f"\nServing {names}\n  OpenAI  {url}\n  gRPC    {target}\n\nMetrics\n{metrics}\n"
        f"Try{f', with a key exported as {options.API_KEY_VARIABLE}' * keyed}:\n"
        f'  pdserve chat "What is in this picture?" --image FILE_OR_URL --temperature 0{router}\n'
        f"  pdserve check{router}\n"
        f"  curl {url}/chat/completions{header} -H 'Content-Type: application/json' -d {shlex.quote(body)}\n\n"
        "Ctrl-C stops everything."
    )


def _read_demand(engine_flags: Sequence[str], on: device.Device, apart: bool) -> demand.Demand:
    if not engine_flags:
        return demand.Demand()
    if apart:
        return demand.read_apart(engine_flags)
    environment.prepare_dry_run(on)
    return demand.read(engine_flags)


def _names(args: argparse.Namespace) -> list[str]:
    return layout.worker_names(args.prefill_workers, args.decode_workers, args.encoders)


def _metrics_ports(args: argparse.Namespace) -> dict[str, int]:
    """The metrics ports that the flags give, by the worker's name."""
    first = {role: getattr(args, f"{role}_metrics_port") for role in _ROLES}
    names = {role: [name for name in _names(args) if layout.role_of(name) == role] for role in _ROLES if first[role]}
    return {name: port for role, each in names.items() for port, name in enumerate(each, first[role])}


def _prepare(args: argparse.Namespace) -> _Launch:
    """Checks the router's flags, the workers' flags and the layout, and reports all mistakes at once."""
    shares = flag_sharing.share_out(args.engine_flags)
    problems = [*shares.refusals]
    with gathering(problems):
        router = flag_sharing.router_arguments(shares)
        with gathering(problems):
            _require_ports(args, router.metrics_port)
    with gathering(problems):
        own, engine_flags = flag_sharing.worker_arguments(shares)
        with gathering(problems):
            HostPolicy(own.allow_media_host, own.allowed_media_domains)
        on = "cpu" if own.engine == "scripted" else device.detect()
        asked = _read_demand(engine_flags if own.engine == "vllm" else (), on, apart=not args.dry_run)
        plan = layout.plan(args.model, asked, on, device.visible_gpus() if on == "cuda" else (), _names(args))
    refuse_all(problems)
    return _Launch(shares, router, on, plan, asked.notes)


def _require_ports(args: argparse.Namespace, metrics_port: int | None) -> None:
    ports = {"--http-port": args.http_port, "--grpc-port": args.grpc_port, "--metrics-port": metrics_port}
    net.require_free(args.host, ports)
    on_loopback = {
        f"--{layout.role_of(name)}-metrics-port" + f" (for {name})" * (name not in _ROLES): port
        for name, port in _metrics_ports(args).items()
    }
    net.require_free("127.0.0.1", (ports if _dialled(args.host) == "127.0.0.1" else {}) | on_loopback)


def _worker_line(name: str, plan: layout.Layout, shares: flag_sharing.Shares, port: int) -> list[str]:
    role = layout.role_of(name)
    own = [f"--port={port}", *(("--kv-host=127.0.0.1", f"--kv-port={net.free_kv_port()}") if role in _ROLES else ())]
    return [plan.model, *plan.flags, *flag_sharing.command_line(flag_sharing.for_role(shares, role)), *own]


def _start(stack: _Stack, args: argparse.Namespace, launch: _Launch) -> str:
    """Starts the router and the workers, waits until they are ready, and returns the model names that they serve."""
    plan, shares = launch.layout, launch.shares
    ports = {name: net.free_port() for name in plan.environments}
    front = [f"--host={args.host}", f"--http-port={args.http_port}", f"--grpc-port={args.grpc_port}"]
    front += [f"--{layout.role_of(name)}=127.0.0.1:{port}" for name, port in ports.items()]
    stack.start("router", front + flag_sharing.command_line(shares.router), probe=launch.router.metrics_port)
    for name, port in ports.items():
        stack.start(
            name, _worker_line(name, plan, shares, port), dict(plan.environments[name]), _metrics_ports(args).get(name)
        )
        if plan.in_turn:
            stack.wait_for(name)
    for name in () if plan.in_turn else ports:
        stack.wait_for(name)
    stack.wait_for("router", _dialled(args.host))
    return _served_names(ports["decode"])


def _dry_run(args: argparse.Namespace) -> int:
    """Checks each worker's line as that worker would, even if `up` itself has refused something."""
    problems, plan = list[str](), None
    with gathering(problems):
        plan = _prepare(args).layout
    shares = flag_sharing.share_out(args.engine_flags)
    front = {"HTTP": net.join(args.host, args.http_port), "gRPC": net.join(args.host, args.grpc_port)}
    reports = [dry_run.Report("router", front)]
    for name in _names(args):
        with gathering(problems):
            model = args.model or layout.default_model(device.detect())
            plan = plan or layout.Layout(model, (), {each: {} for each in _names(args)})
            own = main.parse([layout.role_of(name), *_worker_line(name, plan, shares, net.free_port()), "--dry-run"])
            reports.append(worker.preview(own, place=plan.place(name)))
    refuse_all(problems)
    dry_run.show(reports)
    return 0


def run(args: argparse.Namespace) -> int:
    if args.dry_run:
        return _dry_run(args)
    launch = _prepare(args)
    log_dir = args.log_dir or Path(tempfile.mkdtemp(prefix="pdserve-"))
    try:
        log_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot make --log-dir {log_dir}: {error.strerror}") from None

    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    for number in (signal.SIGINT, signal.SIGTERM, *(() if under_nohup else (signal.SIGHUP,))):
        signal.signal(number, signal.default_int_handler)
    stack = _Stack(log_dir)
    dry_run.show_notes(launch.notes)
    stack.console.print(f"Loading {launch.layout.model} on {launch.on}. Logs: {log_dir}")
    graced = any(each.flag == "--grace" for each in launch.shares.router)
    try:
        names = _start(stack, args, launch)
        stack.console.print(_instructions(args, launch, names, stack.probes))
        while True:
            stack.check()
            time.sleep(0.25)
    except KeyboardInterrupt:
        return 0
    finally:
        children.stop(stack.children, _DRAIN_SECONDS + launch.router.grace_seconds * graced)
