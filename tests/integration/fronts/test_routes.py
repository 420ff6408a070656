"""Bodies on their way to workers, the routes that generate nothing, and what surrounds every route."""

import asyncio
import json

import grpc
import pytest

from pdserve.client import Client, Kind, ServeError, chat, pb
from pdserve.contract import errors
from pdserve.fronts.http import unknown_names
from pdserve.fronts.http.dialects.body import Body, peek_conversation
from pdserve_engine.errors import invalid
from scripts.samples import part, user
from tests.support import http
from tests.support.cluster import text, until

HI = {"messages": user("say: hi")}
ORIGIN = "https://app.example"


async def call(cluster, path, body=None, method="POST", **options):
    async with cluster.session.request(method, cluster.router.url + path, json=body, **options) as response:
        return response, await (response.json() if response.content_type == "application/json" else response.text())


def spy(monkeypatch, worker):
    """The fields of each request that its engine reads."""
    seen, read = [], worker.engine.renderer.read
    monkeypatch.setattr(
        worker.engine.renderer, "read", lambda request: seen.append(dict(request.fields)) or read(request)
    )
    return seen


async def test_each_prompt_reaches_its_worker_with_fields_that_the_router_has_never_heard_of(pair, monkeypatch):
    seen = spy(monkeypatch, pair.prefill)
    await pair.ask({"prompt": ["a", [98]], "new_option": {"x": [1.5]}})
    assert sorted(seen, key=str) == [{"prompt": prompt, "new_option": {"x": [1.5]}} for prompt in ("a", [98])]


async def test_an_unknown_field_is_ignored_counted_and_logged_once(pair, caplog):
    for _ in range(2):
        assert (await pair.ask({**HI, "verbosity": "SECRET", "store": False}))["choices"][0]["text"] == "hi"
    await pair.ask({"prompt": ["a", "b"], "verbosity": "SECRET"})
    assert pair.router.metric("pdserve_ignored_fields_total") == 3
    assert [record.field for record in caplog.records if hasattr(record, "field")] == ["verbosity"]
    assert "SECRET" not in str([vars(record) for record in caplog.records])


async def test_callers_cannot_make_labels_without_end(pair, monkeypatch):
    monkeypatch.setattr(unknown_names, "_MOST_NAMES", 2)
    await pair.ask({**HI, 'a"\n': 1, "b" * 500: 1, "c": 1, "d": 1})
    counts = [pair.router.metric("pdserve_ignored_fields_total", field=name) for name in ("a__", "b" * 64, "other")]
    assert counts == [1, 1, 2]


async def test_strict_fields_refuses_what_would_be_ignored(cluster):
    await cluster.start(strict_fields=True)
    for name, value in {"verbosity": "low", "best_of": 2, "functions": []}.items():
        assert (await cluster.refusal({**HI, name: value}))["param"] == name
    assert (await call(cluster, "/tokenize", {"prompt": "a", "x": 1}))[1]["error"]["param"] == "x"
    assert (await cluster.ask({**HI, "best_of": 1, "metadata": {}, "x": None}))["choices"][0]["text"] == "hi"


async def test_a_bodys_request_id_names_the_reply_unless_a_header_does(pair):
    for headers, name in (({}, "body"), ({"x-request-id": "header"}, "header")):
        response, reply = await call(pair, "/v1/chat/completions", {**HI, "request_id": "body"}, headers=headers)
        assert (reply["id"], response.headers["x-request-id"]) == (f"chatcmpl-{name}", name)
    response, reply = await call(pair, "/v1/chat/completions", {**HI, "request_id": "a\r\nb: c"})
    assert reply["id"] == "chatcmpl-a\r\nb: c" and "b" not in response.headers


async def test_media_is_known_by_its_content_and_its_processors_settings_and_never_by_a_uuid(pair):
    async def answer(data, uuid=None, **options):
        body = {"messages": user("Hi", {**part("image", data), "uuid": uuid}), **options}
        return (await pair.ask(body))["choices"][0]["text"]

    assert await answer(b"one") == await answer(b"one", "a") != await answer(b"two", "a")
    settings = [{}, {"mm_processor_kwargs": {"a": 1}}, {"mm_processor_kwargs": {"a": 2}}, {"media_io_kwargs": {"a": 1}}]
    assert len({await answer(b"one", **each) for each in settings}) == len(settings)


def test_a_peek_sizes_a_conversation_and_keys_it_by_its_opening():
    def peek(*messages):
        return peek_conversation(Body(bytearray(json.dumps({"messages": messages}).encode()), None), "messages")

    (first,), (other,) = (user("Hi", part("image", data * 3000)) for data in (b"a", b"b"))
    later = peek(first, {"role": "assistant", "content": "x" * 1000}, *user("And?"))
    assert peek(first).key == later.key != peek(other).key
    assert later.summary.media_items == 1 and 1000 < later.summary.text_bytes < 1300


async def test_only_workers_take_a_body_and_only_by_itself(pair):
    prefill, _ = await pair.direct()

    def request(data=b'{"prompt": "say: hi"}', dialect="completions", **fields):
        return pb.GenerateRequest(body={"dialect": dialect, "json": data}, **fields)

    with pytest.raises(ServeError, match="only workers take a body"):
        await pair.client.complete(request())
    wrong = {
        "seed": request(sampling={"seed": 1}),
        "n": request(b'{"prompt": "a", "n": 2}'),
        "dialect": request(dialect="other"),
    }
    for param, asked in wrong.items():
        with pytest.raises(grpc.RpcError) as caught:
            await prefill.Prefill(pair.prefill_request(asked))
        assert errors.from_rpc(caught.value).param == param


async def test_tokenizing_over_http_and_grpc(pair):
    tokens = list("é!".encode())
    assert (await call(pair, "/tokenize", {"prompt": "é!"}))[1]["tokens"] == tokens
    assert (await call(pair, "/detokenize", {"tokens": tokens}))[1] == {"prompt": "é!"}
    assert (await call(pair, "/v1/chat/completions/render", {"messages": user("é!")}))[1] == {"token_ids": tokens}
    assert await pair.client.tokenize("é!") == tokens and await pair.client.detokenize(tokens) == "é!"
    request = chat("Hi", images=[b"picture"], max_tokens=1)
    assert await pair.client.tokenize(request) == list((await pair.client.complete(request)).prompt.token_ids)
    with Client(pair.router.address) as client:
        assert await asyncio.to_thread(lambda: client.detokenize(client.tokenize("x" * 70_000))) == "x" * 70_000
    with pytest.raises(ServeError) as caught:
        await pair.client.detokenize(tokens, model="other")
    assert caught.value.kind is Kind.MODEL_NOT_FOUND


async def test_a_long_rendering_arrives_whole_and_a_longer_is_refused(pair):
    assert (await call(pair, "/tokenize", {"prompt": "x" * 600_000}))[1]["count"] == 600_000
    with pytest.raises(ServeError, match="the limit is 16,777,216"):
        await pair.client.tokenize("x" * (17 << 20))


async def test_tokenizing_outlives_a_worker_and_needs_no_room(cluster):
    await cluster.start(engine=["--max-num-seqs=1"])
    running = cluster.decode.hang("step")
    answer = asyncio.create_task(cluster.client.complete(text()))
    await running.wait()
    reached = cluster.prefill.hang("render")
    tokenizing = asyncio.create_task(cluster.client.tokenize("a"))
    await reached.wait()
    await cluster.prefill.kill()
    assert await tokenizing == [97]
    answer.cancel()


async def test_with_no_worker_tokenizing_waits_and_then_says_so(cluster):
    await cluster.start(0, 1, worker_wait_seconds=0.05)
    await cluster.decode.kill()
    await until(lambda: not cluster.router.serving())
    response, reply = await call(cluster, "/tokenize", {"prompt": "a"})
    assert response.status == 503 and "--worker-wait" in reply["error"]["message"]
    assert (await call(cluster, "/ping"))[0].status == 503


async def test_every_route_that_reaches_a_worker_needs_a_key_in_either_header(cluster):
    await cluster.start(api_keys=["key"])
    for path in ("/invocations", "/tokenize", "/detokenize", "/v1/chat/completions/render"):
        offered = [{}, {"x-api-key": "wrong"}, {"x-api-key": "key"}, {"Authorization": "Bearer key"}]
        statuses = [(await call(cluster, path, {**HI, "tokens": []}, headers=each))[0].status for each in offered]
        assert statuses == [401, 401, 200, 200], path
    assert [(await call(cluster, path, method="GET"))[0].status for path in ("/ping", "/version")] == [200, 200]


async def test_invocations_answers_as_the_route_that_its_body_is_for(pair):
    replies = [(await call(pair, "/invocations", body))[1] for body in (HI, {"prompt": "say: hi"})]
    assert [reply["object"] for reply in replies] == ["chat.completion", "text_completion"]


async def test_an_unknown_route_is_named_and_counted(pair):
    response, reply = await call(pair, "/v1/embeddings?key=SECRET", {})
    assert (response.status, reply["error"]["message"]) == (404, "the route POST /v1/embeddings does not exist")
    assert pair.router.metric("pdserve_unknown_routes_total", route="POST /v1/embeddings") == 1


@pytest.mark.parametrize(
    ("settings", "allowed", "status"),
    [
        ({}, None, 400),
        ({"allowed_origins": ["https://other.example"]}, None, 400),
        ({"allowed_origins": ["*"]}, "*", 200),
        ({"allowed_origins": ["*"], "allow_credentials": True}, ORIGIN, 200),
        ({"allowed_origins": [ORIGIN], "allowed_headers": ["Authorization"]}, ORIGIN, 200),
        ({"allowed_origins": [ORIGIN], "allowed_headers": []}, ORIGIN, 400),
        ({"allowed_origins": [ORIGIN], "allowed_methods": ["GET"]}, ORIGIN, 400),
    ],
    ids=str,
)
async def test_cors(cluster, settings, allowed, status):
    await cluster.start(api_keys=["key"], **settings)
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "content-type, authorization"}
    response, _ = await call(cluster, "/v1/chat/completions", method="OPTIONS", headers={"Origin": ORIGIN, **asking})
    assert response.status == status
    for key in ("key", "wrong"):
        headers = {"Origin": ORIGIN, "x-api-key": key}
        response, _ = await call(cluster, "/v1/chat/completions", http.streamed(HI), headers=headers)
        assert response.headers.get("Access-Control-Allow-Origin") == allowed
        assert ("Access-Control-Allow-Credentials" in response.headers) == ("allow_credentials" in settings)


@pytest.mark.parametrize(("role", "point"), [("prefill", "prefill"), ("decode", "step")])
async def test_an_idle_stream_is_kept_alive(cluster, role, point):
    await cluster.start(keep_alive_seconds=0.02)
    gate = asyncio.Event()
    getattr(cluster, role).at(point, gate.wait)
    async with cluster.post(http.streamed(HI)) as response:
        early = b"".join([await response.content.readuntil(b": keep-alive\n\n") for _ in range(2)])
        gate.set()
        assert http.gather(http.events((early + await response.read()).decode()))["choices"][0]["text"] == "hi"


async def test_a_failure_after_a_keep_alive_is_the_streams_last_event(cluster):
    await cluster.start(keep_alive_seconds=0.02)
    gate = asyncio.Event()
    cluster.prefill.at("render", gate.wait)
    cluster.prefill.at("render", invalid("bad"))
    async with cluster.post(http.streamed(HI)) as response:
        gate.set()
        assert [event["error"]["code"] for event in http.events(await response.text())] == [400]
    await until(lambda: not cluster.router.router.open_requests)
