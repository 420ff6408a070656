"""A conversation's beginning is computed ahead of its question."""

import asyncio

import pytest

from pdserve.client import AsyncConversation, Client, Conversation, ServeError, chat, pb
from scripts.samples import part, user
from tests.support.cluster import text, until


def processed(cluster):
    return sum(worker.metric("pdserve_media_processed_total") for worker in (*cluster.prefills, *cluster.decodes))


async def prepare(cluster, body):
    async with cluster.session.post(f"{cluster.router.url}/v1/prepare", json=body) as response:
        return response.status, await response.json()


@pytest.mark.parametrize("placement", ["split", "auto"])
@pytest.mark.parametrize("by", ["id", "bytes"])
async def test_the_question_goes_to_the_worker_that_has_prepared_over_http(cluster, placement, by):
    await cluster.start(prefills=4, placement=placement, api_keys=["k"])
    cluster.session.headers["x-api-key"] = "k"
    for number in range(8):
        pictures = [part("image", b"one %d" % number), part("image", b"two %d" % number) | {"uuid": f"own {number}"}]
        body = {"messages": [{"role": "user", "content": pictures}], "n": 3, "max_completion_tokens": 50}
        status, reply = await prepare(cluster, body)
        assert status == 200 and reply["media_ids"][1] == f"own {number}" and reply["usage"]["prompt_tokens"] >= 16
        named = [{"type": "image_url", "uuid": uuid} for uuid in reply["media_ids"]]
        answer = await cluster.ask({"messages": user("say: hi", *(named if by == "id" else pictures))})
        assert answer["choices"][0]["text"] == "hi" and processed(cluster) == 2 * (number + 1)
    assert cluster.decode.metric("pdserve_handoffs_total", outcome="consumed") == 8
    await cluster.settled()


async def test_a_question_joins_a_preparation_that_is_still_running(cluster):
    await cluster.start(prefills=4)
    gate = asyncio.Event()
    for worker in cluster.prefills:
        worker.at("media", gate.wait)
    preparing = asyncio.create_task(cluster.client.prepare(chat(images=[b"cat"], max_tokens=99, n=2)))
    await until(lambda: any(worker.state.requests for worker in cluster.prefills))
    asking = asyncio.create_task(cluster.client.complete(chat("say: hi", images=[b"cat"])))
    await until(lambda: any(worker.state.requests == 2 for worker in cluster.prefills))
    gate.set()
    assert ((await asking).text, len((await preparing).media_ids), processed(cluster)) == ("hi", 1, 1)
    await cluster.settled()


async def test_a_preparation_waits_behind_requests_that_generate(cluster):
    await cluster.start(engine=["--max-num-seqs=1"])
    gate, order = asyncio.Event(), []

    async def note(point, job):
        if point == "prefill":
            order.append(bool(job.prompt.media))

    cluster.prefill.engine.hook = note
    reached = cluster.decode.at("step", gate.wait)
    tasks = [asyncio.create_task(cluster.client.complete(text()))]
    await reached.wait()
    for count, asking in enumerate((cluster.client.prepare(chat(images=[b"cat"])), cluster.client.complete(text())), 1):
        tasks.append(asyncio.create_task(asking))
        await until(lambda count=count: cluster.router.queued == count)
    gate.set()
    await asyncio.gather(*tasks)
    assert order == [False, False, True]


async def test_attached_media_goes_in_front_of_the_next_question_only_and_outlives_its_worker(cluster):
    await cluster.start(prefills=2)
    plain, talk = (AsyncConversation(cluster.client, system="Be brief.", max_tokens=8) for _ in range(2))
    await talk.attach(images=[b"cat"])
    await talk.attach(videos=[b"film"])
    assert processed(cluster) == 2 and len(talk.messages) == 1
    await next(worker for worker in cluster.prefills if worker.metric("pdserve_media_processed_total")).kill()
    answers = [(await talk.ask(question)).text for question in ("What?", "Why?")]
    assert answers == [
        (await plain.ask("What?", images=[b"cat"], videos=[b"film"])).text,
        (await plain.ask("Why?")).text,
    ]
    assert [len(message.parts) for message in talk.messages if message.role == "user"] == [3, 1]


async def test_attached_media_can_be_the_whole_question(pair):
    def talk():
        with Client(pair.router.address) as client:
            (conversation := Conversation(client)).attach(images=[b"cat"])
            return conversation.ask().text, client.complete(chat(images=[b"cat"])).text

    attached, sent = await asyncio.to_thread(talk)
    assert attached == sent and processed(pair) == 1


async def test_what_cannot_be_prepared_is_refused_by_name(pair):
    with pytest.raises(ServeError, match="only a chat"):
        await pair.client.prepare(pb.GenerateRequest(text="x"))
    for body, param in [({"messages": user("x"), "stream": True}, "stream"), ({"messages": 3}, "messages")]:
        status, reply = await prepare(pair, body)
        assert (status, reply["error"]["param"]) == (400, param)
    status, reply = await prepare(pair, {"messages": user("x", {"type": "image_url", "uuid": "lost"})})
    assert (status, reply["error"]["media_ids"]) == (400, ["lost"])
