"""Retries, many requests at once, and conversations with tools, on both clients."""

import asyncio
import dataclasses

import pytest

from pdserve.client import Answer, Kind, ServeError, chat, pb
from pdserve.transport import net
from tests.support.cluster import until


def watch(cluster, monkeypatch, *errors):
    """Lists the requests that reach the router, which refuses the first with these errors."""
    seen, generate = [], cluster.router.router.generate

    def recording(requests, *arguments, **options):
        seen.extend(requests)
        if len(seen) <= len(errors):
            raise errors[len(seen) - 1]
        return generate(requests, *arguments, **options)

    monkeypatch.setattr(cluster.router.router, "generate", recording)
    return seen


async def restart_router(cluster):
    await cluster.router.kill()
    await cluster.add_router(grpc_port=net.split(cluster.router.address)[1])


async def test_a_stream_that_has_not_begun_is_retried(pair, caller, monkeypatch):
    watch(pair, monkeypatch, ServeError(Kind.OVERLOADED, "full"), ServeError(Kind.UNAVAILABLE, "down"))
    await caller.read(caller.client(pair.router.address).generate(chat("say: hello")), texts := [])
    assert "".join(texts) == "hello"


@pytest.mark.parametrize(
    ("error", "settings", "attempts", "retryable"),
    [
        (ServeError(Kind.OVERLOADED, "full"), {}, 3, True),
        (ServeError(Kind.OVERLOADED, "full"), {"max_retries": 0}, 1, True),
        (ServeError(Kind.OVERLOADED, "for longer than the timeout", retry_after_seconds=600), {}, 1, True),
        (ServeError(Kind.UNAVAILABLE, "it kills", do_not_retry=True), {}, 1, False),
        (ServeError(Kind.INVALID_REQUEST, "wrong"), {}, 1, False),
        (ServeError(Kind.INTERNAL, "a fault"), {}, 1, False),
    ],
)
async def test_retries_end(pair, caller, monkeypatch, error, settings, attempts, retryable):
    seen = watch(pair, monkeypatch, *[error] * 9)
    with pytest.raises(ServeError, match=error.message) as caught:
        await caller.call(caller.client(pair.router.address, **settings).complete, chat("Hi"), timeout=60)
    assert (len(seen), caught.value.retryable) == (attempts, retryable)


async def test_a_broken_stream_repeats_nothing_and_a_broken_whole_answer_is_asked_for_again(cluster, caller):
    await cluster.start()
    talk, texts = caller.conversation(cluster.router.address, max_retries=20), []
    cluster.decode.hang("step", skip=2)
    reading = asyncio.create_task(caller.read(talk.generate("say: hello"), texts))
    await until(lambda: "".join(texts) == "hel")
    reached = cluster.decode.hang("step", skip=2)
    asking = asyncio.create_task(caller.call(talk.ask, "say: whole"))
    await reached.wait()
    await restart_router(cluster)
    with pytest.raises(ServeError) as caught:
        await reading
    assert caught.value.retryable and "".join(texts) == "hel"
    assert (await asking).text == "whole" and len(talk.messages) == 2


async def test_many_pictures_outlive_a_router_and_come_in_order(cluster, caller, capsys):
    await cluster.start()
    taken, ended = [], []

    def requests():
        for number in range(200):
            taken.append(number)
            assert len(taken) - len(ended) <= 8
            yield chat(
                f"say: {number}", images=b"" if number == 77 else b"%d" % number, json_schema={"type": "integer"}
            )

    reached = cluster.decode.hang("step", skip=100)
    options = {"concurrency": 8, "progress": True, "on_result": lambda index, _: ended.append(index)}
    running = asyncio.create_task(
        caller.call(caller.client(cluster.router.address).complete_many, requests(), **options)
    )
    await reached.wait()
    await restart_router(cluster)
    results = await running
    assert results.pop(77).kind is Kind.INVALID_REQUEST
    assert [int(answer.text) for answer in results] == [*range(77), *range(78, 200)]
    assert sorted(ended) == taken and "200 done, 1 failed" in capsys.readouterr().err


async def test_many_requests_wait_for_a_full_router_without_using_up_retries(pair, caller, monkeypatch, capsys):
    watch(pair, monkeypatch, *[ServeError(Kind.OVERLOADED, "full")] * 3)
    (answer,) = await caller.call(caller.client(pair.router.address, max_retries=1).complete_many, [chat("say: hi")])
    assert answer.text == "hi" and not capsys.readouterr().err


async def test_many_requests_do_not_each_wait_for_a_router_that_is_gone(caller):
    client = caller.client(f"127.0.0.1:{net.free_port()}", max_retries=1)
    results = await caller.call(client.complete_many, [chat("Hi")] * 50, concurrency=2)
    assert len(results) == 50 and all(error.retryable for error in results) and len(set(results)) <= 2


async def test_an_exception_of_the_callers_ends_the_open_requests(pair, caller):
    def stop(index, result):
        raise LookupError

    client = caller.client(pair.router.address)
    pair.decode.hang("submit")
    with pytest.raises(LookupError):
        await caller.call(client.complete_many, [chat("Hi"), chat("Ho")], on_result=stop)
    assert (await caller.call(client.complete, chat("say: on"))).text == "on"


async def test_a_conversation_takes_a_tool_turn(pair, caller, monkeypatch):
    def calling(events):
        call = pb.ToolCall(id="c1", name="weather", arguments="{}")
        monkeypatch.setattr(Answer, "from_events", original)
        return dataclasses.replace(original(events), choices=[pb.ChoiceDelta(reasoning="Hm", tool_calls=[call])])

    # The scripted engine has no tool parser.
    original, seen = Answer.from_events, watch(pair, monkeypatch)
    monkeypatch.setattr(Answer, "from_events", calling)
    talk = caller.conversation(pair.router.address, tools=[{"name": "weather"}], regex=".*", priority=3, model="m")
    (call,) = (await caller.call(talk.ask, "Rain?", images=b"sky", tool_choice="required")).tool_calls
    await caller.call(talk.ask, tool_results={call.id: "say: yes"}, choices=["yes"], priority=0)
    assert [message.role for message in talk.messages] == ["user", "assistant", "tool", "assistant"]
    assert list(seen[1].chat.messages) == talk.messages[:3] and not talk.messages[0].parts[0].image.data
    assert (talk.messages[1].tool_calls, talk.messages[1].reasoning) == ([call], "Hm")
    sent = [(len(r.chat.tools), r.chat.tool_choice, r.constraint.WhichOneof("kind"), r.priority) for r in seen]
    assert sent == [(1, pb.TOOL_CHOICE_REQUIRED, "regex", 3), (1, 0, "choice", 0)]
    with pytest.raises(TypeError, match="a turn needs"):
        await caller.call(talk.ask)


async def test_a_continued_message_stays_one_message(pair, caller):
    talk = caller.conversation(pair.router.address, messages=[{"role": "user", "content": "Hi"}])
    await caller.call(talk.ask, messages=[{"role": "assistant", "content": "say: x"}], continue_final_message=True)
    assert [message.parts[0].text for message in talk.messages] == ["Hi", "say: xx"]


async def test_text_in_place_of_a_request_is_named(caller):
    client = caller.client("127.0.0.1:1")
    for method in (client.complete, client.prepare):
        with pytest.raises(TypeError, match="is a str: make it with `chat`"):
            await caller.call(method, "Hi")
    with pytest.raises(TypeError, match="is a str: make it with `chat`"):
        await caller.read(client.generate("Hi"), [])
