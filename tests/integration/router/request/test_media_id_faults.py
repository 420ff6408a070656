"""An id names its newest file or is a miss, and a request that has begun owns its files."""

import asyncio
import contextlib
import signal

import pytest

from pdserve.client import Kind, ServeError, chat, pb
from pdserve.router.scheduling.view import OVERDUE_SECONDS
from pdserve.transport import rpc
from pdserve.worker.media import media_ids
from pdserve_engine import limits
from pdserve_proto.v1 import worker_pb2 as wb
from pdserve_proto.v1 import worker_pb2_grpc as stubs
from scripts.processes import Fleet
from scripts.relay import Relay
from scripts.samples import part, user
from tests.support import http
from tests.support.cluster import until
from tests.support.ids import believes_all, body, forget, is_a_miss, on, restart, said


async def test_a_frozen_worker_forgets_an_old_file_although_all_who_knew_of_the_new_one_have_restarted(
    cluster, tmp_path
):
    other, decode = await cluster.worker("prefill"), await cluster.worker("decode")
    with Fleet(tmp_path) as fleet:
        frozen = await asyncio.to_thread(fleet.worker("prefill", "m", "--engine=scripted").wait_ready)
        settings = {"prefill": [frozen.address, other.address], "worker_timeout_seconds": 2}
        await cluster.add_router(**settings)
        await until(lambda: len(cluster.router.serving()) == 3)
        await said(cluster, b"cat", headers=on(frozen))
        frozen.signal(signal.SIGSTOP)
        await until(lambda: len(cluster.router.serving()) == 2)
        await said(cluster, b"dog")
        await cluster.router.kill()
        await restart(cluster, other, decode)
        frozen.signal(signal.SIGCONT)
        await cluster.add_router(**settings)
        await until(lambda: len(cluster.router.serving()) == 3)
        assert await is_a_miss(cluster)


@pytest.mark.parametrize("reader", ["the writer", "another router"])
async def test_a_worker_that_was_cut_off_forgets_an_old_file(cluster, reader):
    holder, other, decode = [await cluster.worker(role) for role in ("prefill", "prefill", "decode")]
    async with Relay(holder.address) as link:
        routers = [await cluster.add_router(prefill=[link.address, other.address]) for _ in range(2)]
        await until(lambda: all(len(router.serving()) == 3 for router in routers))
        await said(cluster, b"cat", headers=on(link))
        await link.__aexit__()
        await until(lambda: all(len(router.serving()) == 2 for router in routers))
        await said(cluster, b"dog")
        gone, cluster.router = routers if reader == "the writer" else reversed(routers)
        await gone.kill()
        restarted = await restart(cluster, other, decode)
        await link.__aenter__()
        await cluster.joined(holder, *restarted)
        assert await is_a_miss(cluster)


@pytest.mark.parametrize("second_opinion", ["restarted", "cut off too"])
async def test_no_router_takes_an_old_file_from_a_worker_that_only_the_writer_cannot_reach(cluster, second_opinion):
    holder, other, decode = [await cluster.worker(role) for role in ("prefill", "prefill", "decode")]
    reader = await cluster.add_router()
    await cluster.joined(holder, other, decode)
    await until(lambda: min(reader.router.pool.workers(), key=lambda each: each.told_since).id == holder.id)
    await said(cluster, b"cat", headers=on(holder))
    later = await cluster.worker("decode")
    await cluster.add_router(prefill=[other.address], decode=[later.address])
    await cluster.joined(other, later)
    await said(cluster, b"dog")
    cluster.router = reader
    if second_opinion == "restarted":
        await cluster.joined(*await restart(cluster, decode))
    assert await is_a_miss(cluster)


@pytest.mark.parametrize("fault", ["refused", "silent"])
@pytest.mark.parametrize("then", ["nothing", "all who knew end"])
async def test_no_router_takes_an_old_file_from_all_the_workers_that_the_writer_has_lost(cluster, fault, then):
    """The reader would ask just these three, and they agree on the old file."""
    deaf = [await cluster.worker(role) for role in ("prefill", "decode")]
    reader = await cluster.add_router()
    await until(lambda: len(reader.serving()) == 2)
    await until(lambda: all(each.status.holders_seconds > 0.5 for each in reader.router.pool.workers()))
    deaf.append(holder := await cluster.worker("prefill"))
    reader.router.reconfigure(cluster.changed(worker=[holder.address]))
    async with contextlib.AsyncExitStack() as stack:
        links = [await stack.enter_async_context(Relay(each.address)) for each in deaf]
        addresses = [each.address for each in links]
        writer = await cluster.add_router(prefill=[], decode=[], worker=addresses, worker_timeout_seconds=3)
        await cluster.joined(*deaf)
        for link in links:
            link.cut() if fault == "silent" else await link.__aexit__()
        await until(lambda: not writer.serving())
        await until(lambda: all(each.status.holders_seconds > 2 for each in reader.router.pool.workers()))
        others = [await cluster.worker(role) for role in ("prefill", "decode")]
        for cluster.router in (writer, reader):
            more = [*cluster.router.router.config.worker, *(each.address for each in others)]
            cluster.router.router.reconfigure(cluster.changed(worker=more))
            await cluster.joined(*others)
        await said(cluster, b"cat", headers=on(holder))
        cluster.router = writer
        expected = await said(cluster, b"dog")
        cluster.router = reader
        if then == "nothing":  # The writer may have made all workers forget, since it had lost a whole pair.
            async with cluster.post(body(None)) as response:
                reply = await response.json()
            assert reply["choices"][0]["message"]["content"] == expected if response.ok else await is_a_miss(cluster)
        else:
            await writer.kill()
            await cluster.joined(*await restart(cluster, *others))
            await until(lambda: believes_all(reader))
            assert await is_a_miss(cluster)


@pytest.mark.parametrize("link_is", ["paused", "not yet up"])
async def test_a_router_remembers_a_report_until_the_worker_has_forgotten(cluster, link_is):
    """The report is gone from every status by the time that the reader hears from the holder."""
    holder, other, decode = [await cluster.worker(role) for role in ("prefill", "prefill", "decode")]
    async with Relay(holder.address) as writers_link, Relay(holder.address) as readers_link:
        writer = await cluster.add_router(prefill=[writers_link.address, other.address])
        await cluster.joined(holder, other, decode)
        await said(cluster, b"cat", headers=on(writers_link))
        if link_is == "not yet up":
            await readers_link.__aexit__()
        reader = await cluster.add_router(prefill=[readers_link.address, other.address])
        await cluster.joined(other, decode, *[holder] * (link_is == "paused"))
        readers_link.cut()
        await writers_link.__aexit__()
        cluster.router = writer
        await said(cluster, b"dog", headers=on(other))
        await writer.kill()
        cluster.router = reader
        restarted = await restart(cluster, other, decode)
        await asyncio.sleep(2 * OVERDUE_SECONDS)
        readers_link.mend()
        if link_is == "not yet up":
            await readers_link.__aenter__()
        await cluster.joined(holder, *restarted)
        assert await is_a_miss(cluster)


async def test_no_reply_ends_until_a_worker_that_has_just_joined_has_passed_the_report_on(cluster):
    deaf = [await cluster.worker(role) for role in ("prefill", "decode")]
    await asyncio.sleep(0.3)  # The reader asks the workers that have been listening the longest.
    deaf.append(holder := await cluster.worker("prefill"))
    own = [await cluster.worker(role) for role in ("prefill", "decode")]
    common = await cluster.worker("decode")
    async with contextlib.AsyncExitStack() as stack:
        slow, *links = [await stack.enter_async_context(Relay(each.address)) for each in (common, *deaf)]
        reader = await cluster.add_router(prefill=[], decode=[slow.address], worker=[each.address for each in deaf])
        await cluster.joined(common, *deaf)
        await said(cluster, b"cat", headers=on(holder))
        writer = await cluster.add_router(prefill=[], decode=[], worker=[each.address for each in (*links, *own)])
        await cluster.joined(*deaf, *own)
        for link in links:
            await link.__aexit__()
        await said(cluster, b"bird", "b", headers=on(own[0]))
        slow.cut("to client")
        asyncio.get_running_loop().call_later(OVERDUE_SECONDS * 0.8, slow.mend)
        writer.router.reconfigure(cluster.changed(decode=[common.address]))
        await cluster.joined(common)
        await said(cluster, b"dog")
        cluster.router = reader
        assert await is_a_miss(cluster)


async def test_a_reply_ends_although_a_worker_still_sends_statuses_and_gets_no_calls(cluster):
    deaf, other, decode = [await cluster.worker(role) for role in ("prefill", "prefill", "decode")]
    async with Relay(deaf.address) as link:
        await cluster.add_router(prefill=[link.address, other.address], worker_timeout_seconds=1)
        await cluster.joined(deaf, other, decode)
        link.cut("to server")
        async with asyncio.timeout(6):
            await said(cluster, b"dog", headers=on(other))


async def test_a_worker_is_believed_again_once_the_writer_has_it_back(cluster):
    holder, other, decode = [await cluster.worker(role) for role in ("prefill", "prefill", "decode")]
    async with Relay(holder.address) as link:
        router = await cluster.add_router(prefill=[link.address, other.address])
        await cluster.joined(holder, other, decode)
        await link.__aexit__()
        await said(cluster, b"dog", headers=on(other))
        assert holder.id in router.router.pool.unreached
        await link.__aenter__()
        await cluster.joined(holder)
        await until(lambda: believes_all(router))
        expected = await said(cluster, b"cat", headers=on(link))
        await cluster.joined(*await restart(cluster, other, decode))
        assert await said(cluster, None) == expected


async def test_a_worker_that_a_router_had_not_reached_forgets_an_old_file(cluster):
    await cluster.start(prefills=2)
    holder, other = cluster.prefills
    await said(cluster, b"cat", headers=on(holder))
    link = Relay(holder.address)
    await cluster.add_router(prefill=[link.address, other.address])
    await cluster.joined(other, cluster.decode)
    await said(cluster, b"dog")
    restarted = await restart(cluster, other, cluster.decode)
    async with link:
        await cluster.joined(holder, *restarted)
        assert await is_a_miss(cluster)


@pytest.mark.parametrize("stream", [False, True])
async def test_no_reply_ends_until_a_worker_that_pauses_has_heard_of_the_new_file(cluster, stream):
    holder, other, decode = [await cluster.worker(role) for role in ("prefill", "prefill", "decode")]
    async with Relay(holder.address) as link:
        await cluster.add_router(prefill=[link.address, other.address])
        await cluster.joined(holder, other, decode)
        await said(cluster, b"cat", headers=on(link))
        link.cut()
        sending = asyncio.create_task(said(cluster, b"dog", stream=stream, headers=on(other)))
        await until(lambda: other.metric("pdserve_media_items_total"))
        assert not (await asyncio.wait([sending], timeout=0.3))[0]
        link.mend()
        await sending
        await other.kill()
        assert await is_a_miss(cluster)


async def test_a_request_that_fails_does_not_leave_its_id_with_the_old_file(cluster):
    await cluster.start(prefills=2)
    await said(cluster, b"cat", headers=on(cluster.prefills[0]))
    assert (await cluster.refusal(body(b"dog", max_tokens=0), headers=on(cluster.prefills[1])))["code"] == 400
    assert await is_a_miss(cluster)


async def test_a_sidecar_does_not_trust_its_own_decode_worker_for_an_id(cluster):
    prefill, *decodes = [await cluster.worker(role) for role in ("prefill", "decode", "decode")]
    sidecars = []
    for decode, picture in zip(decodes, (b"cat", b"dog"), strict=True):
        sidecars.append(await cluster.add_router(sidecar=True, decode=[decode.address]))
        await cluster.joined(prefill, decode)
        assert await said(cluster, picture) == await said(cluster, None)
    cluster.router = sidecars[0]
    assert await is_a_miss(cluster)
    await cluster.joined(*await restart(cluster, prefill))
    assert await is_a_miss(cluster)


async def test_a_new_router_misses_an_earlier_id_and_takes_nothing_from_the_others(cluster):
    await cluster.start(prefills=2)
    holder, other = cluster.prefills
    first, expected = cluster.router, await said(cluster, b"cat", headers=on(holder))
    await cluster.joined(*await restart(cluster, other, cluster.decode))
    second = await cluster.add_router()
    await until(lambda: len(second.serving()) == 3)
    assert await is_a_miss(cluster)
    cluster.router = first
    assert await said(cluster, None) == expected
    await said(cluster, b"cat")
    await first.kill()
    cluster.router = second
    assert await said(cluster, None) == expected


async def test_silence_is_not_a_miss(cluster):
    holder, decode = await cluster.worker("prefill"), await cluster.worker("decode")
    async with Relay(holder.address) as link:
        await cluster.add_router(prefill=[link.address])
        await cluster.joined(holder, decode)
        expected = await said(cluster, b"cat")
        await cluster.joined(*await restart(cluster, decode))
        link.cut()
        asking = asyncio.create_task(said(cluster, None))
        assert not (await asyncio.wait([asking], timeout=2.5))[0]
        link.mend()
        assert await asking == expected


async def begin_streams(cluster, request, count=1):
    """Returns the streams' texts as a future, and an event. Setting it preempts them all."""
    go = asyncio.Event()

    async def preempt():
        await go.wait()
        raise ServeError(Kind.PREEMPTED, "scripted")

    async def text(response):
        async with response:
            return http.read(response.status, await response.text(), request)["choices"][0]["text"]

    request = http.streamed(request)
    cluster.decode.at("step", preempt, skip=not cluster.prefills, times=count)
    return asyncio.gather(*[text(await cluster.post(request)) for _ in range(count)]), go


@pytest.mark.parametrize("fault", ["drain", "kill", "evict"])
async def test_streams_that_named_an_id_outlive_its_file(cluster, fault):
    await cluster.start()
    expected = await said(cluster, picture := b"cat" * 100_000)
    texts, go = await begin_streams(cluster, body(None), count=20)
    assert cluster.router.metric("pdserve_body_bytes") == len(picture)
    if fault == "evict":
        forget(cluster.prefill)
    else:
        await getattr(cluster.prefill, fault)()
        await restart(cluster, cluster.prefill)
    go.set()
    assert await texts == [expected] * 20
    await until(lambda: not cluster.router.metric("pdserve_body_bytes"))
    assert cluster.router.metric("pdserve_resumes_total") >= 20


async def test_a_resume_brings_more_media_than_one_request_holds(cluster, monkeypatch):
    monkeypatch.setattr(rpc, "MESSAGE_BYTES", limits.MIB)
    pair, size, uuids = await cluster.start(), 800_000, "ab"
    for uuid in uuids:
        request = chat("Hi", images=[uuid.encode() * size])
        request.chat.messages[0].parts[0].image.uuid = uuid
        await pair.client.tokenize(request)
    named = {"messages": user("say: all of it", *({"type": "image_url", "uuid": uuid} for uuid in uuids))}
    texts, go = await begin_streams(pair, named)
    forget(pair.prefill)
    go.set()
    assert await texts == ["all of it"]


async def test_requests_take_turns_at_the_budget_for_their_files(cluster):
    await cluster.start(body_budget_mib=1)
    first, second = [await said(cluster, name.encode() * 700_000, name) for name in "ab"]
    texts, go = await begin_streams(cluster, body(None, "a"))
    waiting = asyncio.create_task(said(cluster, None, "b"))
    await until(lambda: cluster.router.router.copies.budget.waiting)
    assert await said(cluster, None, "a") == first
    go.set()
    assert (await texts, await waiting) == ([first], second)


@pytest.mark.parametrize("placed", [{}, {"prefills": 0, "decode_fallback": True}], ids=["split", "on decode"])
async def test_a_stream_outlives_the_content_of_its_url(cluster, placed):
    await cluster.start(worker={"allowed_media_hosts": ["127.0.0.1"]}, **placed)
    expected, pictures = await said(cluster, b"first"), iter([b"first", b"second"])
    with http.file_server(lambda *_: next(pictures)) as (url, _):
        texts, go = await begin_streams(cluster, {"messages": user("Hi", part("image", url))})
        await until(lambda: any(copy.file for copy in cluster.router.router.copies._owned.values()))
        forget(*cluster.prefills, cluster.decode)
        go.set()
        assert await texts == [expected] and cluster.router.metric("pdserve_resumes_total") == 1
    await until(lambda: not cluster.router.metric("pdserve_body_bytes"))


async def test_a_conversations_next_turn_does_not_bring_its_files_to_the_router_again(pair, monkeypatch):
    await said(pair, b"cat")
    real, with_data = media_ids.find, []
    monkeypatch.setattr(media_ids, "find", lambda *given: with_data.append(given[-1].with_data) or real(*given))
    for _ in range(3):
        await said(pair, None)
    assert sum(with_data) == 1


async def test_an_id_outlives_a_freeze_of_its_holder(cluster, tmp_path):
    await cluster.worker("decode")
    with Fleet(tmp_path) as fleet:
        holder = await asyncio.to_thread(fleet.worker("prefill", "m", "--engine=scripted").wait_ready)
        await cluster.add_router(prefill=[holder.address], worker_timeout_seconds=1)
        await until(lambda: len(cluster.router.serving()) == 2)
        expected = await said(cluster, b"cat")
        for sent, serving in ((signal.SIGSTOP, 1), (signal.SIGCONT, 2)):
            holder.signal(sent)
            await until(lambda serving=serving: len(cluster.router.serving()) == serving)
        assert await said(cluster, None) == expected


@pytest.mark.parametrize("workers", [1, 8])
async def test_a_request_that_names_ids_makes_few_calls_in_any_fleet(cluster, monkeypatch, workers):
    monkeypatch.setattr("pdserve.router.request.media_ids._SECOND_OPINION_SECONDS", 60)
    monkeypatch.setattr("pdserve.router.scheduling.view.OVERDUE_SECONDS", 60)
    for role in ("decode", *["prefill", "decode"] * (workers - 1)):
        await cluster.worker(role)
    await asyncio.sleep(1)  # Even on a busy machine, the holder must not seem to have been listening the longest.
    reader = (await cluster.start(1, 0)).router
    await cluster.start(0, 0)
    await said(cluster, b"cat", headers=on(cluster.prefills[-1]))
    cluster.router = reader  # It has never heard of the id.
    calls = []
    for name in ("find", "forget"):
        real = getattr(media_ids, name)
        monkeypatch.setattr(media_ids, name, lambda *given, real=real: calls.append(real) or real(*given))
    await said(cluster, None)
    assert len(calls) == 3
    await cluster.refusal(body(None, "unknown"))
    assert len(calls) == 5


async def test_a_router_of_ones_own_finds_copies_and_forgets_ids_with_no_holder(cluster):
    first, second, _ = [await cluster.worker(role) for role in ("prefill", "prefill", "decode")]

    async def render(stub, data=None, named_media=()):
        request = chat("Hi", images=[b"x"])
        request.chat.messages[0].parts[0].image.CopyFrom(pb.Media(data=data, uuid="a"))
        await stub.Render(wb.RenderRequest(request=request, caller="me", named_media=named_media), wait_for_ready=True)

    async def find(stub):
        return (await stub.FindMedia(wb.FindMediaRequest(caller="me", media=[{"uuid": "a"}], with_data=True))).media

    async with rpc.channel(first.address, None) as one, rpc.channel(second.address, None) as other:
        one, other = map(stubs.WorkerServiceStub, (one, other))
        await render(one, b"cat")
        await render(one)
        await render(other, named_media=await find(one))
        assert [each.data for each in await find(other)] == [b"cat"]
        await render(other, b"dog")
        await one.ForgetMedia(wb.ForgetMediaRequest(caller="me", media=await find(other)))
        assert not await find(one)
