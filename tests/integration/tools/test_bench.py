"""`pdserve bench` against mock endpoints, and against the real router over scripted workers."""

import asyncio
import itertools
import json
import ssl
from types import SimpleNamespace

import pytest
from aiohttp import web

from pdserve.cli.main import parse
from pdserve.cli.up import children
from pdserve.tools.bench import results
from pdserve.transport import net
from pdserve_engine.errors import SetupError
from scripts.processes import wait_until
from tests.support import certificates
from tests.support.paths import DATA

SAMPLE = DATA / "bench/requests.jsonl"


def event(**fields):
    return f"data: {json.dumps(fields, ensure_ascii=False)}\n\n".encode()


def delta(finish_reason=None, **fields):
    return event(choices=[{"delta": fields, "finish_reason": finish_reason}])


ROLE, WORD, FINISH = delta(role="assistant", content=""), delta(content="héllo"), delta("length")
USAGE, DONE = event(choices=[], usage={"prompt_tokens": 3, "completion_tokens": 7}), b"data: [DONE]\n\n"
WHOLE = ROLE + WORD + WORD + FINISH + USAGE + DONE


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs the command, and returns its status and its results."""
    monkeypatch.delenv("PDSERVE_API_KEY", raising=False)

    async def run(*argv):
        args = parse(["bench", f"--json={tmp_path}/results.json", *map(str, argv)])
        return await asyncio.to_thread(args.run, args), results.read(args.json)

    return run


@pytest.fixture
async def serve():
    """Starts a mock whose handler answers every POST, and returns its URL."""
    runners = []

    async def models(request):
        return web.json_response({"data": [{"id": "mock"}]})

    async def start(handler, context=None):
        app = web.Application()
        app.add_routes([web.get("/v1/models", models), web.post("/{path:.*}", handler)])
        runners.append(runner := web.AppRunner(app, handler_cancellation=True))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=context).start()
        return f"{'https' if context else 'http'}://127.0.0.1:{runner.addresses[0][1]}"

    yield start
    for runner in runners:
        await runner.cleanup()


def streamed(data):
    return web.Response(body=data, content_type="text/event-stream")


def answering(data):
    async def handler(request):
        return streamed(data)

    return handler


@pytest.mark.parametrize(
    "stream",
    [
        WHOLE,
        WHOLE.replace(b"\n", b"\r").rstrip(),
        b": ping\n\nevent: ping\ndata: hi\n\n" + WHOLE.replace(b'"choices":', b'"choices":\ndata: '),
        ROLE + delta(reasoning_content="hm") + delta(tool_calls=[{"index": 0}]) + FINISH + USAGE,
    ],
)
async def test_only_chunks_with_output_are_timed_and_tokens_come_from_usage(bench, serve, stream):
    status, found = await bench("--url", await serve(answering(stream)), "--requests=3")
    (level,) = found.levels
    assert (status, found.model, level.output_tokens, level.prompt_tokens) == (0, "mock", 21, 9)
    assert level.first_token_ms.samples == level.between_tokens_ms.samples == 3


@pytest.mark.parametrize(
    ("stream", "cause"),
    [
        (ROLE + WORD, "stream cut short"),
        (ROLE + WORD + FINISH, "stream cut short"),
        (ROLE + WORD + FINISH + USAGE[:30], "stream cut short"),
        (ROLE + WORD[: WORD.index(b"\xc3") + 1], "stream cut short"),
        (b"", "stream cut short"),
        (WORD + event(error={"message": "boom"}) + USAGE + DONE, "error event"),
        (WORD + event(object="error", message="boom") + USAGE + DONE, "error event"),
        (WORD + b"event: error\ndata: boom\n\n" + USAGE + DONE, "error event"),
        (WORD + delta("abort") + USAGE + DONE, "error event"),
        (WORD + b"data: {oops\n\n" + FINISH + USAGE + DONE, "malformed event"),
        (WORD + FINISH + DONE, "no usage"),
    ],
)
async def test_a_broken_stream_fails_the_run(bench, serve, capsys, stream, cause):
    status, found = await bench("--url", await serve(answering(stream)), "--requests=2", "--warm-up=0")
    assert status == 1
    assert [(failure.cause, failure.count) for failure in found.levels[0].failures] == [(cause, 2)]
    assert f"2 failed with {cause}" in capsys.readouterr().out


async def test_dropped_connections_hangs_and_whole_answers_fail(bench, serve):
    faults = iter(["drop", "hang", "whole"])

    async def handler(request):
        if (fault := next(faults)) == "whole":
            return web.json_response({"choices": []})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(WORD)
        if fault == "drop":
            request.transport.close()
        await asyncio.Event().wait()

    status, found = await bench("--url", await serve(handler), "--requests=3", "--warm-up=0", "--timeout=1")
    assert status == 1
    assert [failure.cause for failure in found.levels[0].failures] == ["stream cut short", "timeout", "not a stream"]


@pytest.mark.parametrize(("allowed", "expected"), [("0.25", 0), ("0.24", 1)])
async def test_allowed_failures_are_still_listed_as_plain_text(bench, serve, capsys, allowed, expected):
    refusals = [web.json_response({"error": {"message": "[red]full\x1b[0m"}}, status=429)]

    async def handler(request):
        return refusals.pop() if refusals else streamed(WHOLE)

    status, _ = await bench("--url", await serve(handler), "--requests=3", "--max-failure-rate", allowed)
    assert status == expected
    assert "warm-up: 1 failed with HTTP 429: [red]full\ufffd[0m" in capsys.readouterr().out


@pytest.mark.parametrize(("load", "most_open"), [("--concurrency=4", 4), ("--rate=1000", 8)])
async def test_concurrency_is_held_and_a_rate_does_not_wait_for_answers(bench, serve, load, most_open):
    together, open_now, seen = asyncio.Barrier(most_open), set(), []

    async def handler(request):
        open_now.add(id(request))
        seen.append(len(open_now))
        await together.wait()
        open_now.remove(id(request))
        return streamed(WHOLE)

    status, _ = await bench("--url", await serve(handler), load, "--requests=8", "--warm-up=0", "--timeout=20")
    assert (status, len(seen), max(seen)) == (0, 8, most_open)


async def test_a_datasets_lines_are_sent_with_the_runs_options(bench, serve):
    bodies = []

    async def handler(request):
        bodies.append(await request.json())
        return streamed(WHOLE)

    flags = ["--warm-up=0", "--model=mine", "--output-tokens=9", "--stop-at-eos", '--extra-body={"top_p": 0.5}']
    await bench("--url", await serve(handler), "--dataset", SAMPLE, *flags)
    assert [body.get("max_tokens") for body in bodies] == [3, 9, None]
    assert {(body["model"], body["top_p"], "ignore_eos" in body) for body in bodies} == {("mine", 0.5, False)}


async def test_each_turn_sends_the_history_with_the_servers_answers(bench, serve, capsys, tmp_path):
    sent = []

    async def handler(request):
        sent.append((await request.json())["messages"])
        return streamed(delta(reasoning="hm") + WORD + delta(content=f' "{len(sent)}"]}}') + FINISH + USAGE + DONE)

    flags = ["--turns=4", "--media-turns=2", "--images=1", "--image-size=16x16", "--requests=2", "--warm-up=0"]
    status, found = await bench("--url", await serve(handler), *flags, "--plot", tmp_path / "turns.svg")
    assert (status, [len(messages) for messages in sent]) == (0, [1, 3, 5, 7] * 2)
    assert all(messages == sent[3][: len(messages)] for messages in sent[:3])
    assert sent[3][1::2] == [{"role": "assistant", "content": f'héllo "{number}"]}}'} for number in (1, 2, 3)]
    questions = [message["content"] for message in sent[3][::2] + sent[7][::2]]
    assert [isinstance(content, list) for content in questions] == [True, True, False, False] * 2
    assert len({json.dumps(content[0] if isinstance(content, list) else content) for content in questions}) == 8
    turns = found.levels[0].turns
    assert (turns.conversations, turns.first_turn_ms.samples, turns.later_turns_ms.samples) == (2, 2, 6)
    assert "later turns" in capsys.readouterr().out
    assert "later turns" in (tmp_path / "turns.svg").read_text(encoding="utf-8")


async def test_a_failed_turn_ends_its_conversation_and_no_other(bench, serve):
    streams = iter([WHOLE, ROLE + WORD, WHOLE, WHOLE, WHOLE])

    async def handler(request):
        return streamed(next(streams))

    status, found = await bench("--url", await serve(handler), "--turns=3", "--requests=2", "--warm-up=0")
    (level,) = found.levels
    assert (status, level.requests, level.failed) == (1, 5, 1)
    assert [each.samples for each in level.turns.each_turn_ms] == [2, 1, 1]


@pytest.mark.parametrize("answer", [200, 500])
async def test_results_are_posted_without_the_api_key_and_a_failed_post_only_warns(
    bench, serve, capsys, monkeypatch, answer
):
    keys, posted = {}, []

    async def handler(request):
        keys[request.path] = request.headers.get("Authorization")
        posted.append(await request.read())
        return web.Response(status=answer) if request.path == "/hook" else streamed(WHOLE)

    url = await serve(handler)
    monkeypatch.setenv("PDSERVE_API_KEY", "sesame")
    status, found = await bench("--url", url, "--requests=1", "--post", f"{url}/hook")
    assert (status, keys) == (0, {"/v1/chat/completions": "Bearer sesame", "/hook": None})
    assert posted[-1] == results.encode(found)
    assert b"sesame" not in posted[-1]
    assert ("warning: the results were not posted" in capsys.readouterr().err) == (answer == 500)


async def test_the_tls_flags_reach_an_https_endpoint(bench, serve, tmp_path):
    files = certificates.issue(tmp_path)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=files.ca)
    context.load_cert_chain(files.cert, files.key)
    context.verify_mode = ssl.CERT_REQUIRED
    url = await serve(answering(WHOLE), context)
    flags = ["--url", url, "--requests=1", "--tls-cert", files.cert, "--tls-key", files.key]
    flags += ["--tls-server-name", certificates.NAME]
    assert (await bench(*flags, "--tls-ca", files.ca))[0] == 0
    with pytest.raises(SetupError, match="certificate verify failed"):
        await bench(*flags)


@pytest.mark.parametrize("flag", ["--url=http://", "--grpc="])
async def test_an_endpoint_that_is_not_there_is_one_line(bench, flag):
    with pytest.raises(SetupError, match="cannot reach"):
        await bench(f"{flag}127.0.0.1:{net.free_port()}")


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    folder, http, grpc = tmp_path_factory.mktemp("up"), net.free_port(), net.free_port()
    command = [*children.PDSERVE, "up", "m", "--engine=scripted", "--step-ms=2", f"--log-dir={folder}"]
    command += [f"--http-port={http}", f"--grpc-port={grpc}"]
    child = children.Child("up", command, folder / "up.log", {"PDSERVE_API_KEY": "sesame"})
    (key := folder / "key").write_text("sesame\n")
    try:
        wait_until(lambda: any(line.startswith("Serving") for line in child.tail()) or not child.alive, 120, "up")
        assert child.alive, child.tail()
        yield SimpleNamespace(openai=f"--url=http://127.0.0.1:{http}/v1", grpc=f"--grpc=127.0.0.1:{grpc}", key=key)
    finally:
        children.stop([child], 15)


@pytest.mark.parametrize("front", ["openai", "grpc"])
@pytest.mark.parametrize(
    ("flags", "output_tokens"),
    [
        (["--api=completions", "--concurrency=1,3"], [36, 36]),
        (["--images=1", "--image-size=64x48", "--videos=1", "--video-size=32x32", "--rate=200,400"], [36, 36]),
        (["--dataset", SAMPLE], [2 * (3 + 6 + 5)]),
    ],
)
async def test_each_workload_runs_on_both_fronts_of_the_router(bench, router, front, flags, output_tokens):
    common = ["--api-key-file", router.key, "--requests=6", "--output-tokens=6", "--goodput-request-ms=1e8"]
    status, found = await bench(getattr(router, front), *common, *flags)
    assert (status, found.protocol) == (0, front)
    assert [level.output_tokens for level in found.levels] == output_tokens
    assert all(level.second_token_ms.samples == 6 for level in found.levels)
    assert all(level.good_requests_per_second == level.requests_per_second for level in found.levels)


@pytest.mark.parametrize("front", ["openai", "grpc"])
async def test_only_a_shared_prefix_is_reported_as_cached(bench, router, front):
    common = [getattr(router, front), "--api-key-file", router.key, "--requests=2", "--output-tokens=2"]
    assert (await bench(*common))[1].levels[0].cached_tokens == 0
    assert (await bench(*common, "--prefix-tokens=200"))[1].levels[0].cached_tokens > 2 * 200


@pytest.mark.parametrize("load", ["--concurrency=2", "--rate=200"])
async def test_both_fronts_hold_the_same_conversations(bench, router, load):
    flags = ["--api-key-file", router.key, "--turns=3", "--media-turns=2", "--images=1", "--image-size=64x48", load]
    flags += ["--requests=2", "--seed=1"]
    prompt_tokens = {}
    for front, answer_tokens in itertools.product([router.openai, router.grpc], [2, 40]):
        status, found = await bench(front, *flags, f"--output-tokens={answer_tokens}")
        (level,) = found.levels
        assert (status, level.requests, level.turns.later_turns_ms.samples) == (0, 6, 4)
        prompt_tokens[front, answer_tokens] = level.prompt_tokens
    assert prompt_tokens[router.grpc, 2] < prompt_tokens[router.grpc, 40] == prompt_tokens[router.openai, 40]


async def test_a_missing_key_is_named_on_both_fronts(bench, router):
    with pytest.raises(SetupError, match=r"401.*--api-key-file"):
        await bench(router.openai)
    status, found = await bench(router.grpc, "--requests=1")
    assert (status, found.levels[0].failures[0].cause) == (1, "gRPC UNAUTHENTICATED")


def trace_of(tmp_path, *requests):
    keys = ("timestamp", "input_length", "output_length", "hash_ids")
    (path := tmp_path / "trace.jsonl").write_text(
        "\n".join(json.dumps(dict(zip(keys, r, strict=True))) for r in requests)
    )
    return path


@pytest.mark.parametrize("front", ["openai", "grpc"])
async def test_a_trace_brings_its_lengths_and_prefixes_and_each_step_starts_cold(bench, router, front, tmp_path):
    path = trace_of(tmp_path, (0, 1024, 3, [0, 1]), (10, 1024, 4, [0, 2]), (20, 1024, 50, [0, 1]))
    flags = [getattr(router, front), "--api-key-file", router.key, "--trace", path]
    status, alone = await bench(*flags, "--requests=1", "--speed=1,2", "--plot", tmp_path / "plot.svg")
    assert status == 0
    assert [(level.speed, level.output_tokens, level.cached_tokens) for level in alone.levels] == [(1, 3, 0), (2, 3, 0)]
    assert "own speed" in (tmp_path / "plot.svg").read_text(encoding="utf-8")
    (level,) = (await bench(*flags, "--requests=2"))[1].levels
    assert level.output_tokens == 7
    # One block in four repeats. The scripted engine counts bytes, and words differ in length.
    assert 0.2 < level.cached_tokens / level.prompt_tokens < 0.3
    with pytest.raises(SetupError, match="has 3 requests"):
        await bench(*flags, "--requests=4")


@pytest.mark.parametrize("front", ["openai", "grpc"])
async def test_a_trace_is_held_against_the_context_that_the_router_states(bench, router, front, tmp_path, capsys):
    path = trace_of(tmp_path, (0, 512 * 200, 3, list(range(200))), (0, 10, 4, [0]))
    flags = [getattr(router, front), "--api-key-file", router.key, "--trace", path]
    with pytest.raises(SetupError, match="1 of the trace's 2 requests do not fit in a context of 65536"):
        await bench(*flags)
    for more, fate, tokens in (
        (["--too-long=skip"], "skipped", 4),
        (["--too-long=cut", "--context-tokens=900"], "cut", 7),
    ):
        status, found = await bench(*flags, *more)
        assert (status, found.levels[0].output_tokens, found.workload["too_long_requests"]) == (0, tokens, 1)
        assert f"and {fate}: 1 of the trace's requests" in capsys.readouterr().out


async def test_with_no_stated_context_a_trace_is_sent_whole_and_open_loop(bench, serve, tmp_path):
    together, words = asyncio.Barrier(2), []

    async def handler(request):
        words.append(len((await request.json())["prompt"].split()))
        await together.wait()
        return streamed(WHOLE)

    path = trace_of(tmp_path, (0, 512 * 200, 3, list(range(200))), (3_600_000, 10, 4, [0]))
    flags = ["--url", await serve(handler), "--trace", path, "--api=completions", "--warm-up=0", "--timeout=20"]
    status, found = await bench(*flags, "--speed=1e6")
    assert (status, sorted(words), found.workload["context_tokens"]) == (0, [10, 512 * 200], None)
