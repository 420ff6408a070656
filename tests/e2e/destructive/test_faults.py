"""Preemption, cancels, freezes and kills, on real engines."""

import asyncio
import contextlib
import copy
import functools
import json
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import grpc
import psutil
import pytest

from pdserve.client import AsyncClient, Client, Kind, ServeError, chat, pb
from pdserve_engine import envelope
from pdserve_engine.handoff import Handoff
from pdserve_proto.v1 import worker_pb2 as wb
from pdserve_proto.v1 import worker_pb2_grpc as stubs
from scripts.processes import wait_until
from scripts.samples import part, picture, user
from tests.support import dialects, fuzz, http
from tests.support.engines.real import GREEDY, LEASE_SECONDS, Direct, salt

NUMBERS = {"type": "array", "items": {"enum": [f"word{n}" for n in range(50)]}, "minItems": 500}
SAMPLINGS = {
    "greedy": {},
    "seeded": {"temperature": 1, "seed": 5},
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "words", "schema": NUMBERS}}},
}
CANCELS = 50
# Well inside the lease, so that the lease cannot be what freed the blocks.
PROMPTLY = LEASE_SECONDS / 3


@contextlib.contextmanager
def router_over(stack, *decodes, flags=()):
    with stack.other_router([stack.prefill], decodes, "--worker-wait=300", *flags) as router:
        wait_until(lambda: router.metric("pdserve_workers", role="decode") == len(decodes), 20, "the workers")
        yield router


@contextlib.contextmanager
def frozen(worker, target):
    worker.signal(signal.SIGSTOP, target)
    try:
        yield
    finally:
        worker.signal(signal.SIGCONT, target)


def tokens(first, count, **sampling):
    options = {"temperature": 0, "max_tokens": 32, "ignore_eos": True, **sampling}
    return pb.GenerateRequest(token_ids={"ids": range(first, first + count)}, sampling=options)


@pytest.mark.parametrize("sampling", SAMPLINGS.values(), ids=SAMPLINGS)
def test_eight_of_eight_survive_preemption_in_34_blocks(stack, small_decode, sampling):
    common = {**GREEDY, **sampling, "max_tokens": 450, "cache_salt": salt()}
    bodies = [
        {"messages": user("Describe this.", part("image", picture(30 + n, 512, 384))), **common} for n in range(8)
    ]
    with router_over(stack, small_decode, flags=["--max-attempts=1"]) as router, ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(lambda body: http.ask(router, http.streamed(body)), bodies))
        assert router.metric("pdserve_resumes_total", cause="preempted") > 0
        list(threads.map(stack.check, bodies, [reply["choices"][0]["token_ids"] for reply in replies]))
    assert {reply["usage"]["completion_tokens"] for reply in replies} == {450}
    stack.wait_until_idle(small_decode)


@pytest.mark.parametrize("pictures", [True, False], ids=["urls_that_work_once", "long_prompts"])
def test_a_burst_waits_in_the_router_and_is_prefilled_once(stack, small_decode, pictures):
    """Three of these fit in the cache at a time."""
    counted = [(stack.prefill, "pdserve_render_seconds_count"), (small_decode, "vllm:num_preemptions_total")]
    before = [worker.metric(name) for worker, name in counted]
    with (
        http.file_server(lambda path, times: picture(int(path[1:]), 1024, 896) if times == 1 else 403) as (url, asked),
        router_over(stack, small_decode) as router,
        ThreadPoolExecutor(24) as threads,
    ):
        prompts = [
            {"messages": user("Describe this.", part("image", f"{url}/{n}"))}
            if pictures
            else {"prompt": [n + 9] * 1000}
            for n in range(24)
        ]
        bodies = [http.streamed({**prompt, **GREEDY, "max_tokens": 64, "cache_salt": salt()}) for prompt in prompts]
        replies = list(threads.map(lambda body: http.ask(router, body), bodies))
        assert not router.metric("pdserve_resumes_total")
    assert {reply["usage"]["completion_tokens"] for reply in replies} == {64}
    assert list(asked.values()) == [1] * 24 * pictures
    # The router's warm-up is one more prompt.
    assert [worker.metric(name) for worker, name in counted] == [before[0] + 24 + 1, before[1]]
    stack.wait_until_idle(small_decode)


def test_choices_that_cannot_fit_together_all_finish(stack, small_decode):
    body = {"messages": user("Hi.", part("image", picture(40))), **GREEDY, **SAMPLINGS["seeded"]}
    body |= {"n": 12, "max_tokens": 330}
    with router_over(stack, small_decode) as router:
        ours = http.ask(router, body)
    assert ours["choices"] == http.ask(stack.single, body)["choices"]
    stack.wait_until_idle(small_decode)


async def _cancel_after(client, request, deltas):
    async with contextlib.aclosing(client.generate(request)) as events:
        async for event in events:
            deltas -= event.HasField("delta")
            if not deltas:
                return


async def _in_prefill(stack, client, number):
    call = asyncio.create_task(client.complete(tokens(number * 100, 1500)))
    await asyncio.sleep(0.002 * number)
    call.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await call


async def _between_the_legs(stack, client, number):
    await _cancel_after(client, tokens(number * 100, 300, max_tokens=3000), 1)


async def _mid_stream(stack, client, number):
    await _cancel_after(client, chat("Hi", images=[picture(number)], max_tokens=3000, ignore_eos=True), 4)


async def _by_deadline(stack, client, number):
    with pytest.raises(ServeError) as caught:
        await client.complete(tokens(number * 100, 300, max_tokens=3000), timeout=0.004 * (number + 1))
    assert caught.value.kind is Kind.DEADLINE_EXCEEDED


async def _not_streamed(stack, client, number):
    body = {"prompt": list(range(number, number + 300)), **GREEDY, "max_tokens": 3000, "n": 2, "temperature": 1}
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(0.004 * (number + 1))) as session:
        with pytest.raises(TimeoutError):
            await session.post(stack.router.url + "/v1/completions", json=body)


@pytest.mark.parametrize("stage", [_in_prefill, _between_the_legs, _mid_stream, _by_deadline, _not_streamed])
async def test_cancels_leave_no_blocks(stack, stage, record_property):
    async with AsyncClient(stack.router.address, max_retries=0) as client:
        for number in range(CANCELS):
            await stage(stack, client, number)
    started = time.monotonic()
    stack.wait_until_idle(seconds=PROMPTLY)
    record_property("seconds_to_idle", time.monotonic() - started)


async def test_cancels_while_waiting_for_decode_leave_no_blocks(stack, small_decode, record_property):
    """The router's requests wait before their prefill, and those of a caller that reserves nothing wait after it."""
    direct = Direct(stack.prefill, small_decode)
    with router_over(stack, small_decode) as router:
        held = [direct.prefill(tokens(5000, 1500)).continuation for _ in range(CANCELS)]
        async with AsyncClient(router.address, max_retries=0) as client:
            hog = client.generate(tokens(9000, 3000, max_tokens=1000))
            for _ in range(3):
                await anext(hog)
            calls = [direct.decode_stub.Decode(wb.DecodeRequest(continuation=each)) for each in held]
            calls += [asyncio.create_task(client.complete(tokens(5000, 1500))) for _ in range(CANCELS)]

            def all_wait():
                waiting = (router.metric("pdserve_queued_requests"), small_decode.metric("pdserve_worker_reserved"))
                return waiting == (CANCELS, CANCELS)

            await asyncio.to_thread(wait_until, all_wait, 10, "two queues")
            for call in calls:
                call.cancel()
            await hog.aclose()
        started = time.monotonic()
        stack.wait_until_idle(small_decode, seconds=PROMPTLY)
        record_property("seconds_to_idle", time.monotonic() - started)


def test_cancels_in_mid_transfer_leave_no_blocks(stack, direct, record_property):
    held = [direct.prefill(tokens(20000 + number, 200, max_tokens=3000)).continuation for number in range(CANCELS)]
    with frozen(stack.prefill, "engine"):
        calls = [direct.decode_stub.Decode(wb.DecodeRequest(continuation=each)) for each in held]
        wait_until(lambda: stack.decode.metric("pdserve_worker_requests") == CANCELS, 10, "every call to arrive")
        wait_until(lambda: stack.decode.metric("pdserve_worker_kv_blocks_used") >= CANCELS, 10, "the loads to start")
        for call in calls:
            call.cancel()
    started = time.monotonic()
    stack.wait_until_idle(seconds=PROMPTLY)
    record_property("seconds_to_idle", time.monotonic() - started)


def test_release_frees_what_a_call_cancelled_on_its_way_left_behind(stack, direct):
    held = [direct.prefill(tokens(21000 + number, 200, max_tokens=3000)).continuation for number in range(CANCELS)]
    with frozen(stack.decode, "worker"):
        for each in held:
            direct.decode_stub.Decode(wb.DecodeRequest(continuation=each)).cancel()
    for each in held:
        direct.release(each)
    stack.wait_until_idle(seconds=PROMPTLY)


def test_an_answer_that_ends_on_prefill_frees_its_blocks(stack):
    decoded = stack.decode.metric("pdserve_handoffs_total")
    http.ask(stack.router, {"prompt": list(range(500)), **GREEDY, "max_tokens": 1})
    stack.wait_until_idle(seconds=PROMPTLY)
    assert stack.decode.metric("pdserve_handoffs_total") == decoded


def test_a_dead_routers_requests_are_dropped(stack):
    with router_over(stack, stack.decode) as router, Client(router.address, max_retries=0) as client:
        events = client.generate(tokens(1, 10, max_tokens=4000))
        for _ in range(4):
            next(events)
        router.child.kill()
        stack.wait_until_idle(seconds=PROMPTLY)


def test_a_worker_answers_for_its_engine_only_while_the_engine_runs(stack, direct):
    ask = stubs.WorkerServiceStub(direct.channels[1]).GetInfo
    with frozen(stack.decode, "engine"):
        assert ask(wb.GetInfoRequest()) == direct.decode_info
        waiting = ask.future(wb.GetInfoRequest(ask_engine=True), timeout=60)
        with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
            ask(wb.GetInfoRequest(ask_engine=True), timeout=0.5)
    assert waiting.result() == direct.decode_info
    stack.same_tokens({"prompt": list(range(1, 301)), **GREEDY})


def _repacked(**changes):
    def change(data):
        handoff = envelope.unpack(data, Handoff)
        handoff.transfer.params.update(changes)
        return envelope.pack(handoff)

    return change


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-5],
        lambda data: data.replace(b'"tokens":300', b'"tokens":301'),
        _repacked(remote_block_ids=[]),
        _repacked(remote_block_ids=[[1]]),
        _repacked(remote_block_ids=[[1, 2, 3], [4]]),
        _repacked(remote_block_ids=[[1, 2, 2**70]]),
        _repacked(remote_host=None),
        _repacked(remote_num_tokens="300"),
    ],
)
def test_a_malformed_handoff_is_refused_before_the_engine_sees_it(stack, direct, damage):
    good = direct.prefill(tokens(1, 300)).continuation
    bad = wb.Continuation.FromString(good.SerializeToString())
    bad.choices[0].handoff = damage(good.choices[0].handoff)
    with pytest.raises(grpc.RpcError, match="hand-off is refused"):
        direct.decode(bad)
    stack.check({"prompt": list(range(1, 301)), **GREEDY}, direct.decode(good))
    with pytest.raises(grpc.RpcError, match="has been used"):
        direct.decode(good)


NUMERIC = {
    **dict.fromkeys(("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty"), 0.5),
    **dict.fromkeys(("repetition_penalty", "top_k", "seed", "min_tokens", "n", "prompt_logprobs"), 1),
    "logit_bias": {"5": 1},
    "allowed_token_ids": [2, 5],
    "stop_token_ids": [5],
    "bad_words": ["a b"],
}
FUZZED = [
    {"prompt": [[1, 2]], "logprobs": 1, "echo": True, "cache_salt": "a", **NUMERIC},
    {"prompt": "a", "structured_outputs": {"json": {"type": "object", "properties": {"a": {"enum": [1, "b"]}}}}},
    {"prompt": "a", "structured_outputs": {"choice": ["a", "b"]}, "stop": ["b"], "logit_bias": {"5": 1}},
    fuzz.CHAT | {"messages": [*user("a", part("image", picture(1, 64, 64))), fuzz.CHAT["messages"][1]]},
]


@pytest.mark.parametrize("seed_body", FUZZED, ids=["sampling", "schema", "choice", "chat"])
def test_no_body_gets_a_500_or_kills_an_engine(stack, seed_body):
    rng = random.Random(0)
    bodies = [fuzz.mutated_json(rng, copy.deepcopy(seed_body)) | {"max_tokens": 3} for _ in range(250)]

    def status(body):
        url = stack.router.url + http.route(seed_body)
        response = http.CLIENT.post(url, content=json.dumps(body))
        return response.status_code if response.status_code in (200, 400) else (body, response.text)

    with ThreadPoolExecutor(4) as threads:
        statuses = list(threads.map(status, bodies))
    assert not [each for each in statuses if each not in (200, 400)]
    assert {200, 400} == set(statuses)


def test_a_failed_load_ends_one_request_and_frees_its_blocks(stack, direct):
    request = tokens(1, 300)
    request.cache_salt = salt()
    continuation = direct.prefill(request).continuation
    choice = continuation.choices[0]
    choice.handoff = _repacked(remote_block_ids=[[1, 2, 2**30]])(choice.handoff)
    with pytest.raises(grpc.RpcError, match="KV transfer failed"):
        direct.decode(continuation)
    stack.wait_until_idle(seconds=PROMPTLY)
    stack.same_tokens({"prompt": list(range(1, 301)), "cache_salt": request.cache_salt, **GREEDY})


def test_a_load_that_spans_a_freeze_does_not_poison_the_cache(stack, direct, small_decode):
    churn = Direct(stack.prefill, small_decode)
    continuation = direct.prefill(tokens(30000, 600)).continuation
    with ThreadPoolExecutor(1) as thread:
        with frozen(stack.decode, "engine"):
            pending = thread.submit(direct.decode, continuation)
            wait_until(lambda: stack.decode.metric("pdserve_worker_requests"), 8, "the load to be pending")
            with frozen(stack.decode, "worker"):
                wait_until(lambda: not stack.prefill.metric("pdserve_worker_kv_blocks_used"), 60, "the lease to end")
                for number in range(10):
                    churn.release(churn.prefill(tokens(number * 2000, 2000)).continuation)
        with pytest.raises(grpc.RpcError, match="expired"):
            pending.result()
    stack.decode.wait_ready()
    stack.same_tokens({"prompt": list(range(30000, 30600)), **GREEDY})


def test_a_handoff_ages_while_the_prefill_worker_is_frozen(stack, direct):
    """Decode's clock is a lease behind, so by that clock the hand-off is fresh."""
    with ThreadPoolExecutor(1) as thread:
        stack.prefill.signal(signal.SIGSTOP, "engine")
        before = stack.prefill.metric(rendered := "pdserve_render_seconds_count")
        answering = thread.submit(direct.prefill, tokens(35000, 300))
        wait_until(lambda: stack.prefill.metric(rendered) > before, 20, "the prompt to be rendered")
        time.sleep(0.5)
        with frozen(stack.prefill, "worker"):
            stack.prefill.signal(signal.SIGCONT, "engine")
            time.sleep(LEASE_SECONDS * 2 / 3 + 2)
        with pytest.raises(grpc.RpcError, match="it has expired"):
            direct.decode(answering.result().continuation)
    stack.same_tokens({"prompt": list(range(35000, 35300)), **GREEDY})


def test_tokens_that_the_grammar_does_not_allow_fail_their_request_alone(stack, direct):
    request = tokens(1, 300)
    request.constraint.regex = "a{30}"
    continuation = direct.prefill(request).continuation
    direct.release(continuation)
    continuation.choices[0].token_ids[:] = [5000, 5001]
    with pytest.raises(grpc.RpcError, match="does not allow the tokens so far"):
        direct.decode(direct.prefill(request, resume=continuation).continuation)


def _serving(workers):
    return next(worker for worker in workers if worker.metric("pdserve_worker_requests"))


def _disturbed_text(router, path, body, after_lines, disturb):
    """Streams a reply, and calls `disturb` in the middle of it."""
    lines = []
    with http.CLIENT.stream("POST", router.url + path, json=body) as response:
        for line in filter(None, response.iter_lines()):
            lines.append(line)
            if len(lines) == after_lines:
                disturb()
    assert response.status_code == 200, lines
    return "\n".join(lines)


def _disturbed(router, body, after_chunks, disturb):
    body = http.streamed(body)
    return http.read(200, _disturbed_text(router, http.route(body), body, after_chunks, disturb), body)


LONG = {"messages": user("Describe this.", part("image", picture(50))), **GREEDY, "max_tokens": 200}


@pytest.mark.parametrize("target", ["worker", "engine"])
def test_a_frozen_decode_worker_is_left_and_rejoins(stack, small_decode, target):
    decodes = (stack.decode, small_decode)
    with router_over(stack, *decodes, flags=["--worker-timeout=3"]) as router:
        with contextlib.ExitStack() as thaw:
            reply = _disturbed(router, LONG, 10, lambda: thaw.enter_context(frozen(_serving(decodes), target)))
        stack.check(LONG, reply["choices"][0]["token_ids"])
        assert router.metric("pdserve_resumes_total", cause="worker_lost") == 1
        wait_until(lambda: router.metric("pdserve_workers", role="decode") == 2, 20, "the worker to rejoin")
    stack.wait_until_idle(small_decode)


def test_killing_a_decode_worker_mid_stream_changes_nothing(stack, small_decode):
    arguments = {"city": "Oslo " * 120}
    call = f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': arguments})}\n</tool_call>"
    tool = {"messages": user("Hi"), "tools": [{"function": {"name": "weather"}}], "temperature": 0}
    longer = {**LONG, "max_tokens": 400}  # All have to be running at once, in 34 blocks.
    penalised = {"frequency_penalty": 0.7, "presence_penalty": 0.5, "min_tokens": 390, "ignore_eos": False}
    bodies = [{**longer, **sampling} for sampling in (SAMPLINGS["schema"], SAMPLINGS["seeded"], penalised, {})]
    bodies.append({"prompt": "Once upon a time", **GREEDY, "max_tokens": 400})
    bodies.append({**tool, "structured_outputs": {"choice": [call]}})
    common = {"model": "tiny", "temperature": 0, "stream": True, "cache_salt": salt()}
    others = {
        dialects.RESPONSES: {**common, "input": "Tell me a story.", "max_output_tokens": 400},
        dialects.MESSAGES: {**common, "messages": user("Tell me a tale."), "max_tokens": 400},
    }
    with ThreadPoolExecutor(len(bodies) + len(others)) as threads:
        single = [threads.submit(dialects.ask, stack.single, *other) for other in others.items()]
        expected = [threads.submit(stack.expected, body) for body in bodies[:-1]]
        undisturbed = list(threads.map(lambda body: http.ask(stack.router, body), bodies))
    engine, generated = small_decode.family()[1:], stack.decode.metric("vllm:generation_tokens_total")
    with router_over(stack, stack.decode, small_decode, flags=["--worker-timeout=2"]) as router:
        with ThreadPoolExecutor(len(bodies) + len(others)) as threads:
            under_way = []
            # With the other worker away, all land on the one that is about to die.
            with frozen(stack.decode, "worker"):
                wait_until(lambda: router.metric("pdserve_workers", role="decode") == 1, 20, "one to be left")
                for body in bodies:  # Otherwise one stream could end while another's grammar compiles.
                    http.ask(router, {**body, "max_tokens": 3, "min_tokens": 0})
                arrived = functools.partial(under_way.append, 1)
                replies = [threads.submit(_disturbed, router, body, 20, arrived) for body in bodies]
                texts = [threads.submit(_disturbed_text, router, *other, 50, arrived) for other in others.items()]
                wait_until(lambda: len(under_way) == len(texts) + len(replies), 60, "the streams")
                small_decode.signal(signal.SIGKILL, "worker")
            replies = [reply.result() for reply in replies]
        assert router.metric("pdserve_resumes_total", cause="worker_lost") == len(under_way)
    assert [dialects.read(text.result()) for text in texts] == [each.result() for each in single]
    # Each caller had at least 19 tokens, and the other worker made none of them again.
    stack.wait_until_idle()
    total = sum(reply["usage"]["completion_tokens"] for reply in replies) + 400 * len(others)
    assert stack.decode.metric("vllm:generation_tokens_total") - generated <= total - 19 * len(under_way)
    for reference, reply in zip(expected, replies[:-1], strict=True):
        assert reference.result().judge(reply["choices"][0]["token_ids"], stack.tie) != "wrong"
    for reply, earlier in zip(replies, undisturbed, strict=True):
        for each in (reply, earlier):
            each["usage"].pop("prompt_tokens_details")
            assert all(found.pop("id").startswith("chatcmpl-tool-") for found in each["choices"][0]["calls"].values())
        assert reply == earlier
    assert json.loads(replies[-1]["choices"][0]["calls"][0]["arguments"]) == arguments
    wait_until(lambda: not any(map(_running, engine)), 10, "the orphaned engine to exit")


def _running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != "zombie"
    return False


def test_a_killed_prefill_worker_rejoins_and_loses_nothing(stack):
    """One request is past its prefill when the engine dies, one is in it, and one comes afterwards."""
    with ThreadPoolExecutor(2) as threads:
        others = []

        def kill_and_restart():
            stack.prefill.signal(signal.SIGSTOP, "engine")
            others.append(threads.submit(http.ask, stack.router, LONG))
            wait_until(lambda: stack.prefill.metric("pdserve_worker_requests"), 20, "a prefill to be under way")
            stack.prefill.signal(signal.SIGKILL, "engine")
            assert stack.prefill.child.process.wait(60) == 1
            stack.prefill.restart()
            others.append(threads.submit(http.ask, stack.router, LONG))

        replies = [_disturbed(stack.router, LONG, 10, kill_and_restart), *(other.result() for other in others)]
    expected = stack.expected(LONG)
    assert "wrong" not in [expected.judge(reply["choices"][0]["token_ids"], stack.tie) for reply in replies]


def test_prefill_drains_only_once_its_handoffs_are_pulled(stack_to_stop):
    stack, direct = stack_to_stop, Direct(stack_to_stop.prefill, stack_to_stop.decode)
    continuation = direct.prefill(tokens(40000, 300)).continuation
    stack.prefill.signal(signal.SIGTERM, "worker")
    wait_until(lambda: stack.prefill.get("/ready") is None, 5, "prefill to turn unready")
    with pytest.raises(grpc.RpcError, match="shutting down"):
        direct.prefill(tokens(1, 10))
    time.sleep(2)
    stack.check({"prompt": list(range(40000, 40300)), **GREEDY}, direct.decode(continuation))
    assert stack.prefill.child.process.wait(60) == 0
