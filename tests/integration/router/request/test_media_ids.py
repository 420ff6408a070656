"""Media that is sent once and then named by its id, and the worker's memory of it."""

import asyncio

import pytest

from pdserve.client import AsyncClient, AsyncConversation, Client, Conversation, Kind, ServeError, chat, pb
from pdserve_engine import limits
from scripts.samples import part, user
from tests.support.cluster import until
from tests.support.ids import body, forget, on, said

PROCESSED = "pdserve_media_processed_total"


def typed(data=None, uuid="a", **sampling):
    request = chat("Hi", images=[b"x"], **sampling)
    request.chat.messages[0].parts[0].image.CopyFrom(pb.Media(data=data, uuid=uuid))
    return request


@pytest.mark.parametrize(
    "named",
    [
        {"type": "image_url"},
        {"type": "image_url", "image_url": None},
        {"type": "image_url", "image_url": {}},
        {"type": "image_url", "image_url": {"url": ""}},
        {"type": "image_url", "image_url": {"url": None, "detail": "auto"}},
        {"image_url": None},
    ],
)
async def test_an_id_alone_names_what_it_was_sent_with(pair, named):
    expected = await said(pair, b"cat")
    assert (await pair.ask({"messages": user("Hi", {**named, "uuid": "a"})}))["choices"][0]["text"] == expected
    assert (await pair.client.complete(typed())).text == expected
    assert await pair.client.tokenize(typed()) == await pair.client.tokenize(typed(b"cat"))
    assert pair.prefill.metric(PROCESSED) == 1


async def test_a_miss_is_a_typed_error_that_names_the_ids(pair):
    await said(pair, b"cat")
    parts = [{"type": "image_url", "uuid": uuid} for uuid in ("x", "a", "y\n", "x")]
    error = await pair.refusal({"messages": user("Hi", *parts)})
    assert (error["code"], error["type"], error["media_ids"]) == (400, "MediaUnknownError", ["x", "y\n"])
    request = typed()
    request.chat.messages[0].parts.extend(pb.Part(image={"uuid": f"{n}".rjust(256, "é")}) for n in range(63))
    with pytest.raises(ServeError) as caught:
        await pair.client.complete(request)
    assert caught.value.kind is Kind.MEDIA_UNKNOWN and caught.value.media_ids[0] == "0".rjust(256, "é")


@pytest.mark.parametrize(
    ("item", "problem"),
    [
        ({"type": "image_url", "uuid": 5}, "must be a string"),
        ({"type": "image_url", "uuid": "x" * 257}, "the limit is 256"),
        ({"type": "image_url", "uuid": "x" * 5000}, "the limit is 256"),
        ({"type": "image_url", "uuid": ""}, "needs its image_url"),
        ({"type": "video_url", "uuid": "a"}, "was sent with image, not video"),
    ],
)
async def test_a_wrong_id_is_refused(pair, item, problem):
    await said(pair, b"cat")
    assert problem in (await pair.refusal({"messages": user("Hi", item)}))["message"]


async def test_an_id_can_be_given_and_used_in_one_request(pair):
    cat = {**part("image", b"cat"), "uuid": "new"}
    twice, named = ({"messages": user("Hi", cat, second)} for second in (cat, {"type": "image_url", "uuid": "new"}))
    assert (await pair.ask(named))["choices"] == (await pair.ask(twice))["choices"]


async def test_ids_are_private_to_a_key_and_a_salt(cluster):
    reordered = (await cluster.start(api_keys=["two", "one"])).router
    await cluster.start(0, 0, api_keys=["one", "two", "three"])
    one, two, three = ({"x-api-key": key} for key in ("one", "two", "three"))
    cat, dog = await said(cluster, b"cat", headers=one), await said(cluster, b"dog", headers=two)
    assert cat != dog
    assert (await said(cluster, None, headers=one), await said(cluster, None, headers=two)) == (cat, dog)
    for request, headers in ((body(None), three), (body(None, cache_salt="s"), one)):
        assert (await cluster.refusal(request, headers=headers))["media_ids"] == ["a"]
    cluster.router = reordered
    assert await said(cluster, None, headers=one) == cat


async def test_a_router_that_names_no_caller_gets_no_ids_kept(pair):
    prefill, _ = await pair.direct()
    await prefill.Prefill(pair.prefill_request(typed(b"cat", max_tokens=1)))
    assert not pair.prefill.server.prompts.files.names


async def test_the_router_goes_to_the_worker_that_has_the_id(cluster):
    await cluster.start(prefills=4)
    expected = await said(cluster, b"cat")
    for number in range(8):
        assert await said(cluster, None, prompt_cache_key=str(number)) == expected
    assert sorted(worker.metric("pdserve_media_items_total") for worker in cluster.prefills) == [0, 0, 0, 9]


async def test_an_id_names_the_bytes_that_it_came_with_last_on_any_worker(cluster):
    await cluster.start(prefills=2)
    first, second = map(on, cluster.prefills)
    cat, dog = await said(cluster, b"cat", headers=first), await said(cluster, b"dog", headers=second)
    assert await said(cluster, None) == dog != cat
    assert await said(cluster, None, headers=first) == dog
    assert await said(cluster, b"cat", headers=first) == cat
    forget(cluster.prefills[0])
    assert (await cluster.refusal(body(None)))["media_ids"] == ["a"]


async def test_an_id_never_goes_back_to_its_earlier_file(cluster):
    await cluster.start(prefills=2)
    for data, worker in zip((b"cat", b"dog"), cluster.prefills, strict=True):
        await said(cluster, data, headers=on(worker))
    await cluster.prefills[1].kill()
    assert (await cluster.refusal(body(None)))["media_ids"] == ["a"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_resume_keeps_its_file_when_the_id_is_given_another(cluster, stream):
    await cluster.start(prefills=2)
    cat, dog = await said(cluster, b"cat", headers=on(cluster.prefill)), await said(cluster, b"dog", "other")

    async def rebind_and_preempt():
        await said(cluster, b"dog", headers=on(cluster.prefills[1]), max_tokens=1)
        raise ServeError(Kind.PREEMPTED, "scripted")

    cluster.decode.at("step", rebind_and_preempt, skip=3)
    assert await said(cluster, None, headers=on(cluster.prefills[1]), stream=stream) == cat
    assert await said(cluster, None) == dog


async def test_a_conversation_resends_more_media_than_one_request_holds(cluster, monkeypatch):
    await cluster.start(prefills=2)
    monkeypatch.setattr(limits, "BODY_BYTES", limits.MIB)
    conversation = AsyncConversation(cluster.client, cache_salt="s")
    for number in range(3):
        await conversation.ask("More", videos=[bytes([number]) * 400_000])
    forget(*cluster.prefills)
    assert (await conversation.ask("say: yes")).text == "yes"


async def test_decode_gets_a_copy_when_the_identity_is_dropped(pair, monkeypatch):
    expected = await said(pair, b"cat" * 100_000)
    monkeypatch.setattr(pair.prefill.engine.renderer, "identify", lambda _: 1 / 0)
    assert await said(pair, None) == expected
    assert pair.decode.metric(PROCESSED) == 1 and not pair.router.metric("pdserve_body_bytes")


async def test_a_stream_whose_prefill_worker_drains_resumes_with_a_copy(cluster):
    await cluster.start(prefills=2)
    expected = await said(cluster, b"cat", headers=on(cluster.prefill))

    async def drain_and_preempt():
        cluster.prefill.state.drain()
        await until(lambda: cluster.prefill.id not in cluster.router.serving())
        raise ServeError(Kind.PREEMPTED, "scripted")

    cluster.decode.at("step", drain_and_preempt, skip=3)
    assert await said(cluster, None) == expected
    assert cluster.prefills[1].metric(PROCESSED) == 1


async def test_a_file_that_is_evicted_after_it_was_found_is_brought_back(pair, monkeypatch):
    expected = await said(pair, b"cat")
    read = pair.prefill.engine.renderer.read
    monkeypatch.setattr(pair.prefill.engine.renderer, "read", lambda request: forget(pair.prefill) or read(request))
    assert await said(pair, None) == expected


async def test_requests_share_the_processing_of_one_new_item_and_outlive_the_first(pair):
    reached = pair.prefill.hang("media")
    first = asyncio.create_task(said(pair, b"cat"))
    await reached.wait()
    others = [asyncio.create_task(said(pair, b"cat", f"other {n}")) for n in range(5)]
    await until(lambda: pair.prefill.state.requests == 6)
    assert (await pair.ask({"prompt": "say: text"}))["choices"][0]["text"] == "text"
    first.cancel()
    assert len(set(await asyncio.gather(*others))) == 1
    assert pair.prefill.metric(PROCESSED) == 1


async def test_ten_times_what_fits_stays_within_the_bound_and_identities_outlive_tensors(cluster):
    await cluster.start(engine=[f"--mm-processor-cache-gb={4 / 1024}"])
    for number in range(80):
        await cluster.client.complete(typed(bytes([number]) * (limits.MIB // 2), str(number), max_tokens=1))
        assert cluster.prefill.metric("pdserve_media_memory_bytes") <= 4 * limits.MIB
    assert cluster.prefill.metric("pdserve_media_memory_bytes", kind="tensors") > 2 * limits.MIB
    assert (await cluster.client.complete(typed(bytes(limits.MIB // 2)))).summary.legs[0].media_processed == 0


async def test_with_no_memory_a_conversation_still_works(cluster):
    await cluster.start(engine=["--mm-processor-cache-gb=0"])
    conversation = AsyncConversation(cluster.client)
    await conversation.ask("One", images=[b"cat"])
    assert (await conversation.ask("Two", audio=[b"purr"])).summary.legs[0].media_processed == 2


def record_sent(cluster, monkeypatch):
    sent, generate = [], cluster.router.router.generate

    def recording(requests, *arguments, **options):
        sent.append([part.image.data for each in requests[0].chat.messages for part in each.parts if part.image.data])
        return generate(requests, *arguments, **options)

    monkeypatch.setattr(cluster.router.router, "generate", recording)
    return sent


@pytest.mark.parametrize("blocking", [False, True])
async def test_a_conversation_sends_bytes_once_and_again_after_a_miss(pair, monkeypatch, blocking):
    sent = record_sent(pair, monkeypatch)
    async with AsyncClient(pair.router.address) as waiting:
        with Client(pair.router.address) as client:
            settings = {"system": "Be brief.", "max_tokens": 5, "stop": ["no"]}
            conversation = Conversation(client, **settings) if blocking else AsyncConversation(waiting, **settings)

            def ask(*arguments, **options):
                if blocking:
                    return asyncio.to_thread(conversation.ask, *arguments, **options)
                return conversation.ask(*arguments, **options)

            first = await ask("One", images=[b"cat"])
            assert len((await ask("Two", images=[b"dog"], max_tokens=7)).text) == 7
            with pytest.raises(ServeError, match="empty"):
                await ask("Lost", images=[b""])
            pair.prefill.server.prompts.files.names.clear()
            await ask("Three")
            await ask("Four", timeout=20)
    assert sent == [[b"cat"], [b"dog"], [], [], [b"cat", b"dog"], []]
    assert [message.parts[-1].text for message in conversation.messages][:3] == ["Be brief.", "One", first.text]
    assert len(conversation.messages) == 9
