"""`pdserve status`."""

import asyncio
import json
import signal
from importlib import metadata

import pytest

from pdserve.cli import main
from pdserve.cli.up.children import PDSERVE
from pdserve.router.router import Router
from pdserve.transport import net
from pdserve_engine.errors import Kind, ServeError, SetupError
from tests.support.cluster import text, until


@pytest.fixture
def status(cluster, capsys):
    async def run(*flags):
        args = main.parse(["status", f"--router={cluster.router.address}", *flags])
        return await asyncio.to_thread(args.run, args), capsys.readouterr().out.splitlines()

    return run


async def test_check_fails_only_while_nothing_can_be_served(cluster, status):
    await cluster.start(decodes=2, worker_wait_seconds=120)
    release = metadata.version("pdserve")
    await cluster.decodes[1].kill()
    await until(lambda: len(cluster.router.serving()) == 2)
    code, lines = await status("--check")
    assert code == 0 and lines[1].split()[-2:] == ["m", release]
    assert lines[-1] == f"Router {release}: 0 requests open, 0 queued, serving m"

    await cluster.decode.kill()
    await until(lambda: len(cluster.router.serving()) == 1)
    waiting = asyncio.create_task(cluster.client.complete(text()))
    await until(lambda: cluster.router.queued)
    code, lines = await status("--check")
    assert code == 1 and lines[-2].startswith("The router is not ready: ")
    assert lines[-1].endswith("1 requests open, 1 queued, serving no model")
    assert (await status())[0] == 0
    waiting.cancel()


async def test_check_takes_a_model(cluster, status):
    await cluster.worker("decode", model="unpaired")
    await cluster.start(engine=["--lora-modules=tuned=1"])
    codes = [(await status("--check", f"--model={name}"))[0] for name in ("m", "tuned", "unpaired", "none", "")]
    assert codes == [0, 0, 1, 1, 1]
    with pytest.raises(SetupError, match="--model needs --check"):
        await status("--model=m")


async def test_two_models_are_no_fault_but_a_default_that_is_not_served_is(cluster, status):
    for role in ("prefill", "decode"):
        await cluster.worker(role, model="other")
    await cluster.start(default_model="typo")
    assert (await status())[1][5:-1] == ["Requests that name no model go to typo, which cannot be served, so they fail"]


async def test_a_worker_that_runs_and_gets_no_requests_is_neither_serving_nor_down(cluster, status):
    used = [await cluster.worker(role) for role in ("prefill", "decode")]
    unpaired, misnamed = await cluster.worker("decode", "--revision=v2"), await cluster.worker("prefill")
    absent = f"127.0.0.1:{net.free_port()}"
    decodes = [used[1].address, unpaired.address, misnamed.address]
    await cluster.add_router(prefill=[used[0].address], decode=decodes, worker=[absent])
    await cluster.joined(*used, unpaired)
    await until(lambda: sum(bool(each.info) for each in cluster.router.router.pool.connections) == 4)
    rows = {row[1]: (row[0], row[2]) for row in map(str.split, (await status())[1][1:6])}
    assert [rows[address] for address in (used[1].address, unpaired.address, misnamed.address, absent)] == [
        ("decode", "serving"),
        ("decode", "left-out"),
        ("prefill", "left-out"),
        ("-", "down"),
    ]


async def test_cache_hits_are_the_share_of_prompt_tokens(pair, status):
    answers = [await pair.client.complete(text("x" * 200, max_tokens=2)) for _ in range(2)]
    cached, members = answers[1].summary.usage.cached_tokens, pair.router.router.pool.connections
    await until(lambda: any(member.worker.status.cached_tokens for member in members if member.role == "prefill"))
    _, (_, prefill, decode, _) = await status()
    assert cached and (prefill.split()[7], decode.split()[7]) == (f"{cached / 400:.0%}", "-")


async def test_watch_outlasts_the_router_and_ends_at_ctrl_c(cluster):
    await cluster.start()
    flags, pipe = ("--watch=0.1", "--json", f"--router={cluster.router.address}"), asyncio.subprocess.PIPE
    # A shell's background job inherits an ignored SIGINT.
    command = ("env", "--default-signal=INT", *PDSERVE, "status", *flags)
    process = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe)
    try:
        async with asyncio.timeout(60):
            for _ in range(2):
                assert json.loads(await process.stdout.readline())["models"] == ["m"]
            await cluster.router.kill()
            for _ in range(2):
                assert (await process.stderr.readline()).startswith(b"pdserve: ")
            process.send_signal(signal.SIGINT)
            await process.communicate()
        assert process.returncode == 130
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


async def test_only_a_failed_connection_is_called_unreachable(cluster, status, monkeypatch):
    def refuse(*_):
        raise ServeError(Kind.UNAVAILABLE, "a worker failed to connect")

    await cluster.start()
    monkeypatch.setattr(Router, "authorize", refuse)
    with pytest.raises(SetupError, match=r"^a worker failed to connect$"):
        await status()
    with pytest.raises(SetupError, match=r"^cannot reach a router"):
        await status(f"--router=127.0.0.1:{net.free_port()}")
