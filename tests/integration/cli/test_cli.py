"""The commands, as processes, over the scripted engine."""

import argparse
import codecs
import contextlib
import json
import os
import re
import signal
import socket
import ssl
import subprocess
import sys

import httpx
import psutil
import pytest

from pdserve.cli import options
from pdserve.cli.up.children import PDSERVE, Child
from pdserve.transport.net import free_port
from scripts.processes import wait_until
from tests.support import certificates
from tests.support.http import file_server


def run(*arguments, **keywords):
    return subprocess.run([*PDSERVE, *map(str, arguments)], capture_output=True, text=True, timeout=60, **keywords)


@contextlib.contextmanager
def started(tmp_path, *flags, under=(), **env):
    grpc_port = free_port()
    command = [*PDSERVE, "up", *flags, "--engine", "scripted", f"--grpc-port={grpc_port}", f"--log-dir={tmp_path}"]
    child = Child("up", [*under, *command], tmp_path / "up.log", env)
    try:
        wait_until(lambda: "Ctrl-C stops everything." in child.tail() or not child.alive, 60, "up")
        child.router = f"--router=127.0.0.1:{grpc_port}"
        child.started = psutil.Process(child.process.pid).children()
        yield child
    finally:
        child.kill()


@pytest.fixture
def up(tmp_path):
    with started(tmp_path, "m", f"--http-port={free_port()}") as child:
        yield child


def test_up_serves_what_it_prints_and_ctrl_c_stops_every_child(up, tmp_path):
    pasted = next(line for line in up.tail() if line.strip().startswith("curl"))
    assert json.loads(subprocess.check_output(pasted + " -s --noproxy '*'", shell=True))["model"] == "m"
    (tmp_path / "a.png").write_bytes(b"picture")
    answer = run("chat", "-", "--image", tmp_path / "a.png", "--legs", up.router, input="say: 안녕").stdout
    assert answer.startswith("안녕\nprefill") and answer.endswith("media processed: 0\n")
    rows = [line.split() for line in run("status", up.router).stdout.splitlines()[1:3]]
    assert [(row[0], row[2], row[8]) for row in rows] == [(role, "serving", "m") for role in ("prefill", "decode")]
    assert len(json.loads(run("status", "--json", up.router).stdout)["members"]) == 2

    up.process.send_signal(signal.SIGINT)
    assert up.process.wait(30) == 0
    assert len(up.started) == 3 and not any(child.is_running() for child in up.started)


def test_chat_with_no_question_holds_a_conversation(up, tmp_path):
    for name in "ab":
        (tmp_path / f"{name} 1.png").write_bytes(name.encode())
    lines = f"One\n\n/image '{tmp_path}/b 1.png'\nTwo\nThree\n/video {tmp_path}/none\nNever\n"
    done = run("chat", "--image", tmp_path / "a 1.png", "--legs", up.router, input=lines)
    assert re.findall(r"prefill .* media processed: (\d)", done.stdout) == ["1", "1", "0"]
    assert done.returncode == 2 and done.stderr.startswith(f"pdserve: cannot read {tmp_path}/none")


def test_up_reports_to_a_file_and_prints_the_served_name_and_the_workers_metrics(tmp_path):
    ports = {"prefill": free_port(), "decode": free_port()}
    flags = [f"--{role}-metrics-port={port}" for role, port in ports.items()]
    with started(tmp_path, "m", f"--port={free_port()}", "--lora-modules", "sql=folder", *flags) as up:
        printed = "\n".join(up.tail())
        assert "Serving m (also sql)" in printed and re.search(r"^\w+, \d+ s: starting$", printed, re.MULTILINE)
        for role, port in ports.items():
            assert re.search(rf"{role} +(\S+/metrics)", printed)[1] == (url := f"http://127.0.0.1:{port}/metrics")
            assert "pdserve_worker_requests" in httpx.get(url, trust_env=False).text


def test_up_starts_as_many_workers_as_it_is_asked_for(tmp_path):
    port = free_port(3)
    flags = ("--prefill-workers=2", "--decode-workers=3", f"--decode-metrics-port={port}")
    with started(tmp_path, "m", f"--port={free_port()}", *flags) as up:
        assert re.search(rf"decode-3 +http://127.0.0.1:{port + 2}/metrics", "\n".join(up.tail()))
        wait_until(lambda: run("status", up.router).stdout.count(" serving ") == 6, 30, "the router to have them")
        roles = [member["role"] for member in json.loads(run("status", "--json", up.router).stdout)["members"]]
        assert roles == ["ROLE_PREFILL"] * 2 + ["ROLE_DECODE"] * 3


def test_under_json_every_line_is_json_even_grpcs_own(tmp_path):
    files, port = certificates.issue(tmp_path / "tls"), free_port()
    flags = [f"--port={port}", "--log-format=json", f"--tls-cert={files.cert}", f"--tls-key={files.key}"]

    def records(name):
        return [json.loads(line) for line in (tmp_path / f"{name}.log").read_text().split("\n")[:-1]]

    with started(tmp_path, "m", *flags, GRPC_VERBOSITY="info") as up:
        # A caller without TLS makes gRPC's core complain.
        assert run("status", "--check", up.router).returncode == 2
        assert run("chat", "hi", up.router, f"--tls-ca={files.ca}", f"--tls-server-name={certificates.NAME}").stdout
        wait_until(lambda: any(".cc:" in each.get("source", "") for each in records("router")), 30, "gRPC's line")
        wait_until(lambda: any(each.get("status") == "OK" for each in records("router")), 30, "the access log")
        taken = run("router", "--sidecar", "--decode=127.0.0.1:1", *flags)
    assert taken.returncode == 2 and "change --http-port" in json.loads(taken.stderr)["cause"]
    for name in ("router", "prefill", "decode"):
        assert all(each.keys() >= {"time", "level", "message"} for each in records(name))


def test_up_outlives_its_terminal_under_nohup(tmp_path):
    with started(tmp_path, "m", f"--port={free_port()}", under=["nohup"]) as up:
        up.process.send_signal(signal.SIGHUP)
        assert run("status", "--check", up.router).returncode == 0 and up.alive


def test_up_stops_when_a_child_dies(up):
    next(child for child in up.started if "decode" in child.cmdline()).kill()
    assert up.process.wait(30) == 2
    assert up.tail()[-1].startswith("pdserve: decode exited with status -9: ")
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
        ("decode m --engine scripted --port {free} --kv-port {busy}", "change --kv-port"),
        ("decode m --port 70000", "from 1 to 65535"),
        ("decode m --port {free} --kv-port {free2} --tls-cert /nowhere --tls-key /nowhere", "cannot use /nowhere"),
        ("up m --engine scripted --http-port {free} --grpc-port {free2} --nope", "--nope is not a flag"),
        ("up m --engine scripted --kv-port 1", "start `pdserve router`"),
        ("up m --engine scripted --port {busy}", "change --http-port"),
        ("up m --engine scripted --port {free} --grpc-port {free2} --decode-metrics-port {busy}", "--decode-metrics"),
        ("up m --engine scripted --token-gap-ms 9", "needs --placement auto"),
        ("status --watch --check", "not allowed with"),
        ("up --config=/nowhere.yaml", "cannot read /nowhere.yaml"),
        ("router --sidecar --decode 127.0.0.1:1 --port {free} --grpc-port {free2} --api-key=", "not empty"),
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
    code = "import sys, pdserve.cli.servers.router; print(*sys.modules)"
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


def test_a_vllm_serve_file_reaches_the_right_processes_and_shows_no_key(tmp_path):
    files, port, metrics_port = certificates.issue(tmp_path / "tls"), free_port(), free_port()
    (both := tmp_path / "both.pem").write_bytes(files.key.read_bytes() + files.cert.read_bytes())
    (file := tmp_path / "serve.yaml").write_text(
        f"model: m\nhost: 127.0.0.1\nport: {port}\napi-key: ['#SECRET one', -SECRET2]\nssl_certfile: {both}\n"
        f"allowed-media-domains: [media.test]\nmetrics-port: {metrics_port}\nsidecar: false\nmax-queued: 7\n"
        "uvicorn-log-level: debug\nrevision: r2\nplacement: auto\ntoken-gap-ms: 90\nenable-ssl-refresh: true\n"
    )
    trust = ssl.create_default_context(cafile=files.ca)
    trust.check_hostname, trust.verify_flags = False, ssl.VERIFY_DEFAULT
    with (
        started(tmp_path, f"--config={file}", VLLM_API_KEY="SECRET3") as up,
        httpx.Client(base_url=f"https://127.0.0.1:{port}", verify=trust, trust_env=False) as client,
        file_server(lambda *_: b"picture") as (url, asked),
    ):
        assert up.alive, up.tail()
        for key, status in {"#SECRET one": 200, "-SECRET2": 200, "SECRET3": 401}.items():
            assert client.get("/v1/models", headers={"Authorization": f"Bearer {key}"}).status_code == status
        assert client.get(f"http://127.0.0.1:{metrics_port}/ready").status_code == 200
        tls = [f"--tls-ca={files.ca}", f"--tls-server-name={certificates.NAME}"]
        refused = run("chat", "hi", "--image", url, up.router, *tls, env=os.environ | {"VLLM_API_KEY": "-SECRET2"})
        assert "--allowed-media-domains" in refused.stderr and not asked
        lines = {child.cmdline()[3]: child.cmdline() for child in up.started}
    for flag, names in {"--max-queued=7": {"router"}, "--revision=r2": {"prefill", "decode"}}.items():
        assert {name for name, line in lines.items() if flag in line} == names
    assert {"--placement=auto", "--token-gap-ms=90"} <= set(lines["router"])
    assert all("--log-level=debug" in line for line in lines.values())
    assert "SECRET" not in str(lines) + "".join(log.read_text() for log in tmp_path.glob("*.log"))


def test_vllms_key_variable_closes_the_router(tmp_path):
    port = free_port()
    with started(tmp_path, "--model", "m", "--port", str(port), VLLM_API_KEY="one\n"):
        for headers, status in (({}, 401), ({"Authorization": "Bearer one"}, 200)):
            assert (
                httpx.get(f"http://127.0.0.1:{port}/v1/models", headers=headers, trust_env=False).status_code == status
            )


def test_up_gives_all_refusals_at_once():
    line = "up m --sidecar --ssl-keyfile k --allowed-media-domains * --uds s --apikey SECRET -pp 2 --nnodes 2"
    result = run(*line.split(), "--mm-processor-cache-gb=1", "--disable-uvicorn-access-log")
    named = [re.search(r"--[\w-]+", line)[0] for line in result.stderr.splitlines() if line.startswith("  ")]
    assert result.returncode == 2 and "SECRET" not in result.stderr
    assert set(named) == {
        "--sidecar",
        "--ssl-",
        "--allowed-media-domains",
        "--uds",
        "--apikey",
        "--pipeline-parallel-size",
        "--nnodes",
    }


def test_vllms_variable_turns_redirects_off(tmp_path):
    flags = ("m", f"--port={free_port()}", "--allow-media-host=127.0.0.1")
    with (
        started(tmp_path, *flags, VLLM_MEDIA_URL_ALLOW_REDIRECTS="0") as up,
        file_server(lambda *_: "/b") as (url, asked),
    ):
        assert "VLLM_MEDIA_URL_ALLOW_REDIRECTS=0" in run("chat", "hi", "--image", url + "/a", up.router).stderr
    assert asked == {"/a": 1}


def test_a_worker_locks_all_the_memory_that_it_may_and_warns_of_unusable_rdma(tmp_path):
    program = """
import resource, runpy
from pdserve.worker import kv_path
resource.setrlimit(resource.RLIMIT_MEMLOCK, (4096, 65536))
kv_path.survey = lambda on_gpu: kv_path.wb.KvPath(rdma_problems=["the port is not active"])
runpy.run_module("pdserve", run_name="__main__")
"""
    port = free_port()
    flags = ["--engine=scripted", f"--port={port}", f"--kv-port={free_port()}"]
    child = Child("decode", [sys.executable, "-c", program, "decode", "m", *flags], tmp_path / "decode.log", {})
    try:
        wait_until(lambda: "worker ready" in child.log.read_text() or not child.alive, 60, "the worker")
        assert 'RDMA devices that it cannot use for KV cause="the port is not active"' in child.log.read_text()
        assert psutil.Process(child.process.pid).rlimit(psutil.RLIMIT_MEMLOCK) == (65536, 65536)
    finally:
        child.kill()
