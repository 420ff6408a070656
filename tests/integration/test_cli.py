"""The commands, as processes, over the scripted engine."""

import argparse
import codecs
import json
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from pdserve.cli import options
from pdserve.cli.children import PDSERVE, Child
from pdserve.net import free_port
from scripts.processes import wait_until


def run(*arguments, **keywords):
    return subprocess.run([*PDSERVE, *map(str, arguments)], capture_output=True, text=True, timeout=60, **keywords)


@pytest.fixture
def up(tmp_path):
    grpc_port = free_port()
    command = [*PDSERVE, "up", "m", "--engine", "scripted", f"--grpc-port={grpc_port}", f"--http-port={free_port()}"]
    child = Child("up", [*command, f"--log-dir={tmp_path}"], tmp_path / "up.log")
    try:
        wait_until(lambda: "Ctrl-C stops everything." in child.tail() or not child.alive, 60, "up")
        child.router = f"--router=127.0.0.1:{grpc_port}"
        child.started = psutil.Process(child.process.pid).children()
        yield child
    finally:
        child.kill()


def test_up_serves_what_it_prints_and_ctrl_c_stops_every_child(up, tmp_path):
    pasted = next(line for line in up.tail() if line.strip().startswith("curl"))
    assert json.loads(subprocess.check_output(pasted + " -s --noproxy '*'", shell=True))["model"] == "m"
    (tmp_path / "a.png").write_bytes(b"picture")
    answer = run("chat", "-", "--image", tmp_path / "a.png", "--legs", up.router, input="say: 안녕").stdout
    assert answer.startswith("안녕\nprefill") and answer.endswith("media processed: 0\n")
    rows = [line.split() for line in run("status", up.router).stdout.splitlines()[1:]]
    assert [(row[0], row[2], row[3], row[-1]) for row in rows] == [
        (r, "serving", "0/1024", "0%") for r in ("prefill", "decode")
    ]
    assert len(json.loads(run("status", "--json", up.router).stdout)["members"]) == 2

    up.process.send_signal(signal.SIGINT)
    assert up.process.wait(30) == 0
    assert len(up.started) == 3 and not any(child.is_running() for child in up.started)


def test_up_stops_when_a_child_dies(up):
    next(child for child in up.started if "decode" in child.cmdline()).kill()
    assert up.process.wait(30) == 2
    assert up.tail()[-1].startswith("pdserve: decode exited with status -9")
    assert not any(child.is_running() for child in up.started)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("serve", "invalid choice"),
        ("prefill", "name the model first"),
        ("router", "name the workers"),
        ("router --prefill nowhere --decode 127.0.0.1:1", "'nowhere' is not HOST:PORT"),
        ("router --sidecar --decode 127.0.0.1:1 --http-port {busy}", "change --http-port"),
        ("router --sidecar --decode 127.0.0.1:1 --http-port {free} --grpc-port {free}", "change --grpc-port"),
        ("router --sidecar --decode 127.0.0.1:1 --nope", "unrecognized arguments: --nope"),
        ("decode m --port {free} --kv-port {busy}", "change --kv-port"),
        ("decode m --port 70000", "from 1 to 65535"),
        ("decode m --port {free} --kv-port {free2} --tls-cert /nowhere --tls-key /nowhere", "cannot use /nowhere"),
        ("up m --engine scripted --http-port {free} --grpc-port {free2} --nope", "--nope is not a flag"),
        ("up --port 1", "use --http-port"),
        ("chat hi --image /nowhere.png", "cannot read /nowhere.png"),
        ("chat hi --router 127.0.0.1:{free}", "start one with `pdserve up`"),
    ],
)
def test_a_mistake_gets_one_line_that_says_what_to_do(arguments, advice):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        result = run(*arguments.format(busy=busy.getsockname()[1], free=free_port(), free2=free_port()).split())
    assert result.returncode == 2
    assert result.stderr.startswith("pdserve: ") and result.stderr.count("\n") == 1 and advice in result.stderr


def test_the_router_loads_no_engine_and_no_tracing_sdk():
    code = "import sys, pdserve.cli.router; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"torch", "vllm", "transformers", "tokenizers", "numpy", "opentelemetry.sdk"}


@pytest.mark.parametrize(
    "data", [b"one\ntwo", codecs.BOM_UTF8 + b"# keys\r\n one \r\n\r\ntwo\r\n", "one\r\ntwo\r\n".encode("utf-16")]
)
def test_key_files_as_editors_save_them(tmp_path, data):
    (tmp_path / "keys").write_bytes(data)
    assert options.api_keys(argparse.Namespace(api_key_file=tmp_path / "keys")) == ["one", "two"]


def test_an_empty_key_source_does_not_turn_authentication_off(monkeypatch):
    monkeypatch.setenv(options.API_KEY_VARIABLE, "")
    with pytest.raises(options.SetupError, match="must hold API keys"):
        options.api_keys(argparse.Namespace(api_key_file=None))
