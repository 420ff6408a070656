"""`--placement auto`: when both legs run on one worker."""

import asyncio
from unittest.mock import AsyncMock

import pytest

from pdserve.client import Kind, ServeError, chat, pb
from pdserve.router.scheduling import placement
from tests.support.cluster import text, until
from tests.support.placing import held, placed, tokens, views

pytestmark = pytest.mark.usefixtures("steady_speeds")


async def test_a_short_follow_up_stays_on_decode_and_moves_no_kv(cluster):
    await cluster.start(decodes=3)
    request = chat("Long. " * 300, max_tokens=8)
    follow_up = chat("Long. " * 300, max_tokens=8)
    follow_up.chat.messages.add(role="assistant", parts=[{"text": "So."}])
    follow_up.chat.messages.add(role="user", parts=[{"text": "Why?"}])
    follow_up.cache_salt = "apart"
    expected = await cluster.client.complete(follow_up)
    follow_up.cache_salt = ""
    await cluster.add_router(placement="auto")
    await cluster.joined(cluster.prefill, *cluster.decodes)
    opening = await cluster.client.complete(request)
    moved = cluster.prefill.metric("pdserve_handoffs_total", outcome="created")

    answer = await cluster.client.complete(follow_up)
    assert placed(opening) == [("split", "fastest")] * 2
    assert set(placed(answer)) == {("decode", "follow_up")}
    assert answer.summary.legs[-1].worker_id == opening.summary.legs[-1].worker_id
    assert (answer.text, answer.summary.usage.prompt_tokens) == (expected.text, expected.summary.usage.prompt_tokens)
    assert answer.summary.usage.cached_tokens >= 1800 - 16
    assert cluster.prefill.metric("pdserve_handoffs_total", outcome="created") == moved
    assert cluster.router.metric("pdserve_placements_total", placement="decode", reason="follow_up") == 1
    await cluster.settled()


async def test_a_follow_up_whose_picture_decode_has_not_processed_is_split(cluster):
    await cluster.start(placement="auto")
    request = chat("Long. " * 300, images=[b"picture"], max_tokens=8)
    expected = await cluster.client.complete(request)
    answer = await cluster.client.complete(request)
    assert answer.text == expected.text
    assert placed(answer) == [("split", "fastest")] * 2
    assert not cluster.decode.metric("pdserve_media_items_total")
    await cluster.settled()


async def test_an_idle_decode_worker_helps_while_prefill_is_the_queue(cluster):
    await cluster.start(placement="auto")
    cluster.prefill.hang("prefill")
    blocking, _ = await held(cluster, tokens(4000))
    assert placed(await cluster.client.complete(tokens(3000, 1))) == [("decode", "prefill_busy")]
    blocking.cancel()
    await cluster.settled()


@pytest.mark.parametrize(("gap_ms", "helps"), [(250, False), (1000, True)])
async def test_decode_takes_no_prompt_that_would_hold_its_streams_past_the_gap(cluster, gap_ms, helps):
    """At the default speeds, 3,000 tokens take 310 ms."""
    await cluster.start(placement="auto", token_gap_ms=gap_ms)
    streaming = cluster.decode.hang("step")
    stream = asyncio.create_task(cluster.client.complete(text(max_tokens=5)))
    await streaming.wait()
    cluster.prefill.hang("prefill", times=99)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(placement, "_LEND_SHARE", 0)
        patch.setattr(placement, "_DEEP_PROMPTS", 99)
        patch.setattr("pdserve.router.scheduling.view._LEAST_WAIT_SHARE", 1)
        blocking, _ = await held(cluster, tokens(4000))
        asking = asyncio.create_task(cluster.client.complete(tokens(3000, 1)))
        await until(lambda: cluster.router.metric("pdserve_placements_total") == 3)
    assert cluster.router.metric("pdserve_placements_total", reason="prefill_busy") == helps
    for task in (stream, blocking, asking):
        task.cancel()
    await cluster.settled()


@pytest.mark.parametrize(("share", "gap_ms", "chunk"), [(1e-6, 250, 160), (1e6, 1000, 2048), (1e6, 100, 700)])
async def test_decode_helps_in_chunks_that_grow_with_the_wait_as_far_as_the_gap_allows(
    cluster, monkeypatch, share, gap_ms, chunk
):
    """At the default speeds, a step takes 10 ms, and 700 tokens 70 ms more."""
    monkeypatch.setattr("pdserve.router.scheduling.view._LEAST_WAIT_SHARE", 1)
    monkeypatch.setattr(placement, "_LEND_SHARE", 0)
    monkeypatch.setattr(placement, "_CHUNK_SHARE", share)
    await cluster.start(placement="auto", token_gap_ms=gap_ms)
    streaming = cluster.decode.hang("step", times=4)
    tasks = [asyncio.create_task(cluster.client.complete(text(max_tokens=5, n=4)))]
    await streaming.wait()
    cluster.prefill.hang("prefill", times=99)
    tasks += [(await held(cluster, tokens(8000, seed)))[0] for seed in range(2)]
    views(cluster)[cluster.decode.id].info.step_tokens = 8192
    monkeypatch.setattr(cluster.decode.engine, "submit", submit := AsyncMock(wraps=cluster.decode.engine.submit))
    assert placed(await cluster.client.complete(tokens(3000, 9, max_tokens=1))) == [("decode", "prefill_busy")]
    assert submit.call_args.args[0].chunk_tokens == pytest.approx(chunk, abs=1)
    for task in tasks:
        task.cancel()
    await cluster.settled()


@pytest.mark.parametrize(("busy", "gap_ms", "waits"), [(True, 25, True), (True, 250, False), (False, 25, False)])
async def test_a_first_token_waits_for_the_second_only_if_a_busy_decode_might_miss_the_gap(
    cluster, monkeypatch, busy, gap_ms, waits
):
    """At the default speeds, a hand-off takes 20 ms."""
    monkeypatch.setattr(placement, "_LEND_SHARE", 0)
    await cluster.start(placement="auto", token_gap_ms=gap_ms)
    tasks, go_on = [], asyncio.Event()
    if busy:
        streaming = cluster.decode.hang("step")
        tasks.append(asyncio.create_task(cluster.client.complete(text("Other", max_tokens=5))))
        await streaming.wait()
    loading, events = cluster.decode.at("submit", go_on.wait), cluster.client.generate(text(max_tokens=2))
    first = asyncio.ensure_future(anext(event async for event in events if event.HasField("delta")))
    await loading.wait()
    await asyncio.wait([first], timeout=0.5 if waits else 20)
    assert first.done() != waits
    go_on.set()
    await first
    await events.aclose()
    for task in tasks:
        task.cancel()
    await cluster.settled()


async def lend(cluster, request):
    """Fills decode, so that the request gets the prefill worker, where it stops after three tokens."""
    await cluster.worker("prefill")
    await cluster.worker("decode", "--max-num-seqs=1")
    await cluster.start(0, 0)
    expected = await cluster.client.complete(request)
    await cluster.add_router(placement="auto")
    await cluster.joined(cluster.prefill, cluster.decode)
    # Two routers have to ask for decode's one place. That is no reason to lend while decode is idle.
    await until(lambda: views(cluster)[cluster.decode.id].room.watchers == 2)
    free_decode, free_prefill = asyncio.Event(), asyncio.Event()
    full = cluster.decode.at("step", free_decode.wait)
    filling = asyncio.create_task(cluster.client.complete(text("Fill", max_tokens=3000, ignore_eos=True)))
    await asyncio.wait_for(full.wait(), 20)
    lent = cluster.prefill.at("step", free_prefill.wait, skip=3)
    asking = asyncio.create_task(cluster.client.complete(request))
    await asyncio.wait_for(lent.wait(), 20)
    return expected, asking, filling, free_prefill


async def test_an_idle_prefill_worker_is_lent_while_decode_is_the_queue(cluster):
    expected, asking, filling, go_on = await lend(cluster, chat("Hi", images=[b"picture"], max_tokens=20))
    go_on.set()
    answer = await asking
    assert (answer.text, placed(answer)) == (expected.text, [("prefill", "decode_busy")])
    filling.cancel()
    await cluster.settled()


@pytest.mark.parametrize("sampling", [{}, {"seed": 3, "temperature": 1}], ids=["greedy", "seeded"])
async def test_a_lent_worker_is_taken_back_for_a_long_prompt_and_the_answer_goes_on(cluster, sampling):
    expected, asking, filling, _ = await lend(cluster, chat("Hi", images=[b"picture"], max_tokens=20, **sampling))
    filling.cancel()
    prefill, _ = await cluster.direct()
    await prefill.Prefill(cluster.prefill_request(tokens(4000, max_tokens=1)))
    answer = await asking
    assert answer.text == expected.text
    assert placed(answer) == [("prefill", "decode_busy"), ("split", "resume"), ("split", "resume")]
    assert cluster.prefill.metric("pdserve_taken_back_total") == 1
    await cluster.settled()


async def test_a_short_prompt_does_not_take_a_lent_worker_back(cluster):
    _, asking, filling, go_on = await lend(cluster, text(max_tokens=20))
    prefill, _ = await cluster.direct()
    await prefill.Prefill(cluster.prefill_request(tokens(100, max_tokens=1)))
    go_on.set()
    assert placed(await asking) == [("prefill", "decode_busy")]
    filling.cancel()
    await cluster.settled()


@pytest.mark.parametrize("how", ["drain", "kill"])
async def test_a_lent_workers_streams_survive_its_leaving(cluster, how):
    expected, asking, filling, _ = await lend(cluster, text(max_tokens=20))
    filling.cancel()
    leaving = cluster.prefill
    object.__setattr__(leaving.config, "grace_seconds", 0.05)
    await getattr(leaving, how)()
    await cluster.worker("prefill", port=leaving.config.port)
    assert (await asking).text == expected.text
    await cluster.settled()


async def test_a_prompt_that_kills_a_decode_worker_and_then_a_prefill_worker_stops(cluster):
    await cluster.start(prefills=3, decodes=2, placement="auto")
    await cluster.client.complete(request := chat("Long. " * 300, max_tokens=8))
    for worker in cluster.prefills:
        worker.die("prefill")
    for worker in cluster.decodes:
        worker.die("submit")
    with pytest.raises(ServeError, match="2 workers died while serving this request"):
        await cluster.client.complete(request)
    assert [[w.engine.state for w in role].count("dead") for role in (cluster.prefills, cluster.decodes)] == [1, 1]


async def test_an_answer_that_kills_a_lent_worker_and_then_a_decode_worker_stops(cluster):
    _, asking, filling, _ = await lend(cluster, text(max_tokens=20))
    filling.cancel()
    await until(lambda: not cluster.decode.state.requests)
    cluster.decode.die("submit")
    await cluster.prefill.kill()
    await cluster.worker("prefill", port=cluster.prefill.config.port)
    with pytest.raises(ServeError, match="2 workers died while serving this request"):
        await asking


async def test_a_prompt_that_decode_had_computed_is_not_blamed_for_its_death(cluster):
    await cluster.start(prefills=2, decodes=2, placement="auto")
    expected = await cluster.client.complete(request := chat("Long. " * 300, max_tokens=8))
    dead = set()

    def first_of_its_role(worker):
        if worker.config.engine.role not in dead:
            dead.add(worker.config.engine.role)
            worker.engine.state = "dead"

    for worker in cluster.decodes:
        worker.at("step", lambda worker=worker: first_of_its_role(worker), skip=3)
    for worker in cluster.prefills:
        worker.at("prefill", lambda worker=worker: first_of_its_role(worker))
    answer = await cluster.client.complete(request)
    assert (answer.text, placed(answer)[0]) == (expected.text, ("decode", "follow_up"))
    assert [leg.failure for leg in answer.summary.legs[:2]] == [Kind.WORKER_LOST.value] * 2


@pytest.mark.parametrize(
    ("settings", "reason"), [({"short_prompt_bytes": 100}, "short_prompt"), ({"sidecar": True}, "sidecar")]
)
async def test_the_flags_that_keep_a_request_on_decode_hold_under_auto(cluster, settings, reason):
    await cluster.start(placement="auto", **settings)
    assert placed(await cluster.client.complete(text())) == [("decode", reason)]


@pytest.mark.parametrize("how", ["one token", "failed load", "failed prompt"])
async def test_a_prompt_that_decode_never_got_has_no_follow_up_there(cluster, how):
    await cluster.start(placement="auto")
    if how == "one token":
        await cluster.client.complete(tokens(4000, max_tokens=1))
    else:
        if how == "failed prompt":
            cluster.prefill.hang("prefill")
            blocking, _ = await held(cluster, tokens(9000, 1))
        cluster.decode.at("submit", ServeError(Kind.INVALID_REQUEST, "no"))
        with pytest.raises(ServeError):
            await cluster.client.complete(tokens(4000))
        if how == "failed prompt":
            blocking.cancel()
    await cluster.settled()
    assert placed(await cluster.client.complete(tokens(4020))) == [("split", "fastest")] * 2


@pytest.mark.parametrize("output", [{"prompt_logprobs": 0}, {"echo": True, "logprobs": 0}], ids=["asked", "echoed"])
async def test_a_prompt_that_is_scored_counts_as_not_cached(cluster, output):
    await cluster.start(placement="auto")
    await cluster.client.complete(request := tokens(4000))
    request.output.MergeFrom(pb.OutputOptions(**output))
    assert placed(await cluster.client.complete(request)) == [("split", "fastest")] * 2


async def test_a_router_gets_its_turn_on_a_worker_that_others_keep_busy(cluster):
    await cluster.start(placement="auto")
    streaming = cluster.decode.hang("step")
    stream = asyncio.create_task(cluster.client.complete(text(max_tokens=5)))
    await streaming.wait()
    cluster.prefill.hang("prefill", times=2)
    prefill, _ = await cluster.direct()
    hint = {"router_id": "other", "work": {"tokens": 10**6}}
    others = [prefill.Prefill(cluster.prefill_request(text(), hint=hint)) for _ in range(2)]
    await until(lambda: views(cluster)[cluster.prefill.id].others.backlog.prompts == 2)
    answer = await asyncio.wait_for(cluster.client.complete(tokens(3000)), 10)
    assert placed(answer) == [("split", "fastest")] * 2
    for each in (stream, *others):
        each.cancel()
    await cluster.settled()


async def test_requests_that_wait_their_turn_do_not_hold_up_another_models(cluster):
    await cluster.worker("prefill")
    await cluster.worker("decode")
    await cluster.worker("prefill", model="other")
    await cluster.worker("decode", "--max-num-seqs=1", model="other")
    await cluster.start(0, 0)
    await cluster.add_router(placement="auto", token_gap_ms=1)
    await cluster.joined(*cluster.prefills, *cluster.decodes)
    streaming = cluster.decode.hang("step")
    tasks = [asyncio.create_task(cluster.client.complete(pb.GenerateRequest(model="m", text="Hi")))]
    await streaming.wait()
    cluster.prefill.hang("prefill", times=2)
    for seed in range(3):
        (request := tokens(8000, seed)).model = "m"
        tasks.append(asyncio.create_task(cluster.client.complete(request)))
    await until(lambda: cluster.prefill.state.requests == 2 and cluster.router.queued == 1)
    # With two routers and room for one choice, it has to ask for that room.
    await until(lambda: views(cluster)[cluster.decodes[1].id].room.watchers == 2)
    await asyncio.wait_for(cluster.client.complete(pb.GenerateRequest(model="other", text="Hi")), 10)
    for task in tasks:
        task.cancel()
    await cluster.settled()


async def test_lent_streams_that_decode_has_no_room_for_do_not_shut_out_a_long_prompt(cluster):
    expected, asking, filling, _ = await lend(cluster, text(max_tokens=20))
    lender = views(cluster)[cluster.prefill.id]
    await cluster.add_router(placement="auto", queue_timeout_seconds=10)
    await cluster.joined(cluster.prefill, cluster.decode)
    filling.cancel()
    await cluster.client.complete(tokens(4000))
    assert (await asking).text == expected.text
    assert lender.needed_at > 0, "the router that lent the worker has learnt that it is needed"
    await cluster.settled()


@pytest.mark.parametrize(
    ("fields", "follows"),
    [({"prompt_logprobs": 0}, 0), ({"echo": True, "logprobs": 0}, 0), ({"echo": False, "logprobs": 0}, 1)],
)
async def test_a_scored_prompt_counts_as_not_cached_over_http_too(cluster, fields, follows):
    await cluster.start(placement="auto")
    body = {"prompt": list(tokens(4000).token_ids.ids), "max_tokens": 4}
    await cluster.ask(body)
    await cluster.ask(body | fields)
    assert cluster.router.metric("pdserve_placements_total", reason="follow_up") == follows
