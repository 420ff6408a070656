"""The Responses and Messages routes, through the real HTTP handler."""

import asyncio
import json
from types import SimpleNamespace

import anthropic
import msgspec
import openai
import pytest
from openai.types.responses import ResponseToolSearchCall

from pdserve.client import pb
from pdserve.contract import deltas
from pdserve.fronts.http.app import DIALECTS
from pdserve.router.request.outbox import Outbox
from pdserve.router.router import Reply
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_engine.requests.outlines import CallForm, MessageOutline, ResponseOutline
from pdserve_engine.scripted import renderer
from pdserve_engine.text.pipeline import Parsed, Pipeline, ToolCallPiece
from scripts.samples import part, picture
from tests.support import dialects
from tests.support.cluster import until
from tests.support.dialects import COUNT, MESSAGES, RESPONSES

either_route = pytest.mark.parametrize("path", [RESPONSES, MESSAGES])


class Marks:
    """A parser that hashes switch: ~ to reasoning, | to text, @ to a new call, ^ to the last, < to the first."""

    reports_tool_calls = True

    def __init__(self):
        self.mode, self.calls = "|", 0

    def feed(self, text, token_id, finished):
        if text and text in "~|@^<":
            self.mode, self.calls = text, self.calls + (text == "@")
            return Parsed(tool_calls=[ToolCallPiece(self.calls - 1, f"c{self.calls}", "run")] * (text == "@"))
        if self.mode in "@^<":
            return Parsed(tool_calls=[ToolCallPiece(0 if self.mode == "<" else self.calls - 1, arguments=text)])
        return Parsed(reasoning=text) if self.mode == "~" else Parsed(text)

    def reasoning_tokens(self, token_ids):
        return None


@pytest.fixture(autouse=True)
def parser(monkeypatch):
    def pipeline(self, prompt, index):
        return Pipeline(prompt.plan, renderer._Detokenizer(), Marks())

    monkeypatch.setattr(renderer.ScriptedRenderer, "pipeline", pipeline)


def say(path, words, limit=500, **options):
    turns = [{"role": "user", "content": f"say: {words}"}]
    own = (
        {"input": turns, "max_output_tokens": limit} if path == RESPONSES else {"messages": turns, "max_tokens": limit}
    )
    return {"model": "m", **own, **options}


async def post(cluster, path, body, **options):
    async with cluster.session.post(cluster.router.url + path, json=body, **options) as response:
        return response.status, await response.text()


async def ask(cluster, path, body):
    """The reply, as the API's own client puts it together."""
    if not body.get("stream"):
        status, text = await post(cluster, path, body)
        assert status == 200, text
        return json.loads(text)
    body = {name: value for name, value in body.items() if name != "stream"}
    if path == MESSAGES:
        async with (
            anthropic.AsyncAnthropic(base_url=cluster.router.url, api_key="none", max_retries=0) as client,
            client.messages.stream(**body) as events,
        ):
            return (await events.get_final_message()).model_dump(warnings=False)
    async with (
        openai.AsyncOpenAI(base_url=cluster.router.url + "/v1", api_key="none", max_retries=0) as client,
        client.responses.stream(**body) as events,
    ):
        return [event async for event in events][-1].response.model_dump(warnings=False)


def gist(reply):
    def of_item(item):
        if "call_id" in item:
            return item["call_id"], json.loads(item["arguments"])
        return item["type"].replace("message", "text"), item["content"][0]["text"]

    def of_block(block):
        if block["type"] == "tool_use":
            return block["id"], block["input"]
        return block["type"].replace("thinking", "reasoning"), block[block["type"]]

    return list(map(of_item, reply["output"]) if "output" in reply else map(of_block, reply["content"]))


ALL_KINDS = '~Hm, 100%d.|Sure, "안녕" %b.@{"a": 1}@{"b": [2]}'
ALL_PARTS = [("reasoning", "Hm, 100%d."), ("text", 'Sure, "안녕" %b.'), ("c1", {"a": 1}), ("c2", {"b": [2]})]


@either_route
@dialects.streamed_or_not
async def test_reasoning_text_and_calls_come_as_parts_of_their_own(pair, path, stream):
    reply = await ask(pair, path, say(path, ALL_KINDS, stream=stream))
    assert gist(reply) == ALL_PARTS
    assert (reply.get("status"), reply.get("stop_reason")) in [("completed", None), (None, "tool_use")]
    size = len(ALL_KINDS.encode())
    assert (reply["usage"]["input_tokens"], reply["usage"]["output_tokens"]) == (len("say: ") + size, size + 1)


def written(path, outline, *groups):
    """The stream for these deltas, each of which has all the characters of one group. Timing decides that otherwise."""
    (dialect,) = (each for each in DIALECTS if each.path == path)
    answer = SimpleNamespace(prompt=pb.PromptInfo(reply_json=msgspec.json.encode(outline)), usage=pb.Usage())
    writer, parser, data = dialect.writer(dialect, Reply([answer], Outbox(1, True)), "0" * 32, "m"), Marks(), b""
    for group in groups:
        parsed = (msgspec.to_builtins(parser.feed(character, 0, False)) for character in group)
        delta = deltas.join(pb.ChoiceDelta(**each) for each in parsed)
        quick = writer.quick_chunk(0, delta)
        data += b"".join(writer.chunks([(0, delta)])) if quick is None else quick
    return (data + b"".join(writer.end())).decode()


def test_text_in_the_middle_of_a_call_follows_it():
    *_, last = dialects.events(written(RESPONSES, ResponseOutline({}), *'@{"a"|one^: 1}|two@{}'))
    assert gist(last["response"]) == [("c1", {"a": 1}), ("text", "onetwo"), ("c2", {})]


either_outline = pytest.mark.parametrize(
    ("path", "outline"), [(RESPONSES, ResponseOutline({})), (MESSAGES, MessageOutline())]
)


@either_outline
@pytest.mark.parametrize(
    ("words", "pieces"),
    [
        ('@{"a"@{"b"<: 1}^: 2}', ['{"a": 1}', '{"b": 2}']),
        ('@{"a"@{"b": 2}@{<: 1}^}', ['{"a": 1}', '{"b": 2}', "{}"]),
        ('@{"a"~Hm.^: 1}', ['{"a": 1}', "Hm."]),
        ('@{"a"@{"b"@{}', ['{"a"', '{"b"', "{}"]),
    ],
)
def test_what_comes_in_the_middle_of_a_call_is_streamed_after_it(path, outline, words, pieces):
    streamed = [event["delta"] for event in dialects.read(written(path, outline, *words)) if "delta" in event]
    if path == MESSAGES:
        streamed = [text for delta in streamed for key, text in delta.items() if key in ("partial_json", "thinking")]
    assert streamed == pieces


@either_outline
def test_a_streams_events_do_not_depend_on_how_its_deltas_were_joined(path, outline):
    words = '~Thinking.|Some words.@{"a": 1234}|\n@{"b": 2345}'
    expected = dialects.read(written(path, outline, *words))
    for size in range(2, 13):
        groups = [words[start : start + size] for start in range(0, len(words), size)]
        assert dialects.read(written(path, outline, *groups)) == expected


@either_route
@pytest.mark.parametrize("tokens", [3, 15, 38])
async def test_a_stream_goes_on_unchanged_after_its_decode_worker_is_killed(cluster, path, tokens):
    await cluster.start(decodes=2, step_ms=1)
    body = say(path, ALL_KINDS, stream=True)
    _, expected = await post(cluster, path, body)
    stuck = [worker.hang("step", skip=tokens) for worker in cluster.decodes]
    disturbed = asyncio.create_task(post(cluster, path, body))
    await until(lambda: any(each.is_set() for each in stuck))
    first = cluster.busy_decode()
    for worker in cluster.decodes:
        worker.engine.hook = None
    await first.kill()
    assert dialects.read((await disturbed)[1])[:-2] == dialects.read(expected)[:-2]
    assert cluster.router.metric("pdserve_resumes_total", cause="worker_lost") == 1


@dialects.streamed_or_not
async def test_a_response_at_its_limit_is_incomplete(pair, stream):
    reply = await ask(pair, RESPONSES, say(RESPONSES, "~ab|cdef", 6, stream=stream))
    assert (reply["status"], reply["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert (gist(reply), reply["output"][-1]["status"]) == ([("reasoning", "ab"), ("text", "cd")], "incomplete")


@dialects.streamed_or_not
@pytest.mark.parametrize(
    ("words", "options", "ending"),
    [
        ("abc", {}, ("end_turn", None)),
        ("abc", {"limit": 2}, ("max_tokens", None)),
        ("abc", {"stop_sequences": ["c"]}, ("stop_sequence", "c")),
        ('@{"a": 1}', {"limit": 6}, ("max_tokens", None)),
        ('@{"a": 1}', {"stop_sequences": ["1"]}, ("stop_sequence", "1")),
        ('@{"a": 1}|.', {"stop_sequences": ["."]}, ("tool_use", None)),
    ],
)
async def test_a_message_says_why_it_ended(pair, stream, words, options, ending):
    reply = await ask(pair, MESSAGES, say(MESSAGES, words, stream=stream, **options))
    assert (reply["stop_reason"], reply.get("stop_sequence")) == ending


@pytest.mark.parametrize(("words", "block"), [("@[1]", ("text", "[1]")), ("@", ("c1", {})), ("|", ("text", ""))])
async def test_a_whole_message_has_a_block_and_only_objects_as_input(pair, words, block):
    reply = await ask(pair, MESSAGES, say(MESSAGES, words))
    assert (gist(reply), reply["stop_reason"]) == ([block], "end_turn" if block[0] == "text" else "tool_use")


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (json.dumps({"input": 'a "🦀"\n\\u안'}), 'a "🦀"\n\\u안'),
        ('{"other": 1, "input": "late"}', "late"),
        ('{"input": 5}', '{"input": 5}'),
        ('{"input": "\\udc00"}', '{"input": "\\udc00"}'),
    ],
)
async def test_a_custom_tools_input_is_unwrapped_as_it_streams(pair, arguments, text):
    outline = ResponseOutline({}, {"run": CallForm("custom_tool_call", "run")})
    body = say(RESPONSES, "@" + arguments, tools=[{"type": "custom", "name": "run"}])
    events = dialects.events(written(RESPONSES, outline, "@", *arguments))
    pieces = [event["delta"] for event in events if event["type"] == "response.custom_tool_call_input.delta"]
    assert "".join(pieces) == text and (len(pieces) > 1) == ("🦀" in text)
    for reply in (events[-1]["response"], await ask(pair, RESPONSES, body)):
        assert [(item["type"], item["input"]) for item in reply["output"]] == [("custom_tool_call", text)]


def test_a_tool_search_has_its_arguments_as_an_object():
    outline = ResponseOutline({}, {"run": CallForm("tool_search_call", "run")})
    events = dialects.events(written(RESPONSES, outline, *'@{"q": 1}'))
    items = [ResponseToolSearchCall(**event["item"]) for event in events[2:-1]]
    assert [(item.status, item.arguments) for item in items] == [("in_progress", {}), ("completed", {"q": 1})]


@dialects.streamed_or_not
async def test_a_long_response_has_a_logprob_for_each_token(pair, stream):
    options = {"include": ["message.output_text.logprobs"], "top_logprobs": 2, "stream": stream}
    reply = await ask(pair, RESPONSES, say(RESPONSES, "abc" * 50, 100, **options))
    (content,) = reply["output"][0]["content"]
    assert "".join(score["token"] for score in content["logprobs"]) == content["text"] == ("abc" * 50)[:100]
    assert {len(score["top_logprobs"]) for score in content["logprobs"]} == {2}


async def test_a_streamed_response_has_the_logprobs_of_tokens_that_add_no_text(pair):
    body = say(RESPONSES, "a안녕🦀", include=["message.output_text.logprobs"])
    whole, streamed = [
        (await ask(pair, RESPONSES, body | {"stream": stream}))["output"][0]["content"][0]["logprobs"]
        for stream in (False, True)
    ]
    assert streamed == whole and len(whole) == len("a안녕🦀".encode()) + 1
    events = dialects.events((await post(pair, RESPONSES, body | {"stream": True}))[1])
    assert sum(len(event["logprobs"]) for event in events if event["type"].endswith("text.delta")) == len(whole)


@either_route
async def test_a_picture_is_processed_on_prefill_alone(pair, path):
    url = part("image", picture(1, 32, 32))["image_url"]["url"]
    image = {"type": "input_image", "image_url": url}
    if path == MESSAGES:
        image = {"type": "image", "source": {"type": "base64", "data": url.partition(",")[2]}}
    body = say(path, "hi")
    body["input" if path == RESPONSES else "messages"].insert(0, {"role": "user", "content": [image]})
    assert (await ask(pair, path, body))["usage"]["input_tokens"] == 8 + len("\nsay: hi")
    assert [worker.metric("pdserve_media_processed_total") for worker in (pair.prefill, pair.decode)] == [1, 0]


async def test_tokens_are_counted_and_none_is_generated(pair):
    status, text = await post(pair, COUNT, {"model": "m", "system": "ab", "messages": say(MESSAGES, "c")["messages"]})
    assert (status, json.loads(text)["input_tokens"]) == (200, len("ab\nsay: c"))
    assert not pair.prefill.engine.cache.outcomes


@pytest.mark.parametrize("path", [MESSAGES, COUNT])
async def test_anthropics_routes_take_its_key_header_and_answer_in_its_error_shape(cluster, path):
    await cluster.start(api_keys=("secret",))

    async def outcome(key, **change):
        status, text = await post(cluster, path, say(path, "hi") | change, headers={"x-api-key": key})
        reply = json.loads(text)
        assert status == 200 or (reply["type"], reply["error"].keys()) == ("error", {"type", "message"})
        return status, reply.get("error", {}).get("type")

    assert await outcome("secret") == (200, None)
    assert await outcome("wrong") == (401, "authentication_error")
    assert await outcome("secret", model="other") == (404, "not_found_error")
    assert await outcome("secret", messages=[]) == (400, "invalid_request_error")


@either_route
async def test_a_stream_that_fails_before_its_first_token_gets_its_status(pair, path):
    pair.prefill.at("render", invalid("no"))
    assert (await post(pair, path, say(path, "hi", stream=True)))[0] == 400


@pytest.mark.parametrize(("path", "raised"), [(RESPONSES, openai.APIError), (MESSAGES, anthropic.APIStatusError)])
async def test_a_stream_that_fails_later_ends_with_an_error_that_the_client_raises(pair, path, raised):
    body = say(path, "abcdef", stream=True)
    pair.decode.at("step", ServeError(Kind.DIVERGED, "it broke"), skip=2)
    *earlier, last = dialects.read((await post(pair, path, body))[1])
    assert (earlier[-1]["type"][-5:], last["type"], last["error"]["message"]) == ("delta", "error", "it broke")
    pair.decode.at("step", ServeError(Kind.DIVERGED, "it broke"), skip=2)
    with pytest.raises(raised, match="it broke"):
        await ask(pair, path, body)


@pytest.mark.parametrize("route", ["GET /resp_1", "DELETE /resp_1", "POST /resp_1/cancel", "GET /resp_1/input_items"])
async def test_a_stored_response_is_not_found_and_the_error_says_why(pair, route):
    method, path = route.split()
    async with pair.session.request(method, pair.router.url + RESPONSES + path) as response:
        assert response.status == 404 and "store" in (await response.json())["error"]["message"]


@either_route
async def test_text_between_calls_keeps_its_place_when_tokens_are_joined(pair, path, monkeypatch):
    taking = Outbox.take

    async def late(self):
        await asyncio.sleep(0.1)
        return await taking(self)

    monkeypatch.setattr(Outbox, "take", late)
    reply = await ask(pair, path, say(path, 'One.@{"a": 1}|Two.~Hm.@{}|Three.', stream=True))
    assert [kind for kind, _ in gist(reply)] == ["text", "c1", "text", "reasoning", "c2", "text"]
