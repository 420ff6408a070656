"""`pdserve batch`, over scripted workers."""

import asyncio
import base64
import fcntl
import json
import signal

import pytest

from pdserve.cli import main
from pdserve.cli.callers import batch as command
from pdserve.cli.up.children import PDSERVE
from pdserve.client import retries
from pdserve.contract.errors import Unreachable
from pdserve.tools.batch import run as batch
from pdserve.transport import net
from pdserve_engine.errors import Kind, ServeError, SetupError
from scripts.processes import Fleet
from tests.support.cluster import until

CHAT = "/v1/chat/completions"


def request(name, content=None, url=CHAT, **body):
    body = body if url != CHAT else {"messages": [{"role": "user", "content": content or f"say: {name}"}], **body}
    return {"custom_id": name, "method": "POST", "url": url, "body": body}


def jsonl(*lines):
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


def said(result):
    return result["response"]["body"]["choices"][0]["message"]["content"]


class Job:
    def __init__(self, folder):
        self.input, self.output, self.partial = (folder / name for name in ("in", "out", "out.partial"))

    def line(self, url, *flags):
        return ["batch", "-i", str(self.input), "-o", str(self.output), f"--url={url}", *flags]

    async def run(self, url, *flags, requests=()):
        if requests:
            self.input.write_text(jsonl(*requests))
        await batch.run(command._config(main.parse(self.line(url, *flags))))
        return self.results()

    def results(self):
        assert not self.partial.exists()
        return [json.loads(line) for line in self.output.read_text().splitlines()]

    def kept(self):
        return self.partial.read_bytes().count(b"\n") if self.partial.exists() else 0


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE_SECONDS", 0.01)
    return Job(tmp_path)


@pytest.fixture
def nowhere():
    return f"http://127.0.0.1:{net.free_port()}"


def answered(cluster):
    return cluster.router.metric("pdserve_requests_total", outcome="ok")


async def test_200_pictures_survive_a_killed_router_and_an_interrupted_command(cluster, job, tmp_path):
    def picture(number):
        data = "!corrupt!" if number == 77 else base64.b64encode(b"picture %d" % number).decode()
        parts = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}]
        parts += [{"type": "text", "text": f'say: {{"n": {number}}}'}]
        schema = {"name": "count", "schema": {"type": "object", "properties": {"n": {"type": "integer"}}}}
        return request(f"p{number}", parts, response_format={"type": "json_schema", "json_schema": schema})

    async def stop_at(count):
        """Lets prefill take this many requests in all."""
        async with gate:
            allowed[0] = count
            gate.notify_all()

    async def let_through():
        async with gate:
            await gate.wait_for(lambda: allowed[1] < allowed[0])
            allowed[1] += 1

    async def start():
        line = job.line(router.url, "--concurrency=8")
        programs.append(await asyncio.create_subprocess_exec(*PDSERVE, *line, stderr=asyncio.subprocess.PIPE))
        return programs[-1]

    job.input.write_text(jsonl(*map(picture, range(200))))
    gate, allowed, programs = asyncio.Condition(), [40, 0], []
    prefill, decode = await cluster.worker("prefill"), await cluster.worker("decode")
    prefill.at("media", let_through, times=1000)
    with Fleet(tmp_path) as fleet:
        router = await asyncio.to_thread(fleet.router([prefill], [decode]).wait_ready)
        try:
            first = await start()
            await until(lambda: job.kept() >= 35, 120)
            await asyncio.to_thread(router.restart)
            await stop_at(100)
            await until(lambda: job.kept() >= 80, 120)
            first.send_signal(signal.SIGINT)
            assert b"the same command goes on" in (await first.communicate())[1] and first.returncode == 130

            second = await start()
            await stop_at(150)
            await until(lambda: job.kept() >= 120, 120)
            second.kill()
            await second.wait()
            assert not job.output.exists()
            earlier = job.partial.read_bytes().splitlines()[:120]
            with job.partial.open("ab") as file:
                file.write(b'{"id":"batch_req_torn')

            last = await start()
            await stop_at(1000)
            printed = (await last.communicate())[1].decode()
        finally:
            for program in programs:
                if program.returncode is None:
                    program.kill()
    assert last.returncode == 1 and "200 of 200 done, 1 failed" in printed and "'p77' failed: " in printed
    results = job.results()
    assert [result["custom_id"] for result in results] == [f"p{number}" for number in range(200)]
    assert set(earlier) <= set(job.output.read_bytes().splitlines())
    corrupt = results.pop(77)
    assert corrupt["response"]["status_code"] == 400 and "base64" in corrupt["error"]["error"]["message"]
    assert [json.loads(said(result))["n"] for result in results] == [*range(77), *range(78, 200)]


async def test_each_route_is_answered_and_a_finished_batch_sends_nothing(pair, job, nowhere):
    requests = [
        request("안녕"),
        request("b", url="/v1/completions", prompt="say: b"),
        request("c", url="/v1/responses", input="say: c"),
        request("d", url="/v1/messages", messages=[{"role": "user", "content": "say: d"}], max_tokens=9),
    ]
    results = await job.run(pair.router.url + "/v1/", requests=requests)
    assert said(results[0]) == "안녕" and results[0]["response"]["request_id"]
    assert [(each["response"]["status_code"], each["error"]) for each in results] == [(200, None)] * 4
    assert await job.run(nowhere) == results


async def test_a_later_run_sends_only_what_is_new_mended_or_asked_for(pair, job):
    pair.prefill.at("render", ServeError(Kind.INTERNAL, "a fault"), times=4)
    url, lines = pair.router.url, [request("a"), request("b"), request("c", max_tokens=-1)]
    results = await job.run(url, "--concurrency=1", requests=lines)
    assert [each["response"]["status_code"] for each in results] == [500, 200, 400]
    results = await job.run(url, requests=[request("new"), *lines[:2], request("c")])
    assert [each["response"]["status_code"] for each in results] == [200, 500, 200, 200]
    assert list(map(said, await job.run(url, "--retry-failed"))) == ["new", "a", "b", "c"] and answered(pair) == 4


@pytest.mark.parametrize(
    ("error", "flag", "status"),
    [
        (ServeError(Kind.UNAVAILABLE, "down"), "--max-retries=1", 200),
        (ServeError(Kind.UNAVAILABLE, "down"), "--max-retries=0", 503),
        (ServeError(Kind.UNAVAILABLE, "it kills", do_not_retry=True), "--max-retries=1", 503),
    ],
)
async def test_only_what_may_pass_is_retried(pair, job, monkeypatch, error, flag, status):
    def refuse_once(*_, **__):
        monkeypatch.undo()
        raise error

    monkeypatch.setattr(pair.router.router, "generate", refuse_once)
    (result,) = await job.run(pair.router.url, flag, requests=[request("a")])
    assert result["response"]["status_code"] == status


async def test_a_request_that_takes_too_long_fails(pair, job):
    pair.decode.hang("step")
    (result,) = await job.run(pair.router.url, "--timeout=0.1", requests=[request("slow")])
    assert result["response"] is None and "--timeout" in result["error"]["error"]["message"]


async def test_a_router_that_stays_away_stops_the_batch_and_fails_no_line(cluster, job):
    await cluster.start()
    reached = cluster.prefill.hang("render", skip=1)
    flags, lines = ["--concurrency=1", "--max-retries=1"], [request("a"), request("b")]
    running = asyncio.create_task(job.run(cluster.router.url, *flags, requests=lines))
    await reached.wait()
    await cluster.router.kill()
    with pytest.raises(Unreachable):
        await running
    assert job.kept() == 1 and not job.output.exists()


async def test_a_wrong_url_or_key_stops_the_batch_at_once(cluster, job, nowhere, monkeypatch):
    await cluster.start(api_keys={"one": ""})
    causes = {nowhere: "cannot reach a router", cluster.router.url: "wants a valid API key"}
    for url, cause in (causes | {f"http://{cluster.router.address}": "may be the gRPC port"}).items():
        with pytest.raises(SetupError, match=cause):
            await job.run(url, requests=[request("a")])
    assert not job.partial.exists()
    monkeypatch.setenv("PDSERVE_API_KEY", "one")
    assert said((await job.run(cluster.router.url))[0]) == "a"


async def test_an_output_of_something_else_is_left_alone(pair, job):
    results = await job.run(pair.router.url, requests=[request("a")])
    with pytest.raises(SetupError, match="line 1: the input does not have the request that 'a' was answered for"):
        await job.run(pair.router.url, requests=[request("a", "Another question")])
    assert job.results() == results
    job.output.write_text("Notes")
    with pytest.raises(SetupError, match="not a batch's result"):
        await job.run(pair.router.url)
    with job.partial.open("w") as held, pytest.raises(SetupError, match="another `pdserve batch` is writing"):
        fcntl.flock(held, fcntl.LOCK_EX)
        await job.run(pair.router.url)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_file_from_windows_is_read(pair, job, encoding):
    job.input.write_bytes(jsonl(request("é"), request("b")).replace("\n", "\r\n\r\n").encode(encoding))
    assert list(map(said, await job.run(pair.router.url))) == ["é", "b"]


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (jsonl(request("a", "Again")), "line 1 has the custom_id 'a' too"),
        (jsonl(request("b", stream=True)), "a batch has no streams"),
        (jsonl(request("b", url="/v1/embeddings")), "the url '/v1/embeddings' is not one of"),
        (jsonl(request("b") | {"method": "GET"}), "the method must be 'POST'"),
        (jsonl(request("b") | {"model": "m"}), ".*unknown field `model`"),
        (jsonl(request("b"))[:-9], ".*give one request to a line"),
        (jsonl(request("é")), "this is not UTF-8"),
    ],
)
async def test_a_bad_line_is_named_before_anything_is_sent(job, nowhere, second, cause):
    job.input.write_text(jsonl(request("a")) + second, encoding="latin-1")
    with pytest.raises(SetupError, match=f"in, line 2: {cause}"):
        await job.run(nowhere)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-o {input}", "would overwrite"),
        ("-o {input}/..", "cannot write|not a plain file"),
        ("-i /dev/null", "not a plain file"),
        ("-i https://127.0.0.1/in", "not a URL"),
        ("--tls", "need a --url that starts with https"),
    ],
)
async def test_a_bad_flag_is_named(job, nowhere, flags, cause):
    with pytest.raises(SetupError, match=cause):
        await job.run(nowhere, *flags.format(input=job.input).split(), requests=[request("a")])
